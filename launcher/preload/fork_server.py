"""The fork server of --preload. Its Python was started with the workers' own command, and is held in sitecustomize.
Each fork returns from there, so that Python itself runs the script and ends it, just as it would without a server.

Descriptor 3 is a socket to the agent (launcher/preload/fork_server.cpp), which asks for a number of forks at a time.
"""

from __future__ import annotations

import _socket
import os
import sys
import zipimport

from fork_hazards import Differences, find_hazard, remove_mark_of_openmp, shadowed_module
from fork_heap import FrozenHeap
from fork_native import WithoutAllocatorThread
from fork_plan import Step, plan_imports
from fork_script import read_script
from fork_seeds import Seeds
from fork_variables import Variables
from fork_watch import TemporaryFiles, Watch
from forked_worker import Template, WorkerRequest

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import NoReturn

AGENT_SOCKET = 3
IMPORTING, READY, FORKED, ALL_FORKED, REFUSED = b"I", b"R", b"B", b"D", b"N"
MESSAGE_LIMIT = 1024

signals = sys.modules["_signal"]
temporary_files = TemporaryFiles()


def refuse(reason: str, connection: int = AGENT_SOCKET) -> NoReturn:
    sys.setprofile(None)
    try:
        temporary_files.remove()
        os.write(connection, (REFUSED + reason.encode(errors="replace"))[:MESSAGE_LIMIT])
    finally:
        os._exit(0)


def describe(error: BaseException) -> str:
    return "".join([f"{type(error).__name__}: ", *str(error).splitlines()[:1]])


def script_folder() -> str | None:
    """What Python is going to put first in sys.path."""
    script = sys.argv[0]
    if script not in ("-m", "-c"):
        try:
            if os.path.isdir(script) or zipimport.zipimporter(script):
                return os.path.join(os.getcwd(), script)
        except ImportError:
            pass
    if getattr(sys.flags, "safe_path", False):
        return None
    return {"-m": os.getcwd(), "-c": ""}.get(script, os.path.dirname(os.path.realpath(script)))


class Importer:
    """Runs imports, and gives up after the first that rules out forking."""

    def __init__(self, varying: list[str], arguments_vary: bool) -> None:
        self.variables, self.watch = Variables(varying), Watch(refuse)
        self.differences = Differences(varying, arguments_vary, refuse, self.variables.on_read)
        self.seeds = Seeds(self.watch)
        temporary_files.attach(self.watch)
        self.variables.install()

    def run(self, name: str, load: Callable[[], object]) -> None:
        try:
            with WithoutAllocatorThread(), self.differences, self.watch:
                load()
        except BaseException as error:
            refuse(f"cannot import {name}: {describe(error)}")
        self.differences.check(name)
        hazard = temporary_files.hazard() or self.seeds.hazard() or find_hazard() or self.watch.command
        if hazard := hazard or self.variables.hazard(name):
            refuse(f"importing {name} {hazard}")


def announce(module: str) -> None:
    """If the server gives up or crashes before the next call, the agent starts another without this module."""
    os.write(AGENT_SOCKET, IMPORTING + os.fsencode(module))
    if not os.read(AGENT_SOCKET, MESSAGE_LIMIT):
        os._exit(0)


def customise_site() -> None:
    site = sys.modules["site"]
    site.execsitecustomize()
    if site.ENABLE_USER_SITE:
        site.execusercustomize()


def take_step(step: Step, importer: Importer, folder: str | None) -> None:
    name, working_folder = step.name, os.getcwd()
    parent, _, last = name.rpartition(".")
    if name in sys.modules or (step.is_attribute and last in getattr(sys.modules.get(parent), "__dict__", ())):
        return
    announce(name)
    importer.variables.is_for_script = step.is_in_script
    importer.run(name, lambda: __import__(parent, fromlist=[last]) if step.is_attribute else __import__(name))
    if os.getcwd() != working_folder:
        refuse(f"importing {name} changes the working folder, in which Python has yet to find the script")
    if folder is not None and (shadowed := shadowed_module(folder)):
        refuse(f"importing {name} puts another module {shadowed} ahead of the script's own in sys.path")


