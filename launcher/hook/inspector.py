"""The thread that tells the agent what a Python worker is doing. It only reads, and only when it is asked: PyTorch's
counters and flight recorder, which also see DDP's collectives, and the stacks. It imports nothing that torch does not.

The agent sends a byte for each question. An answer is one line: the number of bytes read so far, a number that changes
with every call, 1 if the rank waits, and a SelfReport (rendezvous/protocol/rank_state.hpp) in JSON. A line
that starts with ! says why it cannot answer.
"""

from __future__ import annotations

import _thread
import sys
from contextlib import suppress
from json import dumps, loads

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

    Record = dict[str, Any]

IN_DETAIL = b"d"
FRAME_LIMIT = GROUP_LIMIT = ARRIVALS_KEPT = 64
OUTER_FRAMES = 16
PEER_LIMIT = 4096
FAILURES_UNTIL_TOLD = 3

JOINING = "init_process_group"
MESSAGES = {"send", "recv"}
BLOCKING = {
    *(JOINING, *MESSAGES, "new_group", "barrier", "monitored_barrier", "broadcast", "reduce", "gather", "scatter"),
    *("all_reduce", "all_reduce_coalesced", "all_gather", "all_gather_coalesced", "all_gather_into_tensor"),
    *("all_gather_single", "reduce_scatter", "reduce_scatter_tensor", "reduce_scatter_single"),
    *("all_to_all", "all_to_all_single"),
}
# Where PyTorch waits for collectives that were started earlier.
WAITING_FILES = ("/torch/autograd/", "/torch/distributed/", "/torch/futures/", "/torch/nn/parallel/", "/torch/_ops.py")
DTYPES = {"Float": "float32", "Double": "float64", "Half": "float16", "Long": "int64", "Int": "int32"}
DTYPES.update(Short="int16", Char="int8", Byte="uint8")


class Frame:
    """A copy. The frame itself would keep the script's variables alive after their function has returned."""

    def __init__(self, frame: FrameType) -> None:
        self.f_code, self.f_lineno, self.f_lasti = frame.f_code, frame.f_lineno, frame.f_lasti
        self.blocks = self.f_code.co_name in BLOCKING and self.f_code.co_filename.endswith("distributed_c10d.py")
        given = frame.f_locals if self.blocks else {}
        self.group = id(given.get("group"))
        self.given = {name: given.get(name) for name in ("ranks", "src", "dst", "group_src", "group_dst")}


def outwards(frame: FrameType | None) -> list[Frame]:
    frames = []
    while frame:
        frames.append(Frame(frame))
        frame = frame.f_back
    return frames


def read_stacks() -> list[list[Frame]]:
    """The main thread's comes first."""
    main = getattr(sys.modules.get("threading"), "main_thread", lambda: None)()
    threads = sys._current_frames()
    del threads[_thread.get_ident()]
    return [outwards(threads.pop(getattr(main, "ident", 0), None)), *map(outwards, threads.values())]


def blocking_call(frames: list[Frame]) -> Frame | None:
    return next((frame for frame in frames if frame.blocks), None)


def seems_to_wait(frame: Frame) -> bool:
    """Work.wait() has no frame of its own, so this looks at the instructions that led to the present call."""
    if any(part in frame.f_code.co_filename for part in WAITING_FILES):
        return True
    if "dis" not in sys.modules or not any(name.startswith("wait") for name in frame.f_code.co_names):
        return False
    done = [step for step in sys.modules["dis"].get_instructions(frame.f_code) if step.offset <= frame.f_lasti]
    return any(step.opname in ("LOAD_ATTR", "LOAD_METHOD") and step.argval.startswith("wait") for step in done[-5:])


def flight_records(with_entries: bool) -> list[tuple[bool, Record]]:
    """Gloo's and NCCL's, each with whether it is the GPU's."""
    native = sys.modules.get("torch._C._distributed_c10d")
    dumpers = [(False, "_dump_fr_trace_json"), (True, "_dump_nccl_trace_json")]
    return [(gpu, loads(getattr(native, name)(with_entries, False))) for gpu, name in dumpers if hasattr(native, name)]


