"""Keeps the garbage collector away from the preloaded objects. Each of its passes would copy all their pages into the
worker, and those at exit take two thirds of the time that a worker with PyTorch needs to end.

A frozen cycle is never freed, nor is anything that it refers to, which may be all of the script's globals. So the
objects thaw at exit if Python code could tell the difference.
"""

from __future__ import annotations

import gc
import io
import sys

NO_COLLECTIONS = 2**30


def is_standard_stream(each: object) -> bool:
    """Python flushes those by itself."""
    streams = [sys.__stdin__, sys.__stdout__, sys.__stderr__]
    buffers = [getattr(stream, "buffer", None) for stream in streams]
    return any(each is layer for layer in (*streams, *buffers, *(getattr(one, "raw", None) for one in buffers)))


def awaits_finaliser(each: object) -> bool:
    # That one is a module's global, and made to be finalised late.
    if each is getattr(sys.modules.get("multiprocessing.resource_tracker"), "_resource_tracker", None):
        return False
    if type(each) not in (io.TextIOWrapper, io.BufferedReader, io.BufferedWriter, io.FileIO):
        return type(each) not in (io.StringIO, io.BytesIO)
    try:
        return isinstance(each, io.IOBase) and each.fileno() >= 0 and not is_standard_stream(each)
    except (OSError, ValueError):
        return False


def any_awaits_finaliser() -> bool:
    """Of the objects that are not frozen."""
    objects = gc.get_objects()
    # By identity, and without getattr, so that no metaclass has a say.
    kinds = {id(kind): kind for kind in map(type, objects)}
    final = {key for key, kind in kinds.items() if any("__del__" in vars(base) for base in kind.__mro__)}
    return any(awaits_finaliser(each) for each in objects if id(type(each)) in final)


class FrozenHeap:
    """Is entered for the imports."""

    def __enter__(self) -> None:
        self.kept: list[object] = [self]  # a cycle, so that it outlasts the interpreter
        # First, so that it runs last. An import at the top would be undone, and before 3.10 the list with it.
        __import__("atexit").register(self.prepare_exit)
        self.thresholds = gc.get_threshold()
        gc.set_threshold(NO_COLLECTIONS)

    def __exit__(self, *error: object) -> None:
        self.must_thaw = any_awaits_finaliser()
        gc.freeze()
        if gc.get_threshold()[0] == NO_COLLECTIONS:
            gc.set_threshold(self.thresholds[0])

    def prepare_exit(self) -> None:
        if self.must_thaw or any_awaits_finaliser():
            gc.unfreeze()
        else:
            # Python empties the modules that are still alive at its end, which frees their globals without a collector.
            self.kept.extend(sys.modules.values())
