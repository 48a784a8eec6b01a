"""Makes sure that each preloaded module has seen the variables that it would see when the script imports it.

The server makes the script's known assignments ahead of the imports, and takes them back for the script to make again.
It leaves out a module that reads a variable in doubt. A worker ends if a module has seen a wrong value all the same.
"""

from __future__ import annotations

import os
import sys

from fork_hazards import MAPPING_MODULES
from fork_imports import Imports, other_file_for
from fork_native import PREFIXES, NativeRead, loaded_libraries
from fork_watch import is_known, is_standard

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

    from fork_plan import Assignment


def value_of(name: str) -> str | None:
    """Without counting as a read."""
    value = vars(os.environ)["_data"].get(os.fsencode(name))
    return None if value is None else os.fsdecode(value)


def assign(name: str, value: str | None) -> None:
    if value is not None:
        os.environ[name] = value
    elif value_of(name) is not None:
        del os.environ[name]


def end_worker(reason: str) -> NoReturn:
    """An exception could be caught, since imports often are in a `try`."""
    try:
        for stream in filter(None, (sys.stdout, sys.stderr)):
            stream.flush()
    finally:
        os.write(2, f"PreloadError: {reason}\n".encode(errors="replace"))
        os._exit(1)


class Access:
    """A module has found `seen` in a variable, and if it `writes`, has put `written` there."""

    def __init__(self, module: str, name: str, writes: bool = False, written: str | None = None) -> None:
        self.module, self.name, self.seen, self.writes, self.written = module, name, value_of(name), writes, written


