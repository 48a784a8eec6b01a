"""The thread that tells the agent what a Python worker is doing. It only reads, and only when it is asked: PyTorch's
counters and flight recorders, and the stacks. It imports nothing that torch does not.

The agent sends a byte for each question. An answer is one line: the number of bytes read so far, a number that changes
with every call, 1 if the rank waits, and a SelfReport (rendezvous/protocol/rank_state.hpp) in JSON.
"""

from __future__ import annotations

import _thread
import os
import sys
import time
from json import dumps

from frames import JOINING, MESSAGES, outwards
from recorders import find_recorders, operation_of, pending_among, waits_on_host
from waits import PEER_LIMIT, Group, data_of, group_of, wait_by_call, wait_by_entries

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from frames import Frame
    from hook import Connection
    from recorders import Recorder

    Record = dict[str, Any]

IN_DETAIL = b"d"
FRAME_LIMIT = GROUP_LIMIT = 64
OUTER_FRAMES = 16
FAILURES_UNTIL_TOLD = 3
# A host that has stood at one line for this long waits for its GPU, and is not at some work of its own.
HELD_BY_GPU_SECONDS = 60
STILL_SECONDS = 10


def blocking_call(frames: list[Frame]) -> Frame | None:
    return next((frame for frame in frames if frame.operation), None)


def read_stack() -> tuple[list[Frame], int]:
    """Of a thread that is in a collective, or else of the main thread. With that thread's processor time."""
    main = sys.modules["threading"].main_thread().ident
    threads = sys._current_frames()
    del threads[_thread.get_ident()]
    stacks = [outwards(threads.pop(main, None)), *map(outwards, threads.values())]
    frames = next(filter(blocking_call, stacks), next(filter(None, stacks), []))
    return frames, time.clock_gettime_ns(time.pthread_getcpuclockid(main)) if frames is stacks[0] else 0


def exception_in_hand() -> str:
    """Without str(), which would run the script's code on our thread."""
    found = getattr(sys, "_current_exceptions", dict)().get(sys.modules["threading"].main_thread().ident)
    error = found[1] if isinstance(found, tuple) else found
    if error is None:
        return ""
    text = error.args[0].partition("\n")[0][:300] if error.args and isinstance(error.args[0], str) else ""
    return type(error).__name__ + (text and f": {text}")


def abridged(frames: list[tuple[str, str, int]]) -> list[Record]:
    """The outer frames of a deep stack are the script's own."""
    del frames[FRAME_LIMIT - OUTER_FRAMES : -OUTER_FRAMES]
    return [{"function": name[:200], "file": file[-400:], "line": line} for name, file, line in frames]


def count_calls(handle: Any) -> int | None:
    try:
        return int(handle._get_sequence_number_for_group())
    except Exception:
        return None


def read_groups() -> tuple[list[Group], list[tuple[str, str, Any]]]:
    """With their backends, as find_recorders takes them."""
    world = getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_world", None)
    if world is None:
        return [], []
    members = dict(world.pg_group_ranks)
    groups, backends = [], []
    for handle, name in list(world.pg_names.items()):
        if not members.get(handle):
            continue
        own = [(name, device.type, handle._get_backend(device)) for device in handle._device_types]
        # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps each.
        own = [(name, device, getattr(backend, "wrapped_pg", backend)) for name, device, backend in own]
        by_name = {backend.name(): count_calls(backend) for _, _, backend in own}
        counts = [count for count in by_name.values() if count is not None]
        groups.append(Group(id(handle), name, list(members[handle]), sum(counts) if counts else count_calls(handle)))
        backends += own
    return groups, backends


