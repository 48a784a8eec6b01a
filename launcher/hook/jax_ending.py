"""Lets a JAX worker end when it has failed or is told to. Left alone, it waits five minutes at its exit for all other
ranks, which wait for it in their next collective. And it catches SIGTERM, whether or not anything will look at that."""

from __future__ import annotations

import atexit
import ctypes
import os
import signal
import sys
import threading
from contextlib import contextmanager

from uncaught import ends_the_script

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

    from hook import Connection

PAUSE_CODE = 75  # as in runtime/base/stop_request.hpp
UNASSIGNED_TOOLS = (4, 3)  # of sys.monitoring
BARRIER_SECONDS = 5

# Python's signal module knows only the handlers that were set through it.
get_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
set_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(("PyOS_setsig", ctypes.pythonapi))
never_free = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_IncRef", ctypes.pythonapi))


class SyncManager:
    """Stands in for JAX's PreemptionSyncManager, and gives it SIGTERM when the script first asks about preemption."""

    def __init__(self, plain: Any, earlier_handler: int | None) -> None:
        self.plain, self.earlier_handler = plain, earlier_handler
        self.own_handler = set_handler(signal.SIGTERM, earlier_handler)

    def reached_sync_point(self, step: int) -> Any:
        if self.own_handler and get_handler(signal.SIGTERM) == self.earlier_handler:
            set_handler(signal.SIGTERM, self.own_handler)
        self.own_handler = None
        return self.plain.reached_sync_point(step)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.plain, name)


@contextmanager
def defer_sigterm(state: Any) -> Iterator[None]:
    earlier = get_handler(signal.SIGTERM)
    yield
    if getattr(state, "preemption_sync_manager", None) is not None:
        state.preemption_sync_manager = SyncManager(state.preemption_sync_manager, earlier)


def is_failure(error: BaseException | None) -> bool:
    return error.code not in (None, 0, PAUSE_CODE) if isinstance(error, SystemExit) else error is not None


class Ending:
    """Replaces `state.shutdown`, which is a barrier. A rank that has not failed must pass it, since the others abort
    once they miss that rank, or rank 0's coordinator."""

    def __init__(self, agent: Connection, state: Any) -> None:
        self.agent, self.state, self.plain = agent, state, state.shutdown
        self.is_watching = self.is_exiting = self.exits_with_failure = False
        self.barrier: threading.Thread | None = None

    def watch(self) -> None:
        if self.barrier:
            self.barrier.join()
        if self.is_watching:
            return
        self.is_watching = True
        self.state.shutdown = self.shutdown
        atexit.register(setattr, self, "is_exiting", True)  # runs before JAX's, which is older
        # Nothing else shows an exit handler the exit code. The event comes only when an exception leaves a function.
        monitoring = getattr(sys, "monitoring", None)
        tool = next((tool for tool in UNASSIGNED_TOOLS if monitoring and not monitoring.get_tool(tool)), None)
        if monitoring and tool:
            monitoring.use_tool_id(tool, "idistrun")
            monitoring.register_callback(tool, monitoring.events.PY_UNWIND, self.note_unwinding)
            monitoring.set_events(tool, monitoring.events.PY_UNWIND)

    def note_unwinding(self, code: Any, offset: int, error: BaseException) -> None:
        if code.co_name in ("<module>", "_run_module_as_main") and sys._getframe(1).f_back is None:
            self.exits_with_failure = is_failure(error)

    def has_failed(self) -> bool:
        error = getattr(sys, "last_value", None)
        return self.exits_with_failure or (error is not None and ends_the_script(error, sys.last_traceback))

    def shutdown(self) -> None:
        if self.is_exiting and self.has_failed() and os.getpid() == self.agent.pid:
            # Their destructors would wait too.
            for name in ("preemption_sync_manager", "client", "service"):
                never_free(getattr(self.state, name, None))
            return
        if not self.is_exiting and is_failure(sys.exc_info()[1]):
            # In `finally` or `except`. Whether the script will get over the exception is not known yet.
            if not (self.barrier and self.barrier.is_alive()):
                self.barrier = threading.Thread(target=self.plain, daemon=True)
                self.barrier.start()
            self.barrier.join(BARRIER_SECONDS)
            return
        if self.barrier:
            self.barrier.join()
        self.plain()
