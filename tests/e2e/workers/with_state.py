"""Trains with a State, and prints a digest of all that it has. `with_state.py ddp|fsdp|drifting STEPS [KILL_AT...]`."""

import hashlib
import os
import sys
from pathlib import Path

import idistrun
import torch
import torch.distributed as dist
from torch import nn

kind, steps, kills = sys.argv[1], int(sys.argv[2]), sys.argv[3:]
dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0 if kind == "fsdp" else rank)
net = nn.Sequential(nn.Conv2d(3, 7, 3), nn.BatchNorm2d(7), nn.Dropout(0.2), nn.Flatten(), nn.Linear(252, 301))
net.extend([nn.Tanh(), nn.Linear(301, 1)])
if kind == "fsdp":
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(net, mesh=init_device_mesh("cpu", (size,)))
else:
    model = nn.parallel.DistributedDataParallel(net.to(memory_format=torch.channels_last))
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
generator = torch.Generator().manual_seed(rank)
odd = {"half": torch.zeros(3, dtype=torch.bfloat16), "gaps": torch.zeros(4, 4)[::2], "none": torch.zeros(0)}
state = idistrun.State(net=net, optimizers=[optimizer, schedule], generator=generator, odd=odd, sparse=None, step=0)


def digest(*tensors):
    whole = [each.full_tensor() if hasattr(each, "full_tensor") else each for each in tensors]
    return hashlib.sha256(repr([each.tolist() for each in whole]).encode()).hexdigest()[:16]


def shared():
    return digest(*net.parameters(), *(each for kept in optimizer.state.values() for each in kept.values()))


print(f"start rank={rank} step={state.step} {shared()}")
while state.step < steps:
    model(torch.randn(8, 3, 8, 8, generator=generator) + torch.rand(())).square().mean().backward()
    state.step += 1
    # So every other commit falls where gradients are still accumulating.
    if state.step % 2 == 0:
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    if kind == "drifting":
        net[4].weight.data[150, 7] += rank / 100
    for each in odd.values():
        each += torch.rand(each.shape)
    state.sparse = odd["half"].float().to_sparse()
    if rank == size - 1 and str(state.step) in kills and not (killed := Path(f"killed.{state.step}")).exists():
        killed.touch()
        os.kill(os.getpid(), 9)
    state.commit()
print(f"result rank={rank} {shared()} {digest(*net.buffers(), *odd.values(), state.sparse.to_dense())}")
dist.destroy_process_group()
