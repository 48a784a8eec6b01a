"""Reads PyTorch's flight recorders, which also see the collectives that DDP and FSDP start, and those left to a GPU."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from json import loads

from with_torch import RECORDER_SIZES

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    Record = dict[str, Any]

RELAXED_CAPTURE = 2
GPU_DRIVERS = {
    "libcuda.so.1": "cuThreadExchangeStreamCaptureMode",
    "libamdhip64.so": "hipThreadExchangeStreamCaptureMode",
}
NEVER_COMMUNICATE = {"fake", "undefined"}


def spare_graph_capture() -> None:
    """Reading the old NCCL backend's entries queries CUDA events. That would invalidate a graph that another thread
    is capturing, unless this thread declares itself apart, as PyTorch's watchdog does."""
    ctypes = sys.modules["ctypes"]
    for library, function in GPU_DRIVERS.items():
        with suppress(OSError):
            getattr(ctypes.CDLL(library, os.RTLD_NOLOAD), function)(ctypes.byref(ctypes.c_int(RELAXED_CAPTURE)))


def waits_on_host() -> bool:
    """The old NCCL backend then has no watchdog, which is what would keep its recorder up to date."""
    values = (os.environ.get(name, "").lower() for name in ("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT"))
    return any(value in ("1", "y", "yes", "t", "true") for value in values)


class Recorder:
    def __init__(self, function: str, is_for_gpu: bool, **options: str) -> None:
        self.native = sys.modules["torch._C._distributed_c10d"]
        self.function, self.is_for_gpu, self.options = function, is_for_gpu, options
        self.may_overtake = is_for_gpu and bool(options)

    def dump(self, with_entries: bool) -> Record:
        record: Record = loads(getattr(self.native, self.function + "_json")(with_entries, False, **self.options))
        return record

    def counts(self) -> list[tuple[Any, Any]]:
        """For each group, the last call that has begun and the last that has ended."""
        groups = self.dump(False).get("pg_status", {}).values()
        return [(status["last_enqueued_collective"], status["last_completed_collective"]) for status in groups]

    def entries(self) -> list[Record]:
        if self.is_for_gpu:
            spare_graph_capture()
        return list(self.dump(True).get("entries", []))

    def frames_of(self, entry: Record) -> list[Record]:
        """Where the call was made, innermost first. Native frames would take minutes to name."""
        if any(name.startswith("TORCH_") and name.endswith(("FR_CPP_STACK", "TRACE_CPP_STACK")) for name in os.environ):
            return []
        record = sys.modules["pickle"].loads(getattr(self.native, self.function)(True, True, True, **self.options))
        return next((each["frames"] for each in record["entries"] if each["record_id"] == entry["record_id"]), [])


class ShmRecorder(Recorder):
    """The backend of idistrun.torch keeps its own calls."""

    def __init__(self, backend: Any, group: str) -> None:
        self.module = sys.modules["idistrun._native"].load()
        self.backend, self.group, self.is_for_gpu, self.may_overtake = backend, group, False, False

    def counts(self) -> list[tuple[Any, Any]]:
        under_way = len(self.module.messages(self.backend))
        return [self.module.counts(self.backend), (under_way, under_way)]

    def entries(self) -> list[Record]:
        common = {"process_group": [self.group], "pg_id": -1, "state": ""}
        collectives = [
            {
                "collective_seq_id": number,
                "profiling_name": "shm:" + call.partition("(")[0],
                "data": call.partition("(")[2][:-1],
                "time_created_ns": nanoseconds,
                "is_p2p": False,
                "retired": has_ended,
            }
            for number, call, nanoseconds, has_ended in self.module.recent_calls(self.backend)
        ]
        messages = [
            {
                "collective_seq_id": 0,
                "profiling_name": f"shm:send ->{peer}" if is_send else f"shm:recv <-{peer}",
                "time_created_ns": 0,
                "is_p2p": True,
                "retired": False,
            }
            for is_send, peer in self.module.messages(self.backend)
        ]
        return [{**common, **entry} for entry in (*collectives, *messages)]

    def frames_of(self, entry: Record) -> list[Record]:
        return []


def find_recorders(backends: list[tuple[str, str, Any]]) -> tuple[list[Recorder], str]:
    """Takes each group's name, device type and backend. Also returns why some calls are in no recorder, if they are."""
    native = sys.modules["torch._C._distributed_c10d"]
    # From 2.15 on each backend has one, under its name. Before, only Gloo and NCCL have.
    has_one_each = "backend" in (getattr(native, "_dump_fr_trace_json", None).__doc__ or "").partition("\n")[0]
    recorders: dict[object, Recorder] = {}
    obstacle = ""
    for group, device, backend in backends:
        name = backend.name()
        if name == "shm":
            recorders[name, group] = ShmRecorder(backend, group)
        elif name == "nccl":
            if not waits_on_host():
                recorders[name] = Recorder("_dump_nccl_trace", True)
        elif has_one_each:
            recorders[name] = Recorder("_dump_fr_trace", name != "gloo" and device != "cpu", backend=name)
        elif name == "gloo" and hasattr(native, "_dump_fr_trace_json"):
            recorders[name] = Recorder("_dump_fr_trace", False)
        elif name not in NEVER_COMMUNICATE:
            obstacle = f"this PyTorch does not record the calls of the backend '{name}'"
    for variable in RECORDER_SIZES:
        if os.environ.get(variable):
            if os.environ[variable] == "0" and any(isinstance(name, str) for name in recorders):
                obstacle = f"{variable}=0 turns PyTorch's flight recorder off; unset it"
            break
    return list(recorders.values()), obstacle


def operation_of(entry: Record) -> str:
    return str(entry["profiling_name"]).partition(":")[2].strip("_")


def pending_among(entries: list[Record]) -> list[Record]:
    """The old NCCL backend never retires the parts of a batch, but only the entry "coalesced" that follows them."""

    def batch(entry: Record) -> tuple[Any, ...]:
        return entry["pg_id"], entry["collective_seq_id"], entry.get("p2p_seq_id")

    def has_ended(entry: Record) -> bool:
        return bool(entry["retired"] or entry["state"] == "completed")

    wholes = [entry for entry in entries if operation_of(entry) == "coalesced"]
    ended = {batch(whole) for whole in wholes if has_ended(whole)}
    parts = [each for each in entries if not has_ended(each) and operation_of(each) != "coalesced"]
    parts = [part for part in parts if batch(part) not in ended]
    described = ended | set(map(batch, parts))
    pending = parts + [whole for whole in wholes if batch(whole) not in described]
    return sorted(pending, key=lambda entry: entry["time_created_ns"])
