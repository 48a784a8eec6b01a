"""Makes a fork of the server into what a fresh Python would be after the same imports, in one worker's place."""

from __future__ import annotations

import ctypes
import fcntl
import gc
import io
import os
import sys

from fork_hazards import open_descriptors, remove_mark_of_openmp, stream_behind

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from fork_seeds import Seeds

PADDING = "IDIST_PADDING"  # as in launcher/preload/fork_server.cpp
PR_SET_PDEATHSIG, PR_SET_NAME, PR_GET_NAME = 1, 15, 16
SIGKILL = 9
ENVIRONMENT_START_FIELD = 50  # of /proc/self/stat

prctl = ctypes.CDLL(None).prctl
prctl.argtypes = [ctypes.c_int, ctypes.c_void_p]


class WorkerRequest:
    """As launcher/preload/fork_server.cpp writes it."""

    def __init__(self, descriptors: list[int]) -> None:
        with open(descriptors[0], "rb") as file:
            lists = [[file.read(int(file.readline())) for _ in range(int(file.readline()))] for _ in range(4)]
        self.descriptors = descriptors[1:]
        self.arguments = [os.fsdecode(word) for word in lists[0]]
        self.variables, self.printed = lists[1], lists[3]
        self.cpus = [int(cpu) for cpu in lists[2]]


def reopen(number: int) -> None:
    """A file's position is shared with all other forks, until it is opened again."""
    flags = fcntl.fcntl(number, fcntl.F_GETFL)
    fresh = os.open(f"/proc/self/fd/{number}", flags & ~os.O_NOFOLLOW)
    if position := os.lseek(number, 0, os.SEEK_CUR):
        os.lseek(fresh, position, os.SEEK_SET)
    os.dup2(fresh, number, os.get_inheritable(number))
    os.close(fresh)


def sizes_of_rewritten_files(descriptors: list[int]) -> dict[int, int]:
    """Of those that an import opened with "w", which in a fresh worker would drop what earlier ones wrote."""
    written = [number for number in descriptors if fcntl.fcntl(number, fcntl.F_GETFL) & os.O_ACCMODE == os.O_WRONLY]
    files = [each for each in gc.get_objects() if type(each) is io.FileIO and not each.closed] if written else []
    named = [file.fileno() for file in files if file.mode == "wb" and not isinstance(file.name, int)]
    return {number: os.fstat(number).st_size for number in written if number in named}


def renew_streams() -> None:
    """They remember what kind of file they were opened on."""
    text: Any = sys.__stdin__
    if text.buffer is not None and not text.closed:
        buffer: Any = open(0, "rb", closefd=False)  # noqa: SIM115
        buffer.raw.name = "<stdin>"
        lines = os.isatty(0) and not text.write_through
        text.__init__(buffer, text.encoding, text.errors, "\n", lines, text.write_through)
    text = sys.__stdout__
    if isinstance(text.buffer, io.BufferedWriter) and text.line_buffering != os.isatty(1):
        text.reconfigure(line_buffering=os.isatty(1))


class Template:
    """What the server knows that every worker needs. It is made before the imports, and completed after them."""

    def __init__(self, agent: int, seeds: Seeds) -> None:
        self.agent = agent
        self.seeds = seeds
        self.arguments = sys.argv[1:]
        self.name = ctypes.create_string_buffer(16)
        self.streams: dict[int, int | None] = {}
        self.sizes: dict[int, int] = {}

        self.room = len(PADDING) + 1 + len(os.environ.pop(PADDING))
        with open("/proc/self/environ", "rb") as environ, open("/proc/self/stat", "rb") as stat:
            offset = (b"\0" + environ.read()).index(f"\0{PADDING}=".encode())
            self.room_address = int(stat.read().rpartition(b")")[2].split()[ENVIRONMENT_START_FIELD - 3]) + offset

    def complete(self) -> None:
        self.seeds.complete()
        self.streams = {
            number: stream_behind(number)
            for number, target in open_descriptors().items()
            if stream_behind(number) or not target.startswith("/dev/") or target.startswith("/dev/shm/")
        }
        self.sizes = sizes_of_rewritten_files([number for number, stream in self.streams.items() if not stream])
        prctl(PR_GET_NAME, self.name)
        prctl(PR_SET_NAME, b"idistrun-fork")
        remove_mark_of_openmp()

    def begin(self) -> None:
        """The part that needs no request, which may be days away."""
        self.seeds.renew()
        remove_mark_of_openmp()
        for number, stream in self.streams.items():
            if not stream:
                reopen(number)
        if threading := sys.modules.get("threading"):
            threading.main_thread()._set_native_id()

    def apply(self, request: WorkerRequest) -> None:
        os.setsid()
        prctl(PR_SET_PDEATHSIG, SIGKILL)
        if os.getppid() != self.agent:
            raise OSError("the agent is not its parent")
        if request.cpus:
            os.sched_setaffinity(0, request.cpus)
        for number, descriptor in enumerate(request.descriptors):
            os.dup2(descriptor, number)
            os.close(descriptor)
        for number, stream in self.streams.items():
            if stream:
                os.dup2(stream, number, os.get_inheritable(number))
        for number, size in self.sizes.items():
            os.ftruncate(number, size)
        renew_streams()
        prctl(PR_SET_NAME, self.name)
        # What did not exist at the imports may exist now.
        for entry in [entry for entry, finder in sys.path_importer_cache.items() if finder is None]:
            del sys.path_importer_cache[entry]
        # Otherwise an import may have edited them, as it would in any worker.
        if request.arguments != self.arguments:
            sys.argv[1:] = request.arguments
        original = getattr(sys, "orig_argv", [])
        original[len(original) - len(self.arguments) :] = request.arguments
        self.set_variables(request.variables)

    def set_variables(self, entries: list[bytes]) -> None:
        shown, tail = b"", f"{PADDING}=".encode()
        for entry in entries:
            name, _, value = entry.partition(b"=")
            os.environb[name] = value
            if len(shown) + len(entry) + len(tail) < self.room:
                shown += entry + b"\0"
        # For ps and the like, which tell the ranks apart by /proc/PID/environ.
        ctypes.memmove(self.room_address, (shown + tail).ljust(self.room, b"_"), self.room)