class History:
    """What the recorders hold at one moment. Reading it takes about 0.1 s."""

    def __init__(self, moment: int | None, groups: list[Group], recorders: list[Recorder]) -> None:
        self.moment = moment
        self.entries: dict[str, list[Record]] = {group.name: [] for group in groups}
        self.pending: list[tuple[Group, Record]] = []
        by_name = {group.name: group for group in groups}
        for recorder in recorders:
            entries = recorder.entries()
            # The entries of a destroyed group stay, under the name that the next may have.
            newest = {entry["process_group"][0]: entry["pg_id"] for entry in entries}
            entries = [entry for entry in entries if newest[entry["process_group"][0]] == entry["pg_id"]]
            for entry in entries:
                self.entries.setdefault(entry["process_group"][0], []).append(entry)
            for entry in pending_among(entries):
                group = by_name.get(entry["process_group"][0])
                if group and (group.calls != 0 or entry["is_p2p"]):
                    self.pending.append((group, {**entry, "recorder": recorder}))
        for entries in self.entries.values():
            entries.sort(key=lambda entry: entry["time_created_ns"])
        # A GPU works in order. On the CPU a message may have been posted long before anybody waits for it.
        self.pending.sort(key=lambda pair: pair[1]["time_created_ns"])
        self.pending.sort(key=lambda pair: pair[1]["is_p2p"] and not pair[1]["recorder"].is_for_gpu)
        self.progress = {group.name: group.progress(self.entries[group.name]) for group in groups}

    def describe(self, group: Group, entry: Record, with_stack: bool) -> Record:
        kind = operation_of(entry), data_of(entry)
        if with_stack and "stack" not in entry:
            frames = entry["recorder"].frames_of(entry)
            entry["stack"] = abridged([(frame["name"], frame["filename"], frame["line"]) for frame in frames])
        if "repeats" not in entry:
            entry["repeats"] = sum((operation_of(each), data_of(each)) == kind for each in self.entries[group.name]) - 1
        return {"call_stack": entry.get("stack", []), "repeats": entry["repeats"]}


