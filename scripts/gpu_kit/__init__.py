"""What scripts/test-gpu runs. Only `prepare` may use the network or more than Python's own modules."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
ARCHIVE = ROOT / ".gpu-kit" / "tools.tar.gz"


class KitError(Exception):
    """Why the kit cannot go on, and what to try."""
