"""Trains the benchmarks' MLP for ever, and appends a line to FOLDER/steps for each step:
pid, step, ranks that took part, and time. `recovering.py state|disk|torchft FOLDER`."""

import os
import sys
import time

import idistrun
import torch
import torch.distributed as dist
from torch import nn

SAVE_EVERY = 100
way, folder = sys.argv[1:]
log = os.open(f"{folder}/steps", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
net = nn.Sequential(nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10))
optimizer = torch.optim.SGD(net.parameters(), 0.01)


def backward(model: nn.Module) -> None:
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(torch.randn(64, 784)), torch.randint(10, (64,))).backward()


def note(step: int, ranks: int) -> None:
    os.write(log, f"{os.getpid()} {step} {ranks} {time.monotonic()}\n".encode())


def with_state() -> None:
    dist.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(net)
    state = idistrun.State(model=model, optimizer=optimizer, step=0)
    while True:
        backward(model)
        optimizer.step()
        state.step += 1
        state.commit()
        note(state.step, 2)


def with_disk() -> None:
    dist.init_process_group("gloo")
    step, path = 0, f"{folder}/checkpoint.pt"
    if os.path.exists(path):
        step, weights = torch.load(path)
        net.load_state_dict(weights)
    model = nn.parallel.DistributedDataParallel(net)
    while True:
        backward(model)
        optimizer.step()
        step += 1
        if step % SAVE_EVERY == 0 and dist.get_rank() == 0:
            torch.save((step, net.state_dict()), f"{path}.partial")
            os.replace(f"{path}.partial", path)
        note(step, 2)


def with_torchft() -> None:
    import torchft

    manager = torchft.Manager(torchft.ProcessGroupGloo(), net.load_state_dict, net.state_dict, 1, hostname="127.0.0.1")
    while True:
        manager.start_quorum()
        backward(net)
        for work in [manager.allreduce(each.grad) for each in net.parameters()]:
            work.wait()
        if manager.should_commit():
            optimizer.step()
            note(manager.current_step(), manager.num_participants())


globals()[f"with_{way}"]()
