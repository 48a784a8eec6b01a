"""Tells the agent the exception that ends the script, as an UncaughtException (launcher/diagnosis/testimony.hpp)."""

from __future__ import annotations

import _thread
import atexit
import builtins
import json
import os
import sys
import time
import traceback

from frames import native_wait, operation_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import TracebackType
    from typing import Any

    from hook import Connection

TEXT_KEPT = 4096  # at each end
FRAMES_KEPT = 32  # at each end
CHAIN_LIMIT = 100


def ends_the_script(error: BaseException, trace: TracebackType | None) -> bool:
    """Debuggers, test runners and GUI libraries also set sys.last_value, and go on."""
    if sys.flags.inspect or hasattr(sys, "ps1"):
        return False
    if trace is None:
        return isinstance(error, SyntaxError)
    outermost = trace.tb_frame
    return outermost.f_back is None and outermost.f_code.co_name in ("<module>", "_run_module_as_main")


def origin_of(error: BaseException) -> BaseException:
    """The first of a chain. A later one is often only a barrier in `finally` that failed."""
    for _ in range(CHAIN_LIMIT):
        earlier = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
        if isinstance(error, getattr(builtins, "BaseExceptionGroup", ())):
            earlier = getattr(error, "exceptions")[0]  # noqa: B009
        if earlier is None or not isinstance(earlier, Exception):
            break
        error = earlier
    return error


def steps_of(error: BaseException) -> list[TracebackType]:
    steps, step = [], error.__traceback__
    while step:
        steps.append(step)
        step = step.tb_next
    return steps


def was_waiting(error: BaseException) -> bool:
    """Whether it came out of a wait for other ranks. Running out of memory or a CUDA error can come from there too."""
    kinds = {kind.__name__ for kind in type(error).__mro__}
    if kinds & {"DistNetworkError", "DistStoreError", "RankLostError"}:
        return True
    steps = steps_of(error)
    if type(error).__name__ not in ("RuntimeError", "DistBackendError") or not steps or "CUDA error" in str(error):
        return False
    frame = steps[-1].tb_frame
    # PyTorch checks a call's arguments before it waits, and a barrier has none.
    return bool(native_wait(frame, steps[-1].tb_lasti)) or operation_of(frame.f_code) == "monitored_barrier"


def describe(error: BaseException, stack: list[traceback.FrameSummary] | None = None) -> dict[str, Any]:
    stack = list(traceback.extract_tb(error.__traceback__) if stack is None else stack)
    del stack[FRAMES_KEPT:-FRAMES_KEPT]
    text = "".join(traceback.format_exception_only(type(error), error))
    if len(text) > 2 * TEXT_KEPT:
        text = text[:TEXT_KEPT] + "\n...\n" + text[-TEXT_KEPT:]
    frames = [
        {"function": each.name[:200], "file": each.filename[-400:], "line": each.lineno or 1, "source": each.line[:400]}
        for each in stack
        if each.line is not None and each.filename != "<idistrun>"
    ]
    return {"text": text, "frames": frames}


def account_of(error: BaseException) -> dict[str, Any]:
    origin = origin_of(error)
    frames = [step.tb_frame for step in steps_of(origin)]
    account = {
        "origin": describe(origin),
        "microseconds": time.time_ns() // 1000,
        "was_waiting": was_waiting(origin),
        "was_caught": origin is not error or len(set(frames)) < len(frames),
    }
    if origin is not error:
        account.update(last=describe(error), ended_waiting=was_waiting(error))
    # torch.distributed.checkpoint raises on every rank what one of them ran into.
    failures = getattr(origin, "failures", None) if type(origin).__name__ == "CheckpointException" else None
    if isinstance(failures, dict):
        own = failures.get(int(os.environ["RANK"]))
        account["was_waiting"] = own is None or was_waiting(own[0])
        if own:
            account["origin"] = describe(own[0], [*traceback.extract_tb(origin.__traceback__), *own[1]])
    return account


def tell(agent: Connection, stage: str) -> None:
    """The stage is "" while a hook of the script's may still open a debugger, then "J" while Python joins its threads,
    and "F" from its atexit functions on."""
    if not agent.has_told_exception:
        is_old = stage and sys.excepthook is agent.excepthook  # or that would have been called
        if is_old or sys.last_value is None or not ends_the_script(sys.last_value, sys.last_traceback):
            return
        agent.has_told_exception = True
        agent.say("E" + json.dumps(account_of(sys.last_value), ensure_ascii=False))
    if stage:
        # Not earlier, since the hooks that print the exception may have replaced sys.stderr meanwhile.
        if agent.owes_post_mortem and _thread.get_native_id() == agent.pid:
            agent.owes_post_mortem = False
            agent.modules.load("debugger").post_mortem(agent, sys.last_value)
        return agent.say(stage)
    # Both run the last function first.
    atexit.register(agent.tell_exception, "F")
    if register := getattr(sys.modules.get("threading"), "_register_atexit", None):
        register(agent.tell_exception, "J")
    elif "threading" in sys.modules:
        agent.say("J")
