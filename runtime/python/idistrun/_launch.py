"""launch(): starts the launcher, and serves its workers a function. launcher/tunnel/reception.hpp is the other end."""

from __future__ import annotations

import codecs
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from datetime import timedelta
from pathlib import Path
from selectors import EVENT_READ, DefaultSelector
from typing import IO, Any, TypeVar

from idistrun import _call, _channel
from idistrun._binary import find_launcher

Result = TypeVar("Result")

USAGE_ERROR = 2
MESSAGE_LIMIT = 65536
# The switches that are on unless they are turned off.
NEGATABLE = {"keep_descendants", "pmi"}
# For a package that only this process's sys.path has.
RANK_PROGRAM = "import sys; sys.path.append(sys.argv.pop()); __import__('idistrun._rank')._rank.main()"


class JobError(RuntimeError):
    """A job of launch() has failed or was stopped. If a rank's exception could be carried over, it is the __cause__."""

    __module__ = "idistrun"

    def __init__(self, message: str, exit_code: int = 1, rank: int | None = None, traceback: str | None = None) -> None:
        super().__init__(message)
        self.exit_code = exit_code
        self.rank = rank
        """The root cause, if that is a rank."""
        self.traceback = traceback
        """Its traceback, if it has raised."""


def _words(name: str, value: object) -> Iterator[str]:
    option = name.replace("_", "-")
    if value is True:
        yield f"--{option}"
    elif value is False or value is None:
        yield from [f"--no-{option}"] if value is False and name in NEGATABLE else []
    elif isinstance(value, Mapping):
        yield from (f"--{option}={key}{':' if name == 'hosts' else '='}{each}" for key, each in value.items())
    elif isinstance(value, (list, tuple)):
        yield from (word for each in value for word in _words(name, each))
    else:
        yield f"--{option}={value.total_seconds() if isinstance(value, timedelta) else value}"


class _Ranks:
    """Serves each on a thread of its own."""

    def __init__(self, call: bytes) -> None:
        self.call = call
        self.answers: dict[int, tuple[bytes, bytearray]] = {}  # of the last generation, by rank
        self.generation = -1
        self.lock = threading.Lock()

    def admit(self, descriptor: int) -> None:
        connection = socket.socket(fileno=descriptor)
        connection.setblocking(True)
        connection.set_inheritable(False)
        threading.Thread(target=self.serve, args=(connection,), daemon=True).start()

    def serve(self, connection: socket.socket) -> None:
        with connection, suppress(OSError):
            generation, rank = map(int, _channel.receive(connection)[1].split())
            with self.lock:
                if generation > self.generation:
                    self.generation, self.answers = generation, {}
            _channel.send(connection, _channel.CALL, self.call)
            self.keep(generation, rank, (_channel.HELLO, bytearray()))
            self.keep(generation, rank, _channel.receive(connection))

    def results(self) -> list[Any]:
        """None for a rank that has called sys.exit()."""
        answers = [self.answers[rank] for rank in sorted(self.answers)]
        return [pickle.loads(content) if kind == _channel.RESULT else None for kind, content in answers]

    def keep(self, generation: int, rank: int, answer: tuple[bytes, bytearray]) -> None:
        with self.lock:
            if generation == self.generation:
                self.answers[rank] = answer


def _forward(pipe: IO[bytes], stream: IO[str]) -> Callable[[], bool]:
    decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def forward() -> bool:
        received = os.read(pipe.fileno(), MESSAGE_LIMIT)
        stream.write(decoder.decode(received))
        stream.flush()
        return bool(received)

    return forward


def _leave_ctrl_c_to_debugger(undo: ExitStack) -> None:
    """The terminal sends it to the launcher too, which passes it to the rank that is at a prompt."""
    earlier = signal.getsignal(signal.SIGINT)
    if os.isatty(0) and earlier is not None and threading.current_thread() is threading.main_thread():
        undo.callback(signal.signal, signal.SIGINT, earlier)
        signal.signal(signal.SIGINT, lambda *_: None)


