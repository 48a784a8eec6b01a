"""Connects a Python worker to its agent. Every worker's Python compiles this file, and the others only on need.

No thread exists until the script imports torch or JAX. Until then, and whenever a thread keeps the GIL, the agent
gets the stack by a signal that faulthandler serves. launcher/inspect/python_probe.cpp lists the lines that it is sent.
"""

import _thread
import builtins
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import CodeType
    from typing import Any

GREETING = b"Y"
GREETING_SECONDS = 2
STACK_SIGNAL_BELOW_MAX = 3  # as in runtime/base/progress_page.hpp
HIGH_DESCRIPTOR = 900  # out of the way of a script that counts on low ones, and within the usual limit


class Modules:
    """The hook's other files. They can import each other, but the script cannot see them."""

    def __init__(self, sources: "dict[str, bytes]") -> None:
        self.sources = sources
        self.compiled: dict[str, CodeType] = {}
        self.loaded: dict[str, Any] = {}
        self.builtins = dict(vars(builtins), __import__=self.load)

    def compile(self, name: str) -> "CodeType":
        if name not in self.compiled:
            self.compiled[name] = compile(self.sources[name], "<idistrun>", "exec")
        return self.compiled[name]

    def load(self, name: str, *details: "Any") -> "Any":
        if name not in self.sources:
            return __import__(name, *details)
        if name not in self.loaded:
            module = type(sys)("idistrun_" + name)
            vars(module)["__builtins__"] = self.builtins
            exec(self.compile(name), vars(module))
            self.loaded[name] = module
        return self.loaded[name]


def call(address: str, agent: int, greeting: bytes) -> "Any":
    """Returns a socket to the agent, which does not block."""
    import _socket

    connection = _socket.socket(_socket.AF_UNIX)
    try:
        connection.setblocking(False)
        connection.connect("\0" + address)
        if connection.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED) != agent:
            raise ConnectionError("another process has the agent's address")
        connection.send(greeting)
    except OSError:
        connection.close()
        raise
    return connection


def connect(address: str, agent: int) -> int:
    import _socket
    import fcntl

    connection = call(address, agent, GREETING)
    try:
        # Once it has answered, the agent knows whose words these are, however soon the process ends.
        connection.settimeout(GREETING_SECONDS)
        try:
            if not connection.recv(1, _socket.MSG_PEEK):
                raise ConnectionError("the agent has no use for this process")
        except _socket.timeout:
            pass
        connection.setblocking(True)
        lowest = min(HIGH_DESCRIPTOR, os.sysconf("SC_OPEN_MAX") - 1)
        return fcntl.fcntl(connection.fileno(), fcntl.F_DUPFD_CLOEXEC, lowest)
    finally:
        connection.close()


class Connection:
    def __init__(self, descriptor: int, modules: Modules, call: "Callable[[bytes], Any]") -> None:
        self.descriptor, self.modules, self.call = descriptor, modules, call
        # Taken now, since a script may patch them, as gevent does.
        self.read, self.write, self.fstat = os.read, os.write, os.fstat
        self.start_thread = _thread.start_new_thread
        self.writing, self.calling_torch = _thread.allocate_lock(), _thread.allocate_lock()
        self.identity = os.fstat(descriptor)
        self.pid = os.getpid()
        self.stack_signal: int = sys.modules["_signal"].SIGRTMAX - STACK_SIGNAL_BELOW_MAX
        self.has_told_exception = self.owes_post_mortem = self.has_inspector = False
        self.excepthook: object = None

    def is_ours(self) -> bool:
        """A script may close every descriptor, and get this number again for a file of its own."""
        try:
            return os.path.samestat(self.fstat(self.descriptor), self.identity)
        except OSError:
            return False

    def close(self) -> None:
        if self.is_ours():
            os.close(self.descriptor)

    def say(self, line: str) -> None:
        rest = (line + "\n").encode(errors="replace")
        with self.writing:
            while rest and self.is_ours():
                rest = rest[self.write(self.descriptor, rest) :]

    def tell_exception(self, stage: str = "F") -> None:
        """Python keeps an uncaught exception in sys.last_value, whichever hook it is handed to."""
        error = getattr(sys, "last_value", None)
        # Python means to die of SIGINT after a KeyboardInterrupt, and forgets that when an import evaluates text.
        if error is not None and not isinstance(error, KeyboardInterrupt) and os.getpid() == self.pid:
            try:  # noqa: SIM105
                self.modules.load("uncaught").tell(self, stage)
            except Exception:
                pass  # The agent still has what the process prints.

    def listen_for_exception(self, earlier: "Callable[..., object]") -> None:
        def excepthook(*exception: object) -> None:
            try:
                earlier(*exception)
            finally:
                self.tell_exception("")

        # Libraries compare the two to learn whether the script has a hook, and scripts' hooks call the second.
        if sys.excepthook is sys.__excepthook__:
            vars(sys)["__excepthook__"] = excepthook
        self.excepthook = sys.excepthook = excepthook