class Variables:
    def __init__(self, varying: list[str]) -> None:
        self.varying = varying
        self.imports = Imports()
        self.accesses: list[Access] = []
        self.native: list[NativeRead] = []
        self.checked = (0, 0)  # how many of both
        self.doubts: dict[str, str] = {}  # where the script may have set each by now
        self.taken_back: dict[str, str | None] = {}  # the values with which the script starts
        self.changed: dict[str, str | None] = {}  # by the script, with what native code would now find
        self.libraries = loaded_libraries()
        self.in_table: list[object] = []  # the outermost module being loaded whose libraries need no search
        self.packages: list[str] = []
        self.path: list[str] = []
        self.is_for_script = False  # the import under way is one that the script makes too

    def install(self) -> None:
        self.imports.on_load, self.imports.on_loaded = self.on_load, self.on_loaded
        self.imports.on_reached = self.on_reached
        self.imports.install()
        self.follow_calls("putenv")
        self.follow_calls("unsetenv")

    def follow_calls(self, function: str) -> None:
        plain = getattr(os, function)

        def stand_in(name: Any, *value: Any) -> None:
            plain(name, *value)
            frame = sys._getframe(1)
            while frame.f_back and frame.f_globals.get("__name__") in MAPPING_MODULES:
                frame = frame.f_back
            if not str(frame.f_globals.get("__name__")).startswith(("fork_", "forked_worker")):
                self.on_write(os.fsdecode(name), os.fsdecode(value[0]) if value else None, is_known(frame.f_globals))

        stand_in.__module__, stand_in.__name__, stand_in.__qualname__ = "os", function, function
        # In Python 3.8, the mappings have their own references.
        for owner in os, os.environ, os.environb:
            if function in vars(owner):
                setattr(owner, function, stand_in)

    def on_read(self, name: str) -> None:
        self.accesses.append(Access(self.imports.loading[-1], name))

    def on_write(self, name: str, value: str | None, is_by_known_package: bool) -> None:
        if not self.imports.is_recording:
            if name not in self.varying and (name in self.changed or not is_by_known_package):
                self.changed[name] = value
            return
        self.accesses.append(Access(self.imports.loading[-1], name, True, value))
        # The write waits for the script's import. Else a module's default would keep dotenv from setting its own.
        if is_by_known_package or self.is_for_script:
            self.taken_back.setdefault(name, value_of(name))
        elif name not in self.changed:
            self.taken_back.pop(name, None)

    def note_libraries(self, module: str) -> None:
        earlier, self.libraries = self.libraries, loaded_libraries()
        if module and self.libraries - earlier:
            self.native.append(NativeRead(module, self.libraries - earlier))

    def on_load(self, spec: Any) -> None:
        facts = {"__name__": spec.name, "__file__": spec.origin}
        if spec.name in PREFIXES:
            self.native.append(NativeRead(spec.name, set()))
        if "." not in spec.name and spec.has_location and not is_standard(facts):
            self.packages.append(spec.name)
        if not self.in_table and (is_known(facts) or (is_standard(facts) and spec.origin.endswith(".so"))):
            self.note_libraries(self.imports.loading[-2])
            self.in_table.append(spec)

    def on_loaded(self, spec: Any) -> None:
        if self.in_table and self.in_table[0] is spec:
            self.in_table.clear()
            self.note_libraries("")

    def expect(self, assignment: Assignment) -> None:
        name, value = assignment.name, None if assignment.verb == "unset" else assignment.value
        is_literal = value is not None or assignment.verb == "unset"
        if name in self.varying or "=" in name or "\0" in f"{name}{value}":
            return
        start = value_of(name)
        if (assignment.verb == "default" and start is not None) or (is_literal and start == value):
            return
        if not assignment.is_known:
            self.doubts[name] = assignment.place
            return
        self.taken_back.setdefault(name, start)
        self.changed[name] = self.taken_back[name]
        assign(name, value)

    def hazard(self, module: str) -> str | None:
        """After each import."""
        self.note_libraries(module)
        accesses, native = self.accesses[self.checked[0] :], self.native[self.checked[1] :]
        self.checked = len(self.accesses), len(self.native)
        read = {each.name for each in accesses if not each.writes}
        for name, place in self.doubts.items():
            if name in read or any(each.covers(name) for each in native):
                return f"reads {name}, which {place} may set first; set it with -x instead"
        return None

    def complete(self, path: list[str]) -> None:
        """`path` is sys.path as the imports have left it."""
        self.path = path
        modules = [each.module for each in self.accesses] + [each.module for each in self.native]
        self.imports.complete(dict.fromkeys(modules + self.packages))
        # LLVM's OpenMP reads its variables again during each fork.
        for read in self.native:
            for name in filter(read.covers, self.changed) if read.module == "torch" else ():
                assign(name, read.seen(name))

    def take_back(self) -> None:
        """In a worker, before the script."""
        for name, value in self.taken_back.items():
            assign(name, value)
        self.changed = {name: value_of(name) for name in self.changed}
        for name in "sitecustomize", "usercustomize":
            self.imports.note(name)

    def on_reached(self, modules: list[str], imported: str) -> None:
        """In a worker, at the point where a fresh Python would load these."""
        reached = set(modules)
        for module in reached.intersection(self.packages) if sys.path != self.path else ():
            if other := other_file_for(module, self.path):
                end_worker(
                    f"the script's sys.path leads to {other}, but --preload has imported another {module}; "
                    "put that folder in PYTHONPATH, or name only other modules in --preload"
                )
        for access in self.accesses:
            if access.module not in reached:
                continue
            name, is_as_seen = access.name, value_of(access.name) == access.seen
            if access.writes and (name in self.changed or (name in self.taken_back and is_as_seen)):
                assign(name, access.written)
                if name in self.changed:
                    self.changed[name] = access.written
            elif name in self.changed and not is_as_seen:
                self.reject(name, access.module, imported)
        for read in self.native:
            for name, value in list(self.changed.items()) if read.module in reached else ():
                if value != read.seen(name) and read.covers(name):
                    self.reject(name, read.module, imported)

    def reject(self, name: str, module: str, imported: str) -> NoReturn:
        """Without the values, which may be secrets."""
        package = imported.partition(".")[0]
        end_worker(
            f"the script changes {name} before it imports {package}, but --preload has already imported {module}, "
            "which reads it; set it with -x or --env-file, "
            f"or list in --preload only modules that do not need {module}"
        )
