"""The compile commands of scripts/build."""

import json
import re
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build"

Entry = dict[str, str]


def is_unity(file: Path) -> bool:
    return file.parent.name == "Unity"


def read_entries(paths: list[Path]) -> dict[str, Entry]:
    """A command for each source under `paths`, in place of a unity build's one for each folder."""
    if not (BUILD / "compile_commands.json").exists():
        sys.exit("this check needs a build: run scripts/build first")
    entries = {}
    for entry in json.loads((BUILD / "compile_commands.json").read_text()):
        unit = entry["file"]
        sources = re.findall(r'^#include "(.*)"$', Path(unit).read_text(), re.M) if is_unity(Path(unit)) else [unit]
        if not sources:
            sys.exit(f"cannot tell which sources {unit} stands for; build with IDIST_UNITY=OFF")
        command = re.sub(r" -Winvalid-pch| -include \S+cmake_pch.hxx", "", entry["command"])
        for file in sources:
            if any(Path(file).is_relative_to(path.resolve()) for path in paths) and not Path(file).is_relative_to(
                BUILD
            ):
                entries[file] = entry | {"file": file, "command": command.replace(unit, file)}
    return entries
