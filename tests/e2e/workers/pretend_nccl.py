"""pretend_nccl.py BACKEND: a Gloo job whose recorder is that of an NCCL job in which rank 0 waits for rank 1.

The entries are made up, in the format of PyTorch's FlightRecorderDetail.hpp.
"""

import ctypes
import json
import pickle
import sys
import time

import torch
import torch.distributed as dist

BACKEND = sys.argv[1]
native = torch._C._distributed_c10d
driver = ctypes.CDLL("libcuda.so.1")
entries = []


def record(name, collectives, messages, *, is_p2p=False, has_ended=True):
    entries.append(
        {
            "record_id": len(entries),
            "pg_id": 0,
            "process_group": ["0", "default_pg"],
            "collective_seq_id": collectives,
            "p2p_seq_id": messages,
            "profiling_name": f"{BACKEND}:{name}",
            "time_created_ns": time.time_ns(),
            "input_sizes": [[4]],
            "input_dtypes": ["BFloat16"],
            "state": "completed" if has_ended else "scheduled",
            "retired": has_ended,
            "is_p2p": is_p2p,
            "frames": [{"name": "reduce_gradients", "filename": "/work/train.py", "line": 70 + dist.get_rank()}],
        }
    )


def dump(with_entries, encode):
    # The old backend asks CUDA whether each call has ended.
    if with_entries and BACKEND == "nccl" and not driver.may_query_during_capture():
        print("the capture is spoilt", flush=True)
    ended = entries[-1]["record_id"] - (not entries[-1]["retired"])
    status = {"last_enqueued_collective": str(entries[-1]["record_id"]), "last_completed_collective": str(ended)}
    return encode({"pg_status": {"0": status}, **({"entries": entries} if with_entries else {})})


def dump_json(with_entries, only_active, backend="gloo"):
    """_dump_fr_trace_json(includeCollectives, onlyActive, backend: str = 'gloo') -> bytes"""
    return dump(with_entries, json.dumps) if backend == "nccl2" else "{}"


def wait_for_loss():
    time.sleep(1000)


def load_batch():
    time.sleep(1000)


dist.init_process_group("gloo")
dist.barrier()
rank = dist.get_rank()
record("all_reduce", 1, 0)
if BACKEND == "nccl":
    record(f"send {rank}->{1 - rank}", 1, 1, is_p2p=True, has_ended=False)
    record(f"recv {rank}<-{1 - rank}", 1, 1, is_p2p=True, has_ended=False)
    record("coalesced", 1, 1, is_p2p=True)
if sys.argv[2] == "batch" and rank == 0:
    record("recv 0<-1", 1, 2, is_p2p=True, has_ended=False)
    record("coalesced", 1, 2, is_p2p=True, has_ended=False)
elif rank == 0:
    record("all_reduce", 2, 1, has_ended=False)
elif sys.argv[2] == "stray":
    record("broadcast", 2, 1, has_ended=False)

if BACKEND == "nccl":
    native._dump_nccl_trace_json = lambda with_entries, only_active: dump(with_entries, json.dumps)
    native._dump_nccl_trace = lambda *_: dump(True, pickle.dumps)
else:
    native._dump_fr_trace_json = dump_json
    native._dump_fr_trace = lambda *_, backend: dump(backend == "nccl2", pickle.dumps)


class Backend:
    def name(self):
        return BACKEND


dist.ProcessGroup._device_types = [torch.device("cuda")]
dist.ProcessGroup._get_backend = lambda *_: Backend()
load_batch() if entries[-1]["retired"] else wait_for_loss()
