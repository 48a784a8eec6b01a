"""Writes this process's heartbeat page, in the layout of runtime/base/heartbeat_page.hpp."""

from __future__ import annotations

import fcntl
import functools
import mmap
import os
import socket
import struct
import threading
import time
from contextlib import suppress

from idistrun import _agent

GREETING = b"B"
SIZE = 4160
# The places of its first words.
BEATS, IS_WATCHED, HOLDS_TERM, NUMBER_COUNT, FIRST_STEP, LAST_STEP = 0, 1, 2, 3, 4, 6
NUMBERS, NUMBER_LIMIT, NUMBER = 64, 32, struct.Struct("d55sx")
SECTIONS, SECTION_LIMIT, SECTION = 2112, 16, struct.Struct("qd111sx")
WORD = 8
MFD_CLOEXEC, MFD_ALLOW_SEALING, F_ADD_SEALS, F_SEAL_SHRINK = 1, 2, 1033, 2


def _encode(name: object, limit: int) -> bytes:
    """Cut between characters."""
    return str(name).encode(errors="replace")[:limit].decode(errors="ignore").encode()


class Page:
    def __init__(self, memory: mmap.mmap | bytearray) -> None:
        self.memory = memory
        self.words, self.reals = memoryview(memory).cast("q"), memoryview(memory).cast("d")
        self.numbers: dict[str, int] = {}  # the place of each in `reals`
        self.serial = 0
        # A signal's handler may open a section.
        self.lock = threading.RLock()

    def beat(self) -> None:
        self.words[BEATS] += 1

    def set_step(self, step: int) -> None:
        words, now = self.words, time.monotonic_ns()
        words[LAST_STEP] = step
        words[LAST_STEP + 1] = now
        if not words[FIRST_STEP + 1]:
            words[FIRST_STEP], words[FIRST_STEP + 1] = step, now

    def set_number(self, name: str, value: float) -> None:
        if name in self.numbers:
            self.reals[self.numbers[name]] = value
            return
        with self.lock:
            if name not in self.numbers and len(self.numbers) < NUMBER_LIMIT:
                offset = NUMBERS + len(self.numbers) * NUMBER.size
                NUMBER.pack_into(self.memory, offset, value, _encode(name, 55))
                self.numbers[name] = offset // WORD
                self.words[NUMBER_COUNT] = len(self.numbers)

    def open_section(self, name: str, timeout: float) -> int | None:
        """Returns the word to clear at its end."""
        with self.lock:
            for offset in range(SECTIONS, SECTIONS + SECTION_LIMIT * SECTION.size, SECTION.size):
                if not self.words[offset // WORD]:
                    SECTION.pack_into(self.memory, offset, 0, timeout, _encode(name, 111))
                    self.words[offset // WORD] = self.serial = self.serial + 1
                    return offset // WORD
        return None


def _share() -> mmap.mmap:
    # conda's builds of Python have neither os.memfd_create nor the names of the seals.
    import ctypes

    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"idist-heartbeats", MFD_CLOEXEC | MFD_ALLOW_SEALING)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), "memfd_create")
    with open(descriptor, "wb") as file:
        file.truncate(SIZE)
        fcntl.fcntl(file, F_ADD_SEALS, F_SEAL_SHRINK)
        with _agent.call() as agent:
            socket.send_fds(agent, [GREETING], [file.fileno()])
            # Once it has hung up, the agent knows whose page this is, however soon the process ends.
            with suppress(socket.timeout):
                agent.recv(1)
        return mmap.mmap(file.fileno(), SIZE)


_own: dict[None, Page | None] = {}


def own() -> Page | None:
    """None under other launchers."""
    if not _own:
        with _making:
            if not _own:
                page = None
                with suppress(OSError, ImportError):
                    page = Page(_share()) if _agent.is_launcher() else None
                _own[None] = page
                if page:
                    _end_watch_with_script()
    return _own[None]


def end_watch() -> None:
    if page := _own.get(None):
        page.words[IS_WATCHED] = 0


@functools.cache
def _end_watch_with_script() -> None:
    """Python calls threading._shutdown when the script has ended, ahead of all exit handlers."""
    join_threads = vars(threading)["_shutdown"]

    # By this name the launcher knows the stack of a process that waits for its threads.
    def _shutdown() -> None:
        end_watch()
        try:
            join_threads()
        finally:
            end_watch()  # which one of them may have begun again

    vars(threading)["_shutdown"] = _shutdown


def _forget() -> None:
    """A child has sections of its own, and so gets a page of its own."""
    global _making
    _own.clear()
    _making = threading.RLock()


_making = threading.RLock()
os.register_at_fork(after_in_child=_forget)
