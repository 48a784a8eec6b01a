"""Finds the launcher that belongs to this package."""

from __future__ import annotations

import os
import shutil
from importlib import metadata
from pathlib import Path


def find_launcher() -> str:
    """The one that pip has installed with it, whether or not its environment is active. Else the one on PATH."""
    for distribution in metadata.distributions(name="idistrun", path=[str(Path(__file__).parents[1])]):
        for file in distribution.files or []:
            if file.parts[-2:] == ("bin", "idistrun"):
                return os.path.normpath(file.locate())
    if found := shutil.which("idistrun"):
        return found
    raise FileNotFoundError("the program idistrun is not on PATH; install it with pip, which brings both")
