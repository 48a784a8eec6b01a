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

from database import BUILD, ROOT, is_unity, read_entries

DATABASE = BUILD / "tidy" / "compile_commands.json"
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
        paths = (BUILD / file.strip() for file in files)
        # A unity source holds only the paths of this checkout.
        dependencies[BUILD / head.partition(": #deps")[0]] = [path for path in paths if not is_unity(path)]
    return dependencies


def stamp(entry: dict[str, str], inputs: list[Path], version: bytes, environment: Path) -> Path:
    """The file whose presence says that this source, with all that it includes, has passed."""
    command = entry["command"].replace(str(environment), "").replace(str(ROOT), "")
    content = b"".join(map(digest, [ROOT / ".clang-tidy", Path(entry["file"]), *inputs]))
    return CACHE / hashlib.sha256(version + command.encode() + content).hexdigest()


def batches(entries: list[dict[str, str]]) -> list[list[str]]:
    """Groups the sources that one target compiles with the same flags, largest group first."""
    groups: dict[tuple[str, str], list[str]] = {}
    for entry in entries:
        target, flags = entry["output"].partition(".dir/")[0], entry["command"].partition(" -o ")[0]
        groups.setdefault((target, flags), []).append(entry["file"])
    return sorted(groups.values(), key=len, reverse=True)


def findings(files: list[str], environment: Path) -> str | None:
    """Checks the files as one translation unit, since nearly all the time goes to the headers that they share."""
    # g++ searches its own environment unasked, so the compile commands do not name it.
    flags = [f"-isystem{environment / 'include'}", "-Wno-unknown-warning-option"]
    flags += [f"--include={file}" for file in files[:-1]]
    result = subprocess.run(
        ["clang-tidy", "--quiet", "-p", DATABASE.parent, *(f"--extra-arg={flag}" for flag in flags), files[-1]],
        capture_output=True,
        text=True,
    )
    return result.stdout + result.stderr if result.returncode != 0 else None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, required=True)
    parser.add_argument("--ninja", required=True)
    parser.add_argument("--environment", type=Path, required=True)
    parser.add_argument("paths", nargs="*", type=Path, default=[ROOT])
    arguments = parser.parse_args()

    entries = read_entries(arguments.paths)
    DATABASE.parent.mkdir(exist_ok=True)
    DATABASE.write_text(json.dumps(list(entries.values())))
    dependencies = read_dependencies(arguments.ninja)
    for file, entry in entries.items():
        if BUILD / entry["output"] not in dependencies:
            sys.exit(f"{file} is not built: run scripts/build first")
    version = subprocess.run(["clang-tidy", "--version"], check=True, capture_output=True).stdout
    CACHE.mkdir(parents=True, exist_ok=True)

    stamps = {
        file: stamp(entry, dependencies[BUILD / entry["output"]], version, arguments.environment)
        for file, entry in entries.items()
    }

    def check(files: list[str]) -> None:
        text = findings(files, arguments.environment)
        if text is None:
            for file in files:
                stamps[file].touch()
        elif len(files) > 1 and "[clang-diagnostic-error]" in text:
            print(f"{files[0]} and its neighbours do not compile as one unit; checking them one by one", flush=True)
            for file in files:
                check([file])
        else:
            print(text, flush=True)

    with ThreadPoolExecutor(arguments.jobs) as pool:
        list(pool.map(check, batches([entry for file, entry in entries.items() if not stamps[file].exists()])))
    passed = sum(path.exists() for path in stamps.values())
    print(f"clang-tidy: {passed} of {len(stamps)} files pass")
    return 0 if 0 < passed == len(stamps) else 1


if __name__ == "__main__":
    sys.exit(main())
