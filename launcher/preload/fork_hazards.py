"""Finds what imports have done that their forks cannot share, or that would have gone otherwise in each worker."""

from __future__ import annotations

import _weakref
import fcntl
import os
import stat
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, NoReturn

HARMLESS_DEVICES = ("/dev/null", "/dev/zero", "/dev/random", "/dev/urandom", "/dev/tty")
GPU_DEVICES = ("/dev/nvidia", "/dev/kfd", "/dev/dri/", "/dev/dxg")
MAPPING_MODULES = ("os", "collections.abc", "_collections_abc")  # of os.environ's methods
GPU_HAZARD = "has initialised CUDA or another GPU runtime, which a forked process cannot use"


def reader() -> str:
    """The module whose code has called the caller."""
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__") in MAPPING_MODULES:
        frame = frame.f_back
    return str(frame.f_globals.get("__name__"))


class Differences:
    """While it is entered, `refuse` is called as soon as Python code asks for what differs between workers.
    `on_read` hears of each other variable that it asks for by name."""

    def __init__(
        self,
        variables: list[str],
        arguments_vary: bool,
        refuse: Callable[[str], NoReturn],
        on_read: Callable[[str], None],
    ) -> None:
        self.variables, self.arguments_vary, self.refuse, self.on_read = variables, arguments_vary, refuse, on_read
        self.mapping: Any = type(os.environ)
        self.look_up = self.mapping.__getitem__
        self.argv = sys.argv
        self.stand_in: Callable[[], object] = lambda: None
        self.edited_argv = False
        # MPI_Init is native code, and would make the server a job of one. With these set to nonsense, it fails.
        has_mpi = "PMI_PORT" in variables or "PMI_FD" in variables
        self.mpi_stoppers = [name for name in ("PMI_PORT", "PMIX_NAMESPACE") if has_mpi and name not in os.environ]

    def reject(self, module: str, what: str) -> NoReturn:
        self.refuse(f"{module} uses {what} when it is imported, which differs between workers or restarts")

    def __enter__(self) -> None:
        watch, names = self, {*self.variables, *map(os.fsencode, self.variables)}

        def look_up(environ: Any, name: Any) -> Any:
            if isinstance(name, (str, bytes)) and name in names:
                watch.reject(reader(), os.fsdecode(name))
            if isinstance(name, (str, bytes)) and sys._getframe(1).f_code.co_name not in ("__iter__", "copy"):
                watch.on_read(os.fsdecode(name))
            return watch.look_up(environ, name)

        class Arguments(list):  # type: ignore[type-arg]
            def __getitem__(self, index: Any) -> Any:
                return watch.argv[0] if index == 0 else watch.reject(reader(), "sys.argv")

            def __iter__(self, *other: object) -> NoReturn:
                watch.reject(reader(), "sys.argv")

            __add__ = __contains__ = __repr__ = __reversed__ = copy = count = index = __iter__

        # A module that goes through all variables must not come upon one that was inherited.
        for name in self.variables:
            vars(os.environ)["_data"].pop(os.fsencode(name), None)
        for name in self.mpi_stoppers:
            os.putenv(name, "MPI_cannot_be_preloaded")
        self.mapping.__getitem__ = look_up
        if self.arguments_vary:
            sys.argv = Arguments(self.argv)
            self.stand_in = _weakref.ref(sys.argv)

    def __exit__(self, *error: object) -> None:
        self.mapping.__getitem__ = self.look_up
        for name in self.mpi_stoppers:
            os.unsetenv(name)
        if self.arguments_vary:
            self.edited_argv = sys.argv is not self.stand_in() or sys.argv != self.argv
            sys.argv = self.argv

    def check(self, module: str) -> None:
        """A variable that a module sets would hold against the worker's own, and so would arguments that it keeps."""
        if self.edited_argv or self.stand_in() is not None:
            self.reject(module, "sys.argv")
        for name in self.variables:
            if os.fsencode(name) in vars(os.environ)["_data"]:
                self.reject(module, name)


def modules_in(folder: str) -> set[str]:
    entries = os.listdir(folder) if os.path.isdir(folder) else []
    names = {entry.partition(".")[0] for entry in entries if entry.endswith((".py", ".so"))}
    return names | {entry for entry in entries if os.path.exists(os.path.join(folder, entry, "__init__.py"))}


