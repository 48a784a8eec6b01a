"""Holds #include lines to the directions drawn in docs/architecture.md. Usage: check_includes.py FILE..."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

CONTRACT = "runtime/contract"
PUBLIC = "runtime/include"
LAUNCHER_PARTS = {"launcher/job", "launcher/process", "launcher/output", "launcher/diagnosis", "launcher/placement"}
RENDEZVOUS_PARTS = {"rendezvous/membership", "rendezvous/net", "rendezvous/registry", "rendezvous/store"}

# What each folder may include besides itself.
ALLOWED = {
    "apps/load": LAUNCHER_PARTS | {"launcher/agent", "rendezvous/store", CONTRACT},
    "apps": {"launcher/agent", "launcher/job", "launcher/placement", "launcher/process", CONTRACT, PUBLIC},
    "launcher/agent": LAUNCHER_PARTS | RENDEZVOUS_PARTS | {"launcher/report", CONTRACT},
    "launcher/job": {CONTRACT},
    "launcher/diagnosis": {CONTRACT},
    "launcher/placement": {"launcher/job", CONTRACT},
    "launcher/report": {"launcher/diagnosis"},
    "launcher/process": set(),
    "launcher/output": set(),
    "rendezvous/net": {"rendezvous/membership", "rendezvous/registry"},
    "rendezvous/registry": set(),
    "rendezvous/membership": set(),
    "rendezvous/store": set(),
    "runtime/training": {"runtime/core", PUBLIC},
    "runtime/python": {"runtime/backends"},
    "runtime/core": {"runtime/backends", CONTRACT, PUBLIC},
    "runtime/backends": {CONTRACT, PUBLIC},
    PUBLIC: set(),
    CONTRACT: set(),
}
WITHOUT_ASIO = (
    "runtime/",
    "launcher/job/",
    "launcher/diagnosis/",
    "launcher/placement/",
    "launcher/report/",
    "rendezvous/membership/",
)
WITHOUT_LIBTORCH = ("launcher/", "rendezvous/", CONTRACT)
INCLUDE = re.compile(r'\s*#\s*include\s*[<"]([^>"]+)[>"]')


def folder_of(path: str) -> str | None:
    if path.startswith("idist/"):
        return PUBLIC
    return next((folder for folder in ALLOWED if path.startswith(folder + "/")), None)


def objection(file: str, header: str) -> str | None:
    source, target = folder_of(file), folder_of(header)
    if header.startswith("../"):
        return "name headers by their path from the project's root"
    if source and target and target != source and target not in ALLOWED[source]:
        return f"{source} may not include {target}"
    if header.startswith(("torch/", "ATen/", "c10/")) and file.startswith(WITHOUT_LIBTORCH):
        return "the launcher builds without LibTorch"
    if header.startswith("boost/asio") and file.startswith(WITHOUT_ASIO):
        return f"{source} may not use Asio"
    if source == CONTRACT and target is None and "." in header:
        return "the contract uses the standard library only"
    return None


def problems(file: str) -> Iterator[str]:
    if folder_of(file) is None and not file.startswith(("tests/", "docs/")):
        yield f"{file}: its folder has no entry in {Path(__file__).name}"
    for number, line in enumerate(Path(file).read_text().splitlines(), 1):
        if (match := INCLUDE.match(line)) and (reason := objection(file, match[1])):
            yield f"{file}:{number}: {match[1]}: {reason}"


if __name__ == "__main__":
    found = [problem for file in sys.argv[1:] for problem in problems(file)]
    sys.exit("\n".join(found) or None)
