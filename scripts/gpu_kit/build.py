"""Unpacks the prepared tools, and builds the library against the machine's torch."""

import os
import shutil
import tarfile
from pathlib import Path

from gpu_kit import ARCHIVE, ROOT, KitError
from gpu_kit.machine import Machine, compilers_that_fit

FOLDER = ROOT / "build" / "gpu-kit"
TOOLS = FOLDER / "tools"


def unpack() -> None:
    if not ARCHIVE.exists():
        raise KitError(f"{ARCHIVE} is missing; run 'scripts/test-gpu --prepare' on a machine with a network")
    stamp, version = TOOLS / "unpacked", f"{ARCHIVE.stat().st_size} {ARCHIVE.stat().st_mtime_ns}"
    if stamp.exists() and stamp.read_text() == version:
        return
    shutil.rmtree(TOOLS, ignore_errors=True)
    with tarfile.open(ARCHIVE) as archive:
        archive.extraction_filter = getattr(tarfile, "tar_filter", None)
        archive.extractall(TOOLS)
    stamp.write_text(version)


def make_folder(machine: Machine) -> Path:
    """A build's folder, with the launcher where the tests look for it."""
    folder = FOLDER / f"torch-{machine.torch}"
    (folder / "bin").mkdir(parents=True, exist_ok=True)
    (folder / "bin/idistrun").unlink(missing_ok=True)
    os.link(TOOLS / "bin/idistrun", folder / "bin/idistrun")
    return folder


def commands(machine: Machine, folder: Path, targets: list[str]) -> list[list[str]]:
    settings = {
        "CMAKE_MAKE_PROGRAM": TOOLS / "bin/ninja",
        "CMAKE_PREFIX_PATH": TOOLS,
        "CMAKE_EXE_LINKER_FLAGS": f"-L{TOOLS / 'lib'}",
        "CMAKE_BUILD_RPATH": TOOLS / "lib",
        "LibTorch_ROOT": machine.torch_folder,
        "IDIST_BUILD_LAUNCHER": "OFF",
        "IDIST_MPI": "OFF",
        "IDIST_NCCL": "ON" if machine.cuda else "OFF",
    }
    cmake = str(TOOLS / "bin/cmake")
    return [
        [cmake, f"-S{ROOT}", f"-B{folder}", "-GNinja", *(f"-D{name}={value}" for name, value in settings.items())],
        [cmake, "--build", str(folder), "--parallel", str(compilers_that_fit()), "--target", *targets],
    ]