def shadowed_module(folder: str) -> str | None:
    """One of the script's folder that an import has put another before. Python will put that folder first again."""
    own = os.path.realpath(folder)
    ahead = {*map(os.path.realpath, sys.path[: sys.path.index(folder)])} - {own} if folder in sys.path else set()
    shared = {name for other in ahead for name in modules_in(other) & modules_in(own)}
    return min(shared - {"__init__", "__main__", *sys.modules}, default=None)


def open_descriptors() -> dict[int, str]:
    """What each leads to, beyond the standard three and the socket to the agent."""
    links = {int(name): "/proc/self/fd/" + name for name in os.listdir("/proc/self/fd")}
    return {number: os.readlink(link) for number, link in links.items() if number > 3 and os.path.lexists(link)}


def stream_behind(number: int) -> int | None:
    return next((stream for stream in (1, 2) if os.path.sameopenfile(number, stream)), None)


def remove_mark_of_openmp() -> None:
    """LLVM's OpenMP makes this file in every fork, and removes it only at an orderly exit, which ours may not reach."""
    mark = f"/dev/shm/__KMP_REGISTERED_LIB_{os.getpid()}_{os.getuid()}"
    if os.path.exists(mark):
        os.unlink(mark)


def count_threads() -> int:
    return len(os.listdir("/proc/self/task"))


def keeps_threads() -> bool:
    """OpenBLAS and others end theirs before a fork, and start them again when they need them."""
    if count_threads() == 1:
        return False
    pid = os.fork()
    if pid == 0:
        remove_mark_of_openmp()
        os._exit(0)
    os.waitpid(pid, 0)
    return count_threads() > 1


def has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def has_temporary_directory() -> bool:
    finalisers = getattr(getattr(sys.modules.get("weakref"), "finalize", None), "_registry", {})
    # torch._dynamo makes this one in PyTorch 2.8, for a template that it has already read back.
    spent = getattr(sys.modules.get("torch.distributed.nn.jit.instantiator"), "_TEMP_DIR", None)
    return any(
        getattr(each.func, "__qualname__", "") == "TemporaryDirectory._cleanup" and each.weakref() is not spent
        for each in finalisers.values()
    )


def file_hazard(number: int) -> str | None:
    """Each worker opens the file again, which takes no lock, and cannot tell whether to empty it as "w+" did."""
    with open(f"/proc/self/fdinfo/{number}", "rb") as facts:
        if b"\nlock:" in facts.read():
            return "locked"
    is_updated = fcntl.fcntl(number, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND) == os.O_RDWR
    return "open for both reading and writing" if is_updated else None


def find_hazard() -> str | None:
    """Why this process must not be forked into workers, to follow the name of the module that was imported last."""
    descriptors = open_descriptors()
    for name in ("torch.cuda", "torch.xpu"):
        if getattr(sys.modules.get(name), "_initialized", False):
            return GPU_HAZARD
    if any(target.startswith(GPU_DEVICES) for target in descriptors.values()):
        return GPU_HAZARD
    if "mpi4py.MPI" in sys.modules and sys.modules["mpi4py.MPI"].Is_initialized():
        return "has initialised MPI, which each worker must do for itself"
    if keeps_threads():
        return "leaves a thread running, which a forked process would lack"
    if has_children():
        return "leaves a child process, which the workers would share"
    if has_temporary_directory():
        return "has made a TemporaryDirectory, which the first worker to exit would delete"
    for number, target in descriptors.items():
        facts = os.fstat(number)
        is_file = (stat.S_ISREG(facts.st_mode) or stat.S_ISDIR(facts.st_mode)) and facts.st_nlink > 0
        if target in HARMLESS_DEVICES or stream_behind(number):
            continue
        if how := file_hazard(number) if is_file and target.startswith("/") else "open":
            return f"leaves {target} {how}, which the workers would share"
    with open("/proc/self/maps", "rb") as maps:
        for line in maps:
            if b" rw-s " in line and line.endswith(b" (deleted)\n"):
                return "has made a lock or other shared memory, which the workers would share"
    return None