def is_pending(entry: Record) -> bool:
    return not entry["retired"] and entry["state"] != "completed"


class Group:
    def __init__(self, handle: Any, name: str, ranks: dict[int, int]) -> None:
        self.key, self.name, self.ranks = id(handle), name, ranks
        self.first_rank = next(iter(ranks))
        self.id = f"{name}@{self.first_rank}"
        try:
            self.calls: int | None = handle._get_sequence_number_for_group()
        except Exception:
            self.calls = None

    def progress(self, entries: list[Record]) -> Record:
        collectives = [entry for entry in entries if not entry["is_p2p"]]
        # A group with the name of one that was destroyed finds that one's entries too.
        collectives = [entry for entry in collectives if entry["pg_id"] == collectives[-1]["pg_id"] and self.calls]
        arrivals = {entry["collective_seq_id"]: entry["time_created_ns"] // 1000 for entry in collectives}
        entered = number = collectives[-1]["collective_seq_id"] if collectives else 0
        while number in arrivals and entered - number < ARRIVALS_KEPT:
            number -= 1
        recent = [arrivals[each] for each in range(number + 1, entered + 1)]
        size = len(self.ranks)
        return {"name": self.name, "first_rank": self.first_rank, "size": size, "entered": entered, "arrivals": recent}

    def wait_in(self, entry: Record) -> Record:
        operation = entry["profiling_name"].partition(":")[2].strip("_")
        if entry["is_p2p"]:
            # Such as "send 0->1" or "recv 1<-0", in the group's own ranks.
            operation, _, route = operation.partition(" ")
            peer = route.replace("<-", "->").partition("->")[2]
            return {"operation": operation, "peers": [list(self.ranks)[int(peer)]]} if peer.isdigit() else {}
        data = ""
        if entry["input_sizes"]:
            dtype, sizes = entry["input_dtypes"][0], entry["input_sizes"][0]
            data = f"{DTYPES.get(dtype, dtype.lower())}[{','.join(map(str, sizes))}]"
        return {"operation": operation, "data": data, "group": self.id, "number": entry["collective_seq_id"]}


def read_groups() -> list[Group]:
    world = getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_world", None)
    if world is None:
        return []
    members = dict(world.pg_group_ranks)
    return [Group(pg, name, members[pg]) for pg, name in list(world.pg_names.items()) if members.get(pg)]


def group_of(call: Frame, groups: list[Group]) -> Group | None:
    return next((group for group in groups if group.key == call.group), groups[0] if groups else None)


def wait_by_stack(call: Frame, groups: list[Group]) -> Record:
    """For a call that the flight recorder does not have."""
    operation = call.f_code.co_name
    if operation == JOINING:
        return {"operation": operation, "joining": True}
    group = group_of(call, groups)
    # Without a counter, one long call cannot be told from many short ones.
    if group is None or group.calls is None:
        return {}
    given: Record = call.given
    if operation == "new_group":
        return {"operation": operation, "peers": [int(rank) for rank in given.get("ranks") or []][:PEER_LIMIT]}
    end = {"send": "dst", "recv": "src"}.get(operation, "")
    if isinstance(given.get(end), int):
        return {"operation": operation, "peers": [given[end]]}
    if isinstance(given.get("group_" + end), int):
        return {"operation": operation, "peers": [list(group.ranks)[given["group_" + end]]]}
    return {"operation": operation, "group": group.id}


class Inspector:
    def __init__(self) -> None:
        self.collectives = 0
        self.read_at: int | None = None
        self.progress: dict[str, Record] = {}
        self.pending: list[tuple[Group, Record]] = []

    def read_entries(self, groups: list[Group], moment: int) -> None:
        """This takes about 0.1 s, so it is done once for each state."""
        if self.read_at == moment:
            return
        entries: dict[str, list[Record]] = {group.name: [] for group in groups}
        every = [entry for _, record in flight_records(True) for entry in record.get("entries", [])]
        for entry in sorted(every, key=lambda entry: entry["time_created_ns"]):
            entries.setdefault(entry["process_group"][0], []).append(entry)
        self.progress = {group.name: group.progress(entries[group.name]) for group in groups}
        self.pending = [(group, entry) for group in groups for entry in entries[group.name] if is_pending(entry)]
        self.pending.sort(key=lambda pair: pair[1]["time_created_ns"])
        self.read_at = moment

    def find_wait(self, call: Frame | None, groups: list[Group]) -> Record:
        own = call and call.f_code.co_name not in MESSAGES and group_of(call, groups)
        waits = (group.wait_in(entry) for group, entry in self.pending if not call or (own and own.key == group.key))
        return next(filter(None, waits), wait_by_stack(call, groups) if call else {})

    def report(self, in_detail: bool) -> str:
        stacks = read_stacks()
        frames = next(filter(blocking_call, stacks), next(filter(None, stacks), []))
        call = blocking_call(frames)

        groups = read_groups()
        records = flight_records(False) if groups else []
        counts = [
            (gpu, status["last_enqueued_collective"], status["last_completed_collective"])
            for gpu, record in records
            for status in record.get("pg_status", {}).values()
        ]
        is_joining = call is not None and call.f_code.co_name == JOINING
        moment = hash((is_joining, *counts, *(group.calls or 0 for group in groups))) % 2**63 if groups or call else 0
        # A GPU's collective holds up the host at whatever line next needs a result.
        unfinished = [gpu for gpu, begun, ended in counts if begun != ended]
        waits = any(unfinished) or bool(unfinished and frames and seems_to_wait(frames[0]))

        if in_detail and groups:
            # With entries of another form, the stack has to do.
            with suppress(LookupError, TypeError):
                self.read_entries(groups, moment)
        if self.read_at != moment:
            self.progress, self.pending, self.read_at = {}, [], None
        wait = self.find_wait(call, groups) if call or waits else {}
        # A group that is left out of the list below is known to the agent by these alone.
        for group in groups[GROUP_LIMIT:]:
            if wait.get("group") == group.id:
                wait["peers"] = list(group.ranks)[:PEER_LIMIT]
        progress = [self.progress.get(group.name) or group.progress([]) for group in groups]
        if groups:
            entered = sum(known["entered"] or groups[index].calls or 0 for index, known in enumerate(progress))
            self.collectives = entered - sum(not entry["is_p2p"] for _, entry in self.pending)
        # The outer frames of a deep stack are the script's own.
        del frames[FRAME_LIMIT - OUTER_FRAMES : -OUTER_FRAMES]
        stack = [
            {"function": each.f_code.co_name[:200], "file": each.f_code.co_filename[-400:], "line": each.f_lineno or 1}
            for each in frames
        ]
        said = {"joined": bool(groups), "collectives": self.collectives, "wait": wait, "stack": stack}
        said["groups"] = (
            progress[:GROUP_LIMIT] if in_detail else [{**g, "arrivals": []} for g in progress[:GROUP_LIMIT]]
        )
        text = dumps(said, ensure_ascii=False)
        return f"{moment} {int(waits or bool(wait))} {text}"


def serve(agent: Any) -> None:
    inspector, heard, questions, failures = Inspector(), 0, b"", 0
    while True:
        heard += len(questions)
        with agent.calling_torch:
            try:
                self_report, failures = inspector.report(IN_DETAIL in questions), 0
            except Exception as error:
                # A script that changes its groups meanwhile causes one failure. A PyTorch that we do not know, many.
                self_report, failures = "0 0 {}", failures + 1
                if failures == FAILURES_UNTIL_TOLD:
                    self_report += "\n!" + " ".join(f"{type(error).__name__}: {error}".split())[:300]
        answer = f"{heard} {self_report}\n".encode(errors="replace")
        while answer and agent.is_ours():
            answer = answer[agent.write(agent.descriptor, answer) :]
        if not agent.is_ours() or not (questions := agent.read(agent.descriptor, 4096)):
            return
