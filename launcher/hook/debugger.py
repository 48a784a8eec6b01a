"""Gives pdb the user's terminal, on whichever rank it stops. launcher/tunnel/debug_console.hpp has the protocol.

It adapts the class Pdb, and so serves breakpoint(), pdb.set_trace() and torch.distributed.breakpoint() alike.
"""

from __future__ import annotations

import _socket
import io
import os
import sys
from contextlib import ExitStack, closing, suppress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from hook import Connection

ASKS_FOR_PROMPT, ASKS_FOR_POST_MORTEM = b"D", b"M"
KEEP_STREAMS, WITH_TERMINAL = b"K", b"T"
WANTS_LINE, WILL_STEP, END_OF_INPUT = b"\x01", b"\x02", b"\x04"


class Console(io.TextIOBase):
    """Stands for both stdin and stdout."""

    encoding = "utf-8"

    def __init__(self, connection: _socket.socket, stdout: Any) -> None:
        self.connection: _socket.socket | None = connection
        self.stdout = stdout

    def write(self, text: str) -> int:
        # A logger that was made at the prompt keeps this stream.
        if not self.connection:
            return int(self.stdout.write(text))
        self.connection.sendall(text.encode(errors="replace").translate(None, WANTS_LINE + WILL_STEP))
        return len(text)

    def readline(self, size: int | None = -1) -> str:  # type: ignore[override]
        line = b""
        if self.connection:
            self.connection.sendall(WANTS_LINE)
            while not line.endswith((b"\n", END_OF_INPUT)):
                line += self.connection.recv(65536) or END_OF_INPUT
        return line.rstrip(END_OF_INPUT).decode(errors="replace")


def replace(undo: ExitStack, owner: object, **values: object) -> None:
    for name, value in values.items():
        undo.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)


def use_terminal(undo: ExitStack, debugger: Any, terminal: int) -> None:
    """As the descriptor 0, which readline and IPython need for their editing."""
    own = os.dup(0)
    undo.callback(os.close, own)
    undo.callback(os.dup2, own, 0)
    os.dup2(terminal, 0)
    stdin = undo.enter_context(open(0, closefd=False))  # noqa: SIM115
    replace(undo, sys, stdin=stdin, stdout=sys.__stdout__)
    replace(undo, debugger, stdin=stdin, stdout=sys.__stdout__)


def use_console(undo: ExitStack, debugger: Any, connection: _socket.socket) -> None:
    console = Console(connection, sys.stdout)
    undo.callback(setattr, console, "connection", None)
    replace(undo, sys, stdin=console, stdout=console)
    replace(undo, debugger, stdin=console, stdout=console, use_rawinput=False)
    if hasattr(debugger, "pt_app"):  # IPython's, which would go past both
        replace(undo, debugger, cmdloop=lambda: sys.modules["cmd"].Cmd.cmdloop(debugger))


def take_turn(undo: ExitStack, agent: Connection, debugger: Any) -> _socket.socket:
    connection: _socket.socket = undo.enter_context(closing(agent.call(ASKS_FOR_PROMPT)))
    connection.setblocking(True)
    letter, attached, _, _ = connection.recvmsg(1, _socket.CMSG_SPACE(4))
    terminal = int.from_bytes(attached[0][2], sys.byteorder) if attached else -1
    if attached:
        undo.callback(os.close, terminal)
    if letter == WITH_TERMINAL and attached and os.isatty(1):
        use_terminal(undo, debugger, terminal)
    elif letter and letter != KEEP_STREAMS:
        use_console(undo, debugger, connection)
    return connection


def adapt(agent: Connection, pdb: Any) -> None:
    plain = pdb.Pdb.interaction
    prompts: set[tuple[int, int]] = set()  # by process and thread, since the command `debug` opens one within another

    def interaction(debugger: Any, frame: Any, *details: object) -> object:
        own = os.getpid(), sys.modules["_thread"].get_ident()
        # Such as a debugger that serves a socket.
        has_own_streams = not debugger.use_rawinput and debugger.stdin not in (sys.stdin, sys.__stdin__)
        if own in prompts:
            return plain(debugger, frame, *details)
        with ExitStack() as undo:
            prompts.add(own)
            undo.callback(prompts.discard, own)
            connection = None
            with suppress(OSError):
                connection = None if has_own_streams else take_turn(undo, agent, debugger)
            result = plain(debugger, frame, *details)
            goes_on = debugger.stoplineno == -1 and debugger.returnframe is None and not debugger.breaks
            if connection and frame and not goes_on and not debugger.quitting:
                with suppress(OSError):
                    connection.send(WILL_STEP)
            return result

    pdb.Pdb.interaction = interaction


def find_pdb(agent: Connection, entry: str) -> Any:
    """The module that would be found behind this entry of sys.path, adapted once it has been loaded."""
    later = sys.path[sys.path.index(entry) + 1 :] if entry in sys.path else []
    spec = sys.modules["_frozen_importlib_external"].PathFinder.find_spec("pdb", later)
    if spec and spec.loader:
        load = spec.loader.exec_module

        def load_and_adapt(module: Any) -> None:
            load(module)
            if module.__name__ == "pdb" and hasattr(module, "Pdb"):
                adapt(agent, module)

        spec.loader.exec_module = load_and_adapt
    return spec


def post_mortem(agent: Connection, error: BaseException) -> None:
    if not error.__traceback__:
        return
    with closing(agent.call(ASKS_FOR_POST_MORTEM)) as connection, suppress(KeyboardInterrupt):
        connection.setblocking(True)
        if connection.recv(1):
            import pdb

            # From 3.13 on, it can also go through a chain of exceptions.
            pdb.post_mortem(error if sys.hexversion >= 0x030D0000 else error.__traceback__)  # type: ignore[arg-type, unused-ignore]