class Tripwire:
    """Stands in for the finder of a sys.path entry that does not exist, and so hears of imports without an import
    hook that a script could see."""

    def __init__(self, entry: str, connection: Connection) -> None:
        self.entry, self.connection = entry, connection
        self.awaited = ["torch", "jax"]

    def find_spec(self, name: str, target: object = None) -> "Any":
        self.look_for_packages()
        return self.connection.modules.load("debugger").find_pdb(self.connection, self.entry) if name == "pdb" else None

    def look_for_packages(self) -> None:
        for package in tuple(self.awaited):
            folders = getattr(sys.modules.get(package), "__path__", None)
            finder = sys.path_importer_cache.get(folders[0]) if isinstance(folders, list) and folders else None
            if finder and package in self.awaited:
                self.awaited.remove(package)
                if self.connection.is_ours():
                    self.follow_import(self.connection.modules.load("with_" + package), finder)

    def follow_import(self, adapter: "Any", finder: "Any") -> None:
        """`finder` finds the package's submodules. Nothing else tells how far its import has come."""

        def begin() -> None:
            try:
                adapter.begin(self.connection)
            except Exception as error:
                # The script's import must go on.
                self.connection.say(f"!{error!r}")

        def find_spec(*arguments: object) -> object:
            if adapter.is_ready() and vars(finder).pop("find_spec", None):
                begin()
            return type(finder).find_spec(finder, *arguments)

        if adapter.is_ready():
            begin()
        else:
            finder.find_spec = find_spec

    def find_module(self, name: str) -> None:
        """Older releases of pkg_resources ask every finder this way."""


def attach(address: str, agent: int, own_modules: Modules, post_mortem: bool) -> None:
    modules, finders = set(sys.modules), set(sys.path_importer_cache)
    try:
        import atexit
        import faulthandler

        connection = Connection(connect(address, agent), own_modules, lambda greeting: call(address, agent, greeting))
        connection.owes_post_mortem = post_mortem
        os.register_at_fork(after_in_child=connection.close)
        faulthandler.register(connection.stack_signal, connection.descriptor, all_threads=False)
        if not faulthandler.is_enabled():
            faulthandler.enable(connection.descriptor)
        connection.listen_for_exception(sys.excepthook)
        atexit.register(connection.tell_exception)
    except (ImportError, AttributeError, OSError, RuntimeError):
        return
    finally:
        # Before 3.10, atexit forgets its functions when it is imported anew.
        for name in set(sys.modules) - modules - ({"atexit"} if sys.hexversion < 0x030A0000 else set()):
            del sys.modules[name]
        for entry in set(sys.path_importer_cache) - finders:
            del sys.path_importer_cache[entry]
    # Every CPython has such an entry, for a zipped standard library.
    for entry in sys.path:
        if entry.endswith(".zip") and not os.path.exists(entry):
            sys.path_importer_cache[entry] = tripwire = Tripwire(entry, connection)
            # If they are preloaded, no import may follow.
            tripwire.look_for_packages()
            break
    if "pdb" in sys.modules:
        own_modules.load("debugger").adapt(connection, sys.modules["pdb"])
