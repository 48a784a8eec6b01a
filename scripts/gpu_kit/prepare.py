"""Packs the launcher, and the tools and libraries that the kit's machine may lack. Usage: prepare.py CONDA_PREFIX"""

import json
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from gpu_kit import ARCHIVE, ROOT

# The C++ runtime comes along because the others were compiled with a newer one than most systems have.
LIBRARIES = {"catch2", "cli11", "fmt", "libgcc", "libstdcxx", "libzlib", "nlohmann_json", "spdlog", "zlib"}
PYTHON_PACKAGES = ["iniconfig", "packaging", "pluggy", "pygments", "pytest", "pytorch-ignite"]


def pip_install(packages: list[str], folder: Path) -> None:
    options = [
        "--quiet",
        "--no-deps",
        "--no-compile",
        "--root-user-action=ignore",
        "--only-binary=:all:",
        f"--target={folder}",
    ]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, *packages], check=True)


def add_libraries(archive: tarfile.TarFile, prefix: Path) -> None:
    for record in sorted(prefix.glob("conda-meta/*.json")):
        package = json.loads(record.read_text())
        for file in package["files"] if package["name"] in LIBRARIES else []:
            archive.add(prefix / file, file, recursive=False)


def main() -> None:
    ARCHIVE.parent.mkdir(exist_ok=True)
    draft = ARCHIVE.with_suffix(".part")
    with tempfile.TemporaryDirectory() as folder, tarfile.open(draft, "w:gz", compresslevel=6) as archive:
        python, programs = Path(folder, "python"), Path(folder, "programs")
        pip_install(PYTHON_PACKAGES, python)
        pip_install(["cmake", "ninja"], programs)
        shutil.rmtree(python / "bin")
        archive.add(python, "python")
        archive.add(programs / "cmake/data/bin/cmake", "bin/cmake")
        for modules in programs.glob("cmake/data/share/cmake-*"):
            shutil.rmtree(modules / "Help", ignore_errors=True)
            archive.add(modules, f"share/{modules.name}")
        archive.add(programs / "bin/ninja", "bin/ninja")
        archive.add((ROOT / "build/bin/idistrun").resolve(), "bin/idistrun")
        add_libraries(archive, Path(sys.argv[1]))
    draft.replace(ARCHIVE)
    print(
        f"Wrote {ARCHIVE}, {ARCHIVE.stat().st_size / 1e6:.0f} MB. Copy the checkout with it, and run scripts/test-gpu."
    )


if __name__ == "__main__":
    main()
