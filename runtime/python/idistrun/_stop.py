"""stop_requested(): turns SIGTERM and SIGUSR1 on any rank into an answer that all ranks get at the same call."""

from __future__ import annotations

import atexit
import json
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any, NoReturn

from idistrun import _agent, _page
from idistrun._store import Store

EXIT_CODE = 75  # as in runtime/base/stop_request.hpp


class _Signals:
    def __init__(self) -> None:
        self.received = 0
        self.earlier: dict[int, Any] = {}  # the handlers that ours stands in front of

    def listen(self) -> None:
        """Python lets only its main thread set handlers. An ignored signal stays ignored."""
        if threading.current_thread() is not threading.main_thread():
            return
        for number in (signal.SIGTERM, signal.SIGUSR1):
            # None stands for a handler in native code, which could not be called from here.
            if (earlier := signal.getsignal(number)) not in (self.hear, signal.SIG_IGN, None):
                self.earlier[number] = earlier
                signal.signal(number, self.hear)

    def hear(self, number: int, frame: FrameType | None) -> None:
        self.received = number
        if callable(self.earlier[number]):
            self.earlier[number](number, frame)

    def forget(self) -> None:
        """A forked child asks nobody whether to stop, and its parent may count on SIGTERM to end it."""
        for number, earlier in self.earlier.items():
            if signal.getsignal(number) == self.hear:
                signal.signal(number, earlier)
        self.earlier.clear()


class _StoreVote:
    """For ranks with no process group. They need not wait for each other: whoever first comes to a call decides it.

    One key holds the last call that has been decided, and the signal if the answer at that call is yes.
    """

    def __init__(self) -> None:
        self.store = Store()
        # A wrapper script may run one program after another.
        self.key = f"idistrun/stop/{self.store.add('idistrun/stop/programs/' + os.environ['RANK'], 1)}"
        self.value = ""
        self.calls = 0

    def cast(self, received: int) -> int:
        self.calls += 1
        while True:
            decided, number = map(int, (self.value or "0 0").split())
            if number:
                return number if self.calls >= decided else 0
            if decided >= self.calls and not received:
                return 0
            self.value = self.store.compare_set(self.key, self.value, f"{decided + 1} {received}")


def _group() -> Any:
    """torch.distributed, if it has been initialised."""
    distributed: Any = sys.modules.get("torch.distributed")
    return distributed if distributed and distributed.is_available() and distributed.is_initialized() else None


def _device(distributed: Any) -> Any:
    """The CPU if the group can use it, which waits for no GPU."""
    kinds = [device.type for device in distributed.group.WORLD._device_types]
    return "cpu" if "cpu" in kinds or not kinds else distributed.group.WORLD.bound_device_id or kinds[0]


def _largest_in_group(distributed: Any, number: int) -> int:
    value = sys.modules["torch"].tensor([number], device=_device(distributed))
    distributed.all_reduce(value, distributed.ReduceOp.MAX)
    return int(value.item())


class _Agreement:
    def __init__(self) -> None:
        self.signals = _Signals()
        self.agreed = 0
        self.store_vote: _StoreVote | None = None
        self.pid = 0
        self.is_exiting = False

    def listen(self) -> None:
        self.signals.listen()
        if not self.pid:
            atexit.register(self.leave)
            os.register_at_fork(after_in_child=self.signals.forget)
            self.pid = os.getpid()

    def reach(self) -> bool:
        if not self.signals.earlier:
            self.listen()
        # Also a rank that knows the answer takes part, since it may have learned it before it joined these others.
        own = self.agreed or self.signals.received
        if distributed := _group():
            if page := _page.own():
                page.words[_page.HOLDS_TERM] = not self.agreed
            self.agreed = _largest_in_group(distributed, own)
            if page and self.agreed:
                page.words[_page.HOLDS_TERM] = 0
        elif not self.agreed:
            self.agreed = self.ask_store(own)
        return bool(self.agreed)

    def ask_store(self, own: int) -> int:
        has_store = _agent.is_launcher() and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        if has_store and os.environ.get("WORLD_SIZE") != "1" and os.getpid() == self.pid:
            with suppress(OSError, KeyError):
                self.store_vote = self.store_vote or _StoreVote()
                return self.store_vote.cast(own)
        return own

    def leave(self) -> None:
        if not self.agreed or os.getpid() != self.pid or hasattr(sys, "last_value"):
            return
        if _agent.is_launcher():
            # The signal may have gone to another rank, and past every launcher.
            message = f"stopped on request, after {signal.Signals(self.agreed).name}"
            record = {"message": message, "extraInfo": {"py_callstack": "", "timestamp": str(int(time.time()))}}
            with suppress(OSError), open(os.environ.get("TORCHELASTIC_ERROR_FILE", ""), "x") as file:
                json.dump({"message": record}, file)
        elif distributed := _group():
            # Other launchers end all ranks when the first has exited, also those that are still saving.
            with suppress(RuntimeError):
                _largest_in_group(distributed, 0)


_agreement = _Agreement()


@contextmanager
def listening() -> Iterator[None]:
    """For a loop that asks stop_requested(). Afterwards the signals do what they did before, since nobody asks."""
    was_listening = bool(_agreement.signals.earlier)
    _agreement.listen()
    try:
        yield
    finally:
        # A second signal must not take the place of the exit code.
        if not was_listening and not _agreement.is_exiting:
            _agreement.signals.forget()
            if page := _page.own():
                page.words[_page.HOLDS_TERM] = 0


def largest_of_ranks(number: int) -> int:
    """Collective, if there is a process group."""
    distributed = _group()
    return _largest_in_group(distributed, number) if distributed else number


def stop_requested() -> bool:
    """Turns true on all ranks at the same call, once any of them has had SIGTERM or SIGUSR1, and stays true.

    All ranks must call it equally often. From the first call on, those signals no longer end the process. When it is
    true, save and exit with 75.
    """
    return _agreement.reach()


def exit_on_request() -> NoReturn:
    _agreement.is_exiting = True
    sys.exit(EXIT_CODE)