def _attend(launcher: subprocess.Popen[bytes], link: socket.socket, ranks: _Ranks) -> str | None:
    """Returns the launcher's verdict, if it has come to one."""
    verdicts: list[str] = []
    prompt = ExitStack()

    def hear() -> bool:
        message, descriptors, _, _ = socket.recv_fds(link, MESSAGE_LIMIT, 1)
        for descriptor in descriptors:
            ranks.admit(descriptor)
        if message.startswith(b"V"):
            verdicts.append(message[1:].decode(errors="replace"))
        elif message == b"D":
            _leave_ctrl_c_to_debugger(prompt)
        elif message == b"E":
            prompt.close()
        return bool(message)

    with prompt, DefaultSelector() as selector:
        selector.register(link, EVENT_READ, hear)
        for pipe, stream in ((launcher.stdout, sys.stdout), (launcher.stderr, sys.stderr)):
            if pipe:
                selector.register(pipe, EVENT_READ, _forward(pipe, stream))
        while selector.get_map():
            # What the workers leave running may keep the pipes open.
            has_ended = launcher.poll() is not None
            ready = selector.select(0 if has_ended else 1)
            if has_ended and not ready:
                break
            for key, _ in ready:
                if not key.data():
                    selector.unregister(key.fileobj)
    launcher.wait()
    return verdicts[0] if verdicts else None


def _end(launcher: subprocess.Popen[bytes], link: socket.socket, ranks: _Ranks) -> None:
    """The workers get their usual time, unless there is a second interrupt."""
    try:
        # A terminal or Jupyter has sent the interrupt to the launcher too.
        with suppress(subprocess.TimeoutExpired):
            launcher.wait(1)
        launcher.terminate()
        _attend(launcher, link, ranks)
    finally:
        link.close()  # at which it kills all
        for pipe in filter(None, (launcher.stdout, launcher.stderr)):
            pipe.close()
        launcher.wait()


def _failure(command: list[str], code: int, verdict: str | None, ranks: _Ranks) -> Exception:
    if verdict is None and code == USAGE_ERROR:
        said = subprocess.run([command[0], "--dry-run", *command[1:]], capture_output=True, text=True).stderr
        return ValueError(said.strip().removeprefix("idistrun: ") or "the launcher has refused the options")
    blamed, _, text = (verdict or "").partition(" ")
    rank = int(blamed) if blamed else None
    kind, content = ranks.answers.get(-1 if rank is None else rank, (None, b""))
    traceback, packed = pickle.loads(content) if kind == _channel.FAILURE else (None, None)
    if traceback:
        text = text.partition("\n")[0] + "\n" + traceback.rstrip()
    error = JobError(text or f"the launcher returned {code}", code, rank, traceback)
    with suppress(Exception):
        error.__cause__ = pickle.loads(packed) if packed else None
    return error


def launch(
    fn: Callable[..., Result], args: Iterable[object] = (), nproc_per_node: int | str | None = None, **options: Any
) -> list[Result]:
    """Runs `fn(*args)` on every rank of a new job, and returns the results in the order of the ranks.

    `options` are the launcher's, as in `hosts="n1:4,n2:4"`, `max_restarts=3`, `tag_output=True` or `env={"A": 1}`.
    A list repeats its option. Raises JobError if the job fails, and ValueError for a wrong option.
    """
    if _call.is_importing_script():
        raise RuntimeError(
            "each rank imports the script, which then calls idistrun.launch() again; "
            'put that call under `if __name__ == "__main__":`'
        )
    ranks = _Ranks(_call.pack_call(fn, tuple(args)))
    words = [word for pair in {"nproc_per_node": nproc_per_node, **options}.items() for word in _words(*pair)]
    command = [find_launcher(), *words, "--no-python", sys.executable, "-u", "-c", RANK_PROGRAM]
    command.append(str(Path(__file__).absolute().parents[1]))
    # A notebook's streams are not the process's own.
    out, err = (
        None if ours is own else subprocess.PIPE
        for ours, own in ((sys.stdout, sys.__stdout__), (sys.stderr, sys.__stderr__))
    )
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()
    link, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with link:
        with theirs:
            launcher = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL if "ipykernel" in sys.modules else None,
                stdout=out,
                stderr=err,
                pass_fds=[theirs.fileno()],
                env={**os.environ, "IDIST_CALLER_FD": str(theirs.fileno())},
            )
        try:
            verdict = _attend(launcher, link, ranks)
        finally:
            _end(launcher, link, ranks)
    if launcher.returncode != 0:
        raise _failure(command, launcher.returncode, verdict, ranks)
    return ranks.results()
