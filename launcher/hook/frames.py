"""Reads from a thread's frames which call into PyTorch it is in."""

from __future__ import annotations

import dis
import sys
from functools import lru_cache

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType, FrameType
    from typing import Any

JOINING = ("init_process_group", "jax.distributed.initialize")
MESSAGES = {"send": "send", "isend": "send", "recv": "recv", "irecv": "recv"}
# Those that return at once are here since NCCL's first call waits for all ranks, to make its communicator.
BLOCKING = {
    *(JOINING[0], *MESSAGES, "new_group", "split_group", "barrier", "monitored_barrier", "batch_isend_irecv"),
    *("broadcast", "reduce", "gather", "scatter", "all_to_all", "all_to_all_single"),
    *("all_reduce", "all_reduce_coalesced", "all_gather", "all_gather_coalesced", "all_gather_into_tensor"),
    *("all_gather_single", "reduce_scatter", "reduce_scatter_tensor", "reduce_scatter_single"),
}
ARGUMENTS = ("ranks", "src", "dst", "group_src", "group_dst", "world_size")
WAITING_METHODS = {"wait", "get", "multi_get", "queue_pop", "barrier"}
# Where PyTorch waits for collectives that were started earlier.
WAITING_FILES = ("/torch/autograd/", "/torch/distributed/", "/torch/futures/", "/torch/nn/parallel/", "/torch/_ops.py")


def operation_of(code: CodeType) -> str:
    """Empty unless this is a function of PyTorch or JAX that may wait for other ranks."""
    if code.co_name == "initialize" and code.co_filename.endswith("/jax/_src/distributed.py"):
        return JOINING[1]
    if code.co_name in BLOCKING and code.co_filename.endswith(("distributed_c10d.py", "_functional_collectives.py")):
        return code.co_name
    return "DistributedDataParallel" if code.co_name == "_verify_param_shape_across_processes" else ""


@lru_cache(maxsize=8)
def method_call_at(code: CodeType, offset: int) -> tuple[str, list[dis.Instruction]]:
    """For `a.b.wait(x)`: "wait", and the instructions up to `b`. A native method has no frame that would tell."""
    steps = [step for step in dis.get_instructions(code) if step.offset <= offset]
    if not steps or not steps[-1].opname.startswith("CALL"):
        return "", []
    # Walks back over the arguments, by the height of the stack above the place of the call's result.
    height = 1
    while steps and height > 0:
        step = steps.pop()
        height -= dis.stack_effect(step.opcode, step.arg, jump=False)
        if height <= 1 and step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            return step.argval, steps[-4:]
    return "", []


def value_of(frame: FrameType, steps: list[dis.Instruction]) -> Any:
    """Of a variable or a chain of plain attributes. None if it is unknown."""
    if not steps:
        return None
    name = steps[-1].argval[-1] if isinstance(steps[-1].argval, tuple) and steps[-1].argval else steps[-1].argval
    if steps[-1].opname == "LOAD_ATTR":
        return getattr(value_of(frame, steps[:-1]), "__dict__", {}).get(name)
    if steps[-1].opname in ("LOAD_GLOBAL", "LOAD_NAME"):
        return frame.f_globals.get(name)
    # Before 3.13 this would make a copy, which keeps the values alive for as long as the function runs.
    is_variable = "LOAD_FAST" in steps[-1].opname or steps[-1].opname == "LOAD_DEREF"
    return frame.f_locals.get(name) if is_variable and sys.hexversion >= 0x030D0000 else None


def native_wait(frame: FrameType, offset: int) -> str:
    """Such as "Work.wait" or "Store.get", if the instruction calls that. Else empty."""
    native = sys.modules.get("torch._C._distributed_c10d")
    if not native or WAITING_METHODS.isdisjoint(frame.f_code.co_names):
        return ""
    method, steps = method_call_at(frame.f_code, offset)
    if method not in WAITING_METHODS:
        return ""
    if (receiver := value_of(frame, steps)) is not None:
        is_store, is_work = issubclass(type(receiver), native.Store), issubclass(type(receiver), native.Work)
    else:
        is_store, is_work = any("store" in str(step.argval).lower() for step in steps[-2:]), True
    return f"Store.{method}" if is_store else "Work.wait" if is_work and method == "wait" else ""


def owing_loader(frame: FrameType) -> int:
    """The pid of the DataLoader's worker whose batch this frame waits for, or 0."""
    if frame.f_code.co_name != "_next_data":
        return 0
    loader = getattr(frame.f_locals.get("self"), "__dict__", {})
    task = loader.get("_task_info", {}).get(loader.get("_rcvd_idx"))
    return int(loader["_workers"][task[0]].pid or 0) if task else 0


class Frame:
    """A copy. The frame itself would keep the script's variables alive after their function has returned."""

    def __init__(self, frame: FrameType, is_innermost: bool) -> None:
        self.code, self.line = frame.f_code, frame.f_lineno or 1
        self.operation = operation_of(self.code)
        self.native_wait = native_wait(frame, frame.f_lasti) if is_innermost else ""
        self.loader = owing_loader(frame)
        given = frame.f_locals if self.operation else {}
        self.group = id(given.get("process_group", given.get("group")))
        self.given = {name: given.get(name) for name in ARGUMENTS}
        if self.operation == JOINING[1]:
            self.given["world_size"] = given.get("num_processes")

    def is_in_backward(self) -> bool:
        return self.code.co_name == "_engine_run_backward"

    def may_wait(self) -> bool:
        return self.native_wait == "Work.wait" or any(part in self.code.co_filename for part in WAITING_FILES)


def outwards(frame: FrameType | None) -> list[Frame]:
    frames: list[Frame] = []
    while frame:
        frames.append(Frame(frame, not frames))
        frame = frame.f_back
    return frames
