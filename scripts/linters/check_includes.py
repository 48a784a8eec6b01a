"""Holds #include lines to the directions of the table below. Usage: check_includes.py FILE..."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

BASE = "runtime/base"
PUBLIC = "runtime/include"


def within(parent: str, names: str) -> set[str]:
    return {f"{parent}/{name}" for name in names.split()}


# What each folder may include besides itself and BASE, from the lowest layer up.
ALLOWED = {
    BASE: set(),
    "rendezvous/protocol": set(),
    "rendezvous/consensus": within("rendezvous", "protocol"),
    "rendezvous/session": within("rendezvous", "protocol consensus"),
    "rendezvous/membership": within("rendezvous", "protocol session consensus"),
    "rendezvous/registry": set(),
    "rendezvous/services": set(),
    "rendezvous/net": within("rendezvous", "protocol membership registry"),
    "launcher/third_party": set(),
    "launcher/cli": set(),
    "launcher/config": within("launcher", "cli"),
    "launcher/job": within("launcher", "cli config"),
    "launcher/plan": within("launcher", "cli config job"),
    "launcher/control": within("launcher", "cli config job"),
    "launcher/diagnosis": within("rendezvous", "protocol"),
    "launcher/process": within("rendezvous", "protocol"),
    "launcher/machine": within("launcher", "job process") | within("rendezvous", "net"),
    "launcher/output": within("launcher", "process") | within("rendezvous", "net"),
    "launcher/events": within("launcher", "control diagnosis job output process") | within("rendezvous", "protocol"),
    "launcher/report": within("launcher", "cli diagnosis events output process"),
    "launcher/input": within("launcher", "control events job process") | within("rendezvous", "net"),
    "launcher/tunnel": within("launcher", "control events input job output process") | within("rendezvous", "net"),
    "launcher/state": within("launcher", "diagnosis events job machine process") | within("rendezvous", "net protocol"),
    "launcher/hook": within("launcher", "job process"),
    "launcher/preload": within("launcher", "events hook job output process"),
    "launcher/pmix": within("launcher", "cli job process") | within("rendezvous", "net services"),
    "launcher/workers": within("launcher", "config diagnosis events hook input job machine output pmix preload process")
    | within("rendezvous", "net services"),
    "launcher/inspect": within("launcher", "cli diagnosis events job output process state tunnel workers")
    | within("rendezvous", "net protocol"),
    "launcher/monitor": within("launcher", "diagnosis events job") | within("rendezvous", "net protocol"),
    "launcher/policy": within("launcher", "diagnosis events job output process workers")
    | within("rendezvous", "net protocol"),
    "launcher/remote": within("launcher", "config control events input inspect job output plan process tunnel")
    | within("rendezvous", "net protocol session"),
    PUBLIC: set(),
    "runtime/backends": {PUBLIC},
    "runtime/python": within("runtime", "backends include"),
    "runtime/supervision": within("runtime", "backends include"),
    "runtime/collectives": within("runtime", "backends include supervision"),
    "runtime/bootstrap": within("runtime", "backends collectives include supervision"),
    "runtime/training": within("runtime", "collectives include supervision"),
}
# The agent wires the launcher together, and the programs that link it may use any part.
LAUNCHER = {folder for folder in ALLOWED if folder.startswith(("launcher/", "rendezvous/"))} | {"launcher/agent"}
ALLOWED |= {"launcher/agent": LAUNCHER, "apps/idistrun": LAUNCHER, "apps/load": LAUNCHER}
ALLOWED |= {"apps/bench": {PUBLIC, "runtime/backends", "apps"}, "apps": {PUBLIC}}

WITHOUT_ASIO = (
    "runtime/",
    *within("launcher", "cli config job plan control diagnosis report"),
    *within("rendezvous", "protocol session consensus membership"),
)
WITHOUT_LIBTORCH = ("launcher/", "rendezvous/", BASE)
INCLUDE = re.compile(r'\s*#\s*include\s*[<"]([^>"]+)[>"]')


def folder_of(path: str) -> str | None:
    if path.startswith("idist/"):
        return PUBLIC
    return next((folder for folder in ALLOWED if path.startswith(folder + "/")), None)


def objection(file: str, header: str) -> str | None:
    source, target = folder_of(file), folder_of(header)
    if header.startswith("../"):
        return "name headers by their path from the project's root"
    if source and target and target not in (source, BASE) and target not in ALLOWED[source]:
        return f"{source} may not include {target}"
    if header.startswith(("torch/", "ATen/", "c10/")) and file.startswith(WITHOUT_LIBTORCH):
        return "the launcher builds without LibTorch"
    if header.startswith("boost/asio") and file.startswith(WITHOUT_ASIO):
        return f"{source} may not use Asio"
    if source == BASE and target is None and not header.endswith(".h") and "." in header:
        return f"{BASE} uses only the standard library and libc"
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