def import_all(modules: list[str], left_out: list[str], program: str, importer: Importer) -> list[str]:
    """Returns sys.path as the script will find it."""
    importer.run("sitecustomize", customise_site)
    folder = script_folder()
    if folder is not None:
        sys.path.insert(0, folder)
    plan = plan_imports(read_script(program, modules, left_out), modules, left_out)
    if not any(isinstance(each, Step) for each in plan):
        refuse("" if left_out else "auto finds no installed module that the script always imports; name the modules")
    for each in plan:
        if isinstance(each, Step):
            take_step(each, importer, folder)
        else:
            importer.variables.expect(each)
    announce("")
    path = list(sys.path)
    if folder in sys.path:
        sys.path.remove(folder)
    return path


def fork_idle_workers(count: int) -> _socket.socket | None:
    """Forks through a process that exits, so that the agent adopts them. Each returns its own socket to the agent."""
    finished, working = os.pipe()
    middle = os.fork()
    if middle:
        os.close(working)
        os.read(finished, 1)
        os.close(finished)
        os.waitpid(middle, 0)
        return None
    os.close(finished)
    remove_mark_of_openmp()
    if all(os.fork() for _ in range(count)):
        os._exit(0)
    ours, theirs = _socket.socketpair(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
    ours.setblocking(True)
    connection = _socket.socket(fileno=AGENT_SOCKET)
    connection.setblocking(True)
    rights = (_socket.SOL_SOCKET, _socket.SCM_RIGHTS, theirs.fileno().to_bytes(4, sys.byteorder))
    connection.sendmsg([FORKED + str(os.getpid()).encode()], [rights])
    theirs.close()
    # The number stays taken, so that none of the request's descriptors arrives there.
    os.dup2(ours.fileno(), connection.detach())
    os.close(working)
    return ours


def await_request(connection: _socket.socket, template: Template) -> WorkerRequest:
    try:
        template.begin()
        _, attached, _, _ = connection.recvmsg(1, _socket.CMSG_SPACE(5 * 4))
        if not attached:
            os._exit(0)
        request = WorkerRequest(list(memoryview(attached[0][2]).cast("i")))
        # A scheduler may have signalled every process, when this was no worker yet.
        while signals.sigtimedwait(signals.sigpending(), 0):
            pass
        os.close(AGENT_SOCKET)
        template.apply(request)
        connection.send(READY)
    except BaseException as error:
        refuse(f"a forked process failed with {describe(error)}", connection.fileno())
    connection.close()
    return request


def fork_workers(template: Template) -> None:
    mask = signals.pthread_sigmask(signals.SIG_BLOCK, signals.valid_signals())
    os.write(AGENT_SOCKET, READY)
    while not (connection := fork_idle_workers(int(os.read(AGENT_SOCKET, MESSAGE_LIMIT)))):
        os.write(AGENT_SOCKET, ALL_FORKED)
    request = await_request(connection, template)
    signals.pthread_sigmask(signals.SIG_SETMASK, mask)
    for stream, printed in enumerate(request.printed, 1):
        while printed:
            printed = printed[os.write(stream, printed) :]


def serve(settings: str, agent: int) -> None:
    """Returns only in a worker."""
    server = os.getpid()
    try:
        os.set_inheritable(AGENT_SOCKET, False)
        modules, left_out, varying, arguments_vary, program = settings.split("\n", 4)
        importer = Importer(varying.split(","), bool(arguments_vary))
        template = Template(agent, importer.seeds)
        with FrozenHeap():
            path = import_all(modules.split(","), left_out.split(",") if left_out else [], program, importer)
            importer.variables.complete(path)
            template.complete()
        fork_workers(template)
        importer.variables.take_back()
    except BaseException as error:
        # A worker leads its own session, and the agent already counts on it.
        if os.getsid(0) != server:
            raise
        refuse(f"the fork server failed with {describe(error)}")
