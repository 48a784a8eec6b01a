"""timed_calls.py BACKEND ddp_step|BYTES...: times a training step or an all_reduce, as idist-bench does."""

import sys
import time
from collections.abc import Callable
from functools import partial

import idistrun.torch  # noqa: F401
import torch
import torch.distributed as dist
from torch import nn


def median_microseconds(calls: int, prepare: Callable[[], object], call: Callable[[], object]) -> float:
    warm_up = 6
    times = torch.empty(warm_up + calls, dtype=torch.float64)
    for index in range(len(times)):
        prepare()
        dist.barrier()
        began = time.perf_counter()
        call()
        times[index] = time.perf_counter() - began
    dist.all_reduce(times, op=dist.ReduceOp.MAX)
    return float(times[warm_up:].median()) * 1e6


def time_all_reduce(size: int) -> float:
    tensor = torch.empty(size // 4)
    calls = min(500, max(15, (64 << 20) // size))
    median = median_microseconds(calls, partial(tensor.fill_, dist.get_rank()), partial(dist.all_reduce, tensor))
    if not tensor.eq(sum(range(dist.get_world_size()))).all():
        raise RuntimeError("wrong result")
    return median


def time_step() -> float:
    layers = nn.Sequential(nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10))
    model = nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    images, labels = torch.empty(64, 784), torch.empty(64, dtype=torch.long)
    torch.manual_seed(dist.get_rank())

    def step() -> None:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()

    return median_microseconds(150, lambda: (images.normal_(), labels.random_(10)), step)


dist.init_process_group(sys.argv[1])
for work in sys.argv[2:]:
    median = time_step() if work == "ddp_step" else time_all_reduce(int(work))
    if dist.get_rank() == 0:
        print(work, median)
dist.destroy_process_group()
