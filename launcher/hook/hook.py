"""Connects a Python worker to its agent. Nothing is patched, and no thread exists until the script imports torch.

Until then, and whenever a thread keeps the GIL, the agent gets the stack by a signal that faulthandler serves.
"""

import _thread
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType

GREETING = b"Y"
STACK_SIGNAL_BELOW_MAX = 3  # as in runtime/base/progress_page.hpp
HIGH_DESCRIPTOR = 900  # out of the way of a script that counts on low ones, and within the usual limit

# Taken now, since gevent replaces it.
start_thread = _thread.start_new_thread
signals = sys.modules["_signal"]


def connect(address: str, agent: int) -> int:
    import _socket
    import fcntl

    connection = _socket.socket(_socket.AF_UNIX)
    try:
        connection.setblocking(False)
        connection.connect("\0" + address)
        if connection.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED) != agent:
            raise ConnectionError("another process has the agent's address")
        connection.setblocking(True)
        lowest = min(HIGH_DESCRIPTOR, os.sysconf("SC_OPEN_MAX") - 1)
        return fcntl.fcntl(connection.fileno(), fcntl.F_DUPFD_CLOEXEC, lowest)
    finally:
        connection.close()


class Connection:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        # Taken now, since a script may patch them.
        self.read, self.write, self.fstat = os.read, os.write, os.fstat
        self.identity = os.fstat(descriptor)
        self.calling_torch = _thread.allocate_lock()
        self.pid = os.getpid()

    def is_ours(self) -> bool:
        """A script may close every descriptor, and get this number again for a file of its own."""
        try:
            return os.path.samestat(self.fstat(self.descriptor), self.identity)
        except OSError:
            return False

    def close(self) -> None:
        if self.is_ours():
            os.close(self.descriptor)

    def fall_silent(self) -> None:
        """A thread that is inside PyTorch when the interpreter ends would abort the process."""
        if os.getpid() == self.pid:
            self.calling_torch.acquire(timeout=5)


class Tripwire:
    """Stands in for the finder of a sys.path entry that does not exist, and so hears of imports without an import
    hook that a script could see."""

    def __init__(self, entry: str, connection: Connection, inspector: "bytes | CodeType") -> None:
        self.entry, self.connection, self.inspector = entry, connection, inspector

    def find_spec(self, name: str, target: object = None) -> None:
        is_time = "torch" in sys.modules and hasattr(sys.modules.get("json"), "loads")
        if is_time and sys.path_importer_cache.get(self.entry) is self:
            sys.path_importer_cache[self.entry] = None
            if self.connection.is_ours():
                self.start()

    def find_module(self, name: str) -> None:
        """Older releases of pkg_resources ask every finder this way."""

    def start(self) -> None:
        import atexit

        atexit.register(self.connection.fall_silent)
        # The thread inherits the mask, so that it never takes a signal that the script waits for.
        mask = signals.pthread_sigmask(signals.SIG_BLOCK, signals.valid_signals())
        try:
            start_thread(self.serve, ())
        except RuntimeError:
            self.connection.close()
        finally:
            signals.pthread_sigmask(signals.SIG_SETMASK, mask)

    def serve(self) -> None:
        scope = dict(globals())
        try:
            code = (
                compile(self.inspector, "<idistrun>", "exec") if isinstance(self.inspector, bytes) else self.inspector
            )
            exec(code, scope)
            scope["serve"](self.connection)
        except Exception:
            # The agent then knows that it cannot look into this rank, and the script's output stays its own.
            self.connection.close()


def attach(address: str, agent: int, inspector: "bytes | CodeType") -> None:
    modules, finders = set(sys.modules), set(sys.path_importer_cache)
    try:
        import faulthandler

        connection = Connection(connect(address, agent))
        os.register_at_fork(after_in_child=connection.close)
        faulthandler.register(signals.SIGRTMAX - STACK_SIGNAL_BELOW_MAX, connection.descriptor, all_threads=False)
        os.write(connection.descriptor, GREETING)
    except (ImportError, AttributeError, OSError, RuntimeError):
        return
    finally:
        for name in set(sys.modules) - modules:
            del sys.modules[name]
        for entry in set(sys.path_importer_cache) - finders:
            del sys.path_importer_cache[entry]
    # Every CPython has such an entry, for a zipped standard library.
    for entry in sys.path:
        if entry.endswith(".zip") and not os.path.exists(entry):
            sys.path_importer_cache[entry] = tripwire = Tripwire(entry, connection, inspector)
            # If torch is preloaded, no import may follow.
            tripwire.find_spec("torch")
            break
