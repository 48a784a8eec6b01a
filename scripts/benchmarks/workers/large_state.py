"""Times 1 GB of state. `large_state.py replicated|sharded FOLDER` prints the seconds that a commit takes, that saving
to disk takes, and after a restart, that restoring takes."""

import os
import statistics
import sys
import time
from collections.abc import Callable

import idistrun
import torch
import torch.distributed as dist

kind, folder = sys.argv[1:]
dist.init_process_group("gloo")
rank = dist.get_rank()
net = torch.nn.ParameterList(torch.ones(2_500_000) for _ in range(100 if kind == "replicated" else 50))
wrapper = torch.nn.parallel.DistributedDataParallel(net) if kind == "replicated" else None


def seconds(work: Callable[[], object]) -> float:
    dist.barrier()
    began = time.perf_counter()
    work()
    dist.barrier()
    return time.perf_counter() - began


def save() -> None:
    if rank == 0 or kind == "sharded":
        with open(f"{folder}/{rank}.pt", "wb") as file:
            torch.save(net.state_dict(), file)
            os.fsync(file.fileno())


if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    state = idistrun.State(net=net)
    # The first two take new memory.
    times = [statistics.median([seconds(state.commit) for _ in range(7)][2:]), seconds(save)]
else:
    times = [seconds(lambda: idistrun.State(net=net))]
if rank == 0:
    print(*times)
dist.barrier()
os._exit(len(times) - 1)
