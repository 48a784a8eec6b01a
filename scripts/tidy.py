"""Runs clang-tidy on the build's sources, skipping those that passed before with the same content."""

import argparse
import functools
import hashlib
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "idistrun" / "tidy"


@functools.cache
def digest(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).digest()


def read_dependencies(ninja: str) -> dict[Path, list[Path]]:
    """Maps each object file to every file that the compiler read to make it."""
    listing = subprocess.run([ninja, "-t", "deps"], cwd=BUILD, check=True, capture_output=True, text=True).stdout
    dependencies = {}
    for block in filter(str.strip, listing.split("\n\n")):
        head, *files = block.strip().splitlines()
        dependencies[BUILD / head.partition(": #deps")[0]] = [BUILD / file.strip() for file in files]
    return dependencies


def passes(entry: dict[str, str], inputs: list[Path], version: bytes, environment: Path) -> bool:
    command = entry["command"].replace(str(environment), "").replace(str(ROOT), "")
    content = b"".join(map(digest, [ROOT / ".clang-tidy", Path(entry["file"]), *inputs]))
    stamp = CACHE / hashlib.sha256(version + command.encode() + content).hexdigest()
    if stamp.exists():
        return True
    # g++ searches its own environment unasked, so the compile commands do not name it.
    extra = [f"--extra-arg=-isystem{environment / 'include'}", "--extra-arg=-Wno-unknown-warning-option"]
    result = subprocess.run(
        ["clang-tidy", "--quiet", "-p", BUILD, *extra, entry["file"]], capture_output=True, text=True
    )
    if result.returncode != 0:
        print(result.stdout + result.stderr, flush=True)
        return False
    stamp.touch()
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, required=True)
    parser.add_argument("--ninja", required=True)
    parser.add_argument("--environment", type=Path, required=True)
    parser.add_argument("paths", nargs="*", type=Path, default=[ROOT])
    arguments = parser.parse_args()

    if not (BUILD / "compile_commands.json").exists():
        sys.exit("clang-tidy needs a build: run scripts/build first")
    entries = {
        entry["file"]: entry
        for entry in json.loads((BUILD / "compile_commands.json").read_text())
        if any(Path(entry["file"]).is_relative_to(path.resolve()) for path in arguments.paths)
        and not Path(entry["file"]).is_relative_to(BUILD)
    }
    dependencies = read_dependencies(arguments.ninja)
    for file, entry in entries.items():
        if BUILD / entry["output"] not in dependencies:
            sys.exit(f"{file} is not built: run scripts/build first")
    version = subprocess.run(["clang-tidy", "--version"], check=True, capture_output=True).stdout
    CACHE.mkdir(parents=True, exist_ok=True)

    def check(entry: dict[str, str]) -> bool:
        return passes(entry, dependencies[BUILD / entry["output"]], version, arguments.environment)

    with ThreadPoolExecutor(arguments.jobs) as pool:
        results = list(pool.map(check, entries.values()))
    print(f"clang-tidy: {sum(results)} of {len(results)} files pass")
    return 0 if results and all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
