"""Learns in the server which module imports which. So a worker can tell when its script would have loaded one that is
already there. Python has no hook for the import of such a module, so `__import__` is replaced.
"""

from __future__ import annotations

import builtins
import os
import sys

from fork_plan import parents_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import Any

bootstrap: Any = sys.modules["_frozen_importlib"]


def disguise(stand_in: Any, original: Any) -> Any:
    """Warnings skip the frames of importlib by these names, and pickle finds a function by its own."""
    plain = bootstrap._call_with_frames_removed.__code__
    stand_in.__code__ = stand_in.__code__.replace(co_filename=plain.co_filename, co_name=plain.co_name)
    for name in "__module__", "__name__", "__qualname__", "__doc__":
        setattr(stand_in, name, getattr(original, name))
    return stand_in


def absolute_name(name: str, importer: Any, level: int) -> str:
    package = importer.get("__package__") if level > 0 and isinstance(importer, dict) else None
    return f"{package.rsplit('.', level - 1)[0]}.{name}".rstrip(".") if isinstance(package, str) else name


def other_file_for(name: str, earlier_path: list[str]) -> str | None:
    """Where a folder that the script has added to sys.path makes Python find this preloaded module."""
    find = sys.modules["_frozen_importlib_external"].PathFinder.find_spec
    added = find(name, [entry for entry in sys.path if entry not in earlier_path])
    loaded = getattr(sys.modules.get(name), "__file__", None)
    if not (added and added.origin and loaded) or find(name).origin != added.origin:
        return None
    return str(added.origin) if os.path.realpath(added.origin) != os.path.realpath(loaded) else None


class Imports:
    """A node of the graph is a module, or a name that a lazy module loads when it is asked for."""

    def __init__(self) -> None:
        self.edges: dict[str, set[str]] = {"": set()}
        self.loading = [""]  # the nodes that are being loaded, from the outermost
        self.on_load: Callable[[Any], None] = lambda spec: None
        self.on_loaded: Callable[[Any], None] = lambda spec: None
        self.on_reached: Callable[[list[str], str], None] = lambda nodes, name: None
        self.is_recording = True
        self.targets: list[str] = []
        self.reach: dict[str, int] = {}  # for each node, a bit for each target that it leads to
        self.pending = 0  # the bits of those that the script has yet to import
        self.noted: set[str] = set()

    def install(self) -> None:
        plain_import, plain_by_name, self.plain_load = (
            builtins.__import__,
            bootstrap._gcd_import,
            bootstrap._load_unlocked,
        )

        def run_import(name: Any, globals: Any = None, locals: Any = None, fromlist: Any = (), level: Any = 0) -> Any:
            try:
                if isinstance(name, str) and isinstance(level, int):
                    module = absolute_name(name, globals, level) if level else name
                    self.note(module)
                    for each in fromlist or ():
                        self.note(f"{module}.{each}")
                        if self.is_recording and each not in getattr(sys.modules.get(module), "__dict__", ()):
                            plain_import(name, globals, locals, (), level)
                            self.begin(f"{module}.{each}")
                            try:
                                plain_import(name, globals, locals, (each,), level)
                            finally:
                                self.loading.pop()
                return plain_import(name, globals, locals, fromlist, level)
            except BaseException as error:
                error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
                raise

        def import_by_name(name: Any, package: Any = None, level: Any = 0) -> Any:
            try:
                if isinstance(name, str):
                    self.note(absolute_name(name, {"__package__": package}, level))
                return plain_by_name(name, package, level)
            except BaseException as error:
                error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
                raise

        def load(spec: Any) -> Any:
            self.note(spec.name)
            self.begin(spec.name)
            self.on_load(spec)
            try:
                return self.plain_load(spec)
            finally:
                self.on_loaded(spec)
                self.loading.pop()

        builtins.__import__ = disguise(run_import, plain_import)
        bootstrap._gcd_import = disguise(import_by_name, plain_by_name)
        bootstrap._load_unlocked = disguise(load, self.plain_load)

    def begin(self, node: str) -> None:
        self.edges.setdefault(node, set())
        self.loading.append(node)

    def note(self, name: str) -> None:
        if self.is_recording:
            self.edges[self.loading[-1]].add(name)
        elif name not in self.noted:
            self.noted.add(name)
            reached = 0
            for each in parents_of(name):
                reached |= self.reach.get(each, 0) & self.pending
            if reached:
                self.pending &= ~reached
                self.on_reached([node for bit, node in enumerate(self.targets) if reached >> bit & 1], name)

    def complete(self, targets: Iterable[str]) -> None:
        """From now on, `on_reached` hears of each target once, with the name whose import leads to it."""
        self.is_recording = False
        bootstrap._load_unlocked = self.plain_load
        self.targets = list(targets)
        self.pending = (1 << len(self.targets)) - 1
        importers: dict[str, set[str]] = {}
        for node, imported in self.edges.items():
            for name in imported:
                importers.setdefault(name, set()).add(node)
        for name in list(importers):
            for parent in parents_of(name)[:-1]:
                importers.setdefault(parent, set()).add(name)
        self.reach = {node: 1 << bit for bit, node in enumerate(self.targets)}
        grown = set(self.targets)
        while grown:
            last, grown = grown, set()
            for name in last:
                for node in importers.get(name, ()):
                    if self.reach[name] & ~self.reach.get(node, 0):
                        self.reach[node] = self.reach.get(node, 0) | self.reach[name]
                        grown.add(node)
        self.edges.clear()
