"""What the kit finds on its machine."""

import json
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from gpu_kit import KitError

# In a process of its own, so that the kit holds no GPU.
ASK_TORCH = """
import json, torch
gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
nccl = ".".join(map(str, torch.cuda.nccl.version())) if torch.version.cuda else None
print(json.dumps([torch.__path__[0], torch.__version__, torch.version.cuda, nccl, gpus]))
"""


class Machine(NamedTuple):
    torch_folder: str
    torch: str
    cuda: str | None
    nccl: str | None
    gpus: list[str]


def look() -> Machine:
    asked = subprocess.run([sys.executable, "-c", ASK_TORCH], capture_output=True, text=True)
    if asked.returncode != 0:
        reason = asked.stderr.strip().rpartition("\n")[2]
        raise KitError(f"{sys.executable} cannot use torch ({reason}); set PYTHON to a Python that has it")
    return Machine(*json.loads(asked.stdout.splitlines()[-1]))


def first_line(*command: str) -> str:
    if not shutil.which(command[0]):
        return "none"
    return subprocess.run(command, capture_output=True, text=True).stdout.partition("\n")[0] or "unknown"


def compilers_that_fit() -> int:
    """Each may take 2.5 GB."""
    if stated := os.environ.get("IDIST_JOBS"):
        return int(stated)
    available_kib = int(Path("/proc/meminfo").read_text().partition("MemAvailable:")[2].split()[0])
    return max(1, min(len(os.sched_getaffinity(0)), available_kib // 2_500_000))


def describe(machine: Machine, root: Path) -> dict[str, str]:
    gpus = ", ".join(f"{machine.gpus.count(name)} x {name}" for name in sorted(set(machine.gpus)))
    return {
        "source": first_line("git", "-C", str(root), "describe", "--always", "--dirty"),
        "GPUs": gpus or "none",
        "driver": first_line("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"),
        "torch": f"{machine.torch}, CUDA {machine.cuda}, NCCL {machine.nccl}, Python {platform.python_version()}",
        "system": f"{platform.platform()}, {len(os.sched_getaffinity(0))} cores",
        "compiler": first_line(os.environ.get("CXX", "c++").split()[0], "--version"),
    }