class Inspector:
    def __init__(self, agent: Connection) -> None:
        self.agent = agent
        self.world_size = int(os.environ.get("WORLD_SIZE", "1"))
        self.collectives = 0
        self.history = History(None, [], [])
        self.has_complained = self.is_unrecorded_on_gpu = False
        self.stack: list[Record] = []
        self.moved_at = time.monotonic()

    def complain(self, obstacle: str) -> None:
        if obstacle and not self.has_complained:
            self.has_complained = True
            self.agent.say("!" + " ".join(obstacle.split())[:300])

    def complain_of(self, error: Exception) -> None:
        self.complain(f"its PyTorch may be newer than this idistrun: {type(error).__name__}: {error}")

    def read_history(self, state: int, groups: list[Group], recorders: list[Recorder]) -> History:
        try:
            return History(state, groups, recorders)
        except (LookupError, TypeError) as error:
            # With entries of another form, the stack has to do.
            self.complain_of(error)
            return History(state, [], [])

    def find_wait(self, frames: list[Frame], groups: list[Group], may_be_held: bool, in_detail: bool) -> Record:
        """The SelfReport's fields on the call that the rank is in."""
        call, native_wait = blocking_call(frames), frames[0].native_wait if frames else ""
        if not call and native_wait.startswith("Store"):
            return {"wait": {"operation": native_wait, "anyone": True}}
        pending = self.history.pending if call or may_be_held else []
        if not native_wait:
            # Gloo's messages stay pending until they are waited for, even if they have long arrived.
            pending = [each for each in pending if each[1]["recorder"].is_for_gpu or not each[1]["is_p2p"]]
        if call:
            # A blocking call on the CPU waits for itself. On a GPU, an earlier one may be what holds it up.
            own = None if call.operation in MESSAGES else group_of(call, groups)
            pending = [each for each in pending if each[1]["recorder"].is_for_gpu or (own and own.key == each[0].key)]
        if pending:
            on_device = pending[0][1]["recorder"].is_for_gpu
            runs_ahead = on_device and not call and time.monotonic() - self.moved_at < HELD_BY_GPU_SECONDS
            details = self.history.describe(*pending[0], in_detail and (on_device or not call))
            return {"wait": wait_by_entries(pending), "runs_ahead": runs_ahead, **details}
        if call:
            return {"wait": wait_by_call(call, groups)}
        if frames and frames[0].is_in_backward() and self.is_unrecorded_on_gpu:
            return {"wait": {"operation": "backward", "anyone": True}}
        # Before 2.16, no recorder has Gloo's messages.
        return {"wait": {"operation": native_wait, "anyone": True} if native_wait and groups else {}}

    def report(self, in_detail: bool) -> str:
        frames, processor_time = read_stack()
        stack = abridged([(each.code.co_name, each.code.co_filename, each.line) for each in frames])
        if stack != self.stack:
            self.stack, self.moved_at = stack, time.monotonic()
        call = blocking_call(frames)
        groups, backends = read_groups()
        recorders, obstacle = find_recorders(backends) if groups else ([], "")
        self.complain(obstacle)
        self.is_unrecorded_on_gpu = waits_on_host() and any(backend.name() == "nccl" for _, _, backend in backends)

        counts = [(recorder.is_for_gpu, *count) for recorder in recorders for count in recorder.counts()]
        is_joining = call is not None and call.operation in JOINING
        state = hash((is_joining, *counts, *(group.calls or 0 for group in groups))) % 2**63 if groups or call else 0
        # A GPU's collective holds up the host at whatever line next needs a result.
        unfinished = [is_for_gpu for is_for_gpu, begun, ended in counts if begun != ended]
        may_be_held = any(unfinished) or bool(unfinished and frames and frames[0].may_wait())
        # The counters look even when a later call has ended before an earlier one.
        is_still = any(each.may_overtake for each in recorders) and time.monotonic() - self.moved_at > STILL_SECONDS
        if self.history.moment != state:
            self.history = (
                self.read_history(state, groups, recorders) if in_detail or is_still else History(None, [], [])
            )
        may_be_held |= is_still and any(entry["recorder"].may_overtake for _, entry in self.history.pending)

        said = self.find_wait(frames, groups, may_be_held or bool(frames and frames[0].native_wait), in_detail)
        wait = said["wait"]
        # Nothing counts these calls, but a thread that sleeps in one of them uses no processor time.
        is_uncounted = wait.get("operation", "").startswith("Store")
        moment = hash((state, processor_time)) % 2**63 if is_uncounted else state
        # A group that is left out of the list below is known to the agent by these alone.
        for group in groups[GROUP_LIMIT:]:
            if wait.get("group") == group.id:
                wait["peers"] = group.ranks[:PEER_LIMIT]
        # In a world of the script's own making, we cannot tell which of the job's ranks take part.
        size = call.given["world_size"] if call and is_joining else len(groups[0].ranks) if groups else None
        if wait and size not in (None, -1, self.world_size):
            said["wait"] = {"operation": wait["operation"], "anyone": True}

        progress = [self.history.progress.get(group.name) or group.progress([]) for group in groups]
        if groups:
            entered = sum(known["entered"] or groups[index].calls or 0 for index, known in enumerate(progress))
            self.collectives = entered - sum(not entry["is_p2p"] for _, entry in self.history.pending)
        said.update(joined=bool(groups), collectives=self.collectives)
        said["groups"] = [group if in_detail else {**group, "arrivals": []} for group in progress[:GROUP_LIMIT]]
        said.update(stack=stack, handling=exception_in_hand())
        if loader := next((frame.loader for frame in frames if frame.loader), 0):
            said["loader"] = {"pid": loader, "descriptor": self.agent.descriptor}
        return f"{moment} {int(may_be_held or bool(wait))} {dumps(said, ensure_ascii=False)}"


def tell_of_exit(agent: Connection) -> None:
    """For a script that calls sys.exit, or whose own sys.excepthook does not call ours."""
    threading = sys.modules["threading"]
    if getattr(threading, "_SHUTTING_DOWN", False):
        main = outwards(sys._current_frames().get(threading.main_thread().ident))
        stage = "J" if main and main[-1].code.co_name == "_shutdown" else "F"
        agent.tell_exception(stage)
        if not agent.has_told_exception:
            agent.say(stage)


def serve(agent: Connection) -> None:
    # The agent's answer to the greeting comes first, and is no question.
    inspector, heard, failures = Inspector(agent), -1, 0
    while agent.is_ours() and (questions := agent.read(agent.descriptor, 4096)):
        heard += len(questions)
        with agent.calling_torch:
            tell_of_exit(agent)
            try:
                self_report, failures = inspector.report(IN_DETAIL in questions), 0
            except Exception as error:
                # A script that changes its groups meanwhile causes one failure. A PyTorch that we do not know, many.
                self_report, failures = "0 0 {}", failures + 1
                if failures == FAILURES_UNTIL_TOLD:
                    inspector.complain_of(error)
        agent.say(f"{heard} {self_report}")
