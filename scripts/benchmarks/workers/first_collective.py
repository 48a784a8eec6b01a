"""Joins, sums one number, and says when that was done. The same script runs under every launcher.

With --optimizer it first takes one step of SGD. With --until-killed the first generation then goes on summing.
"""

import os
import sys
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
if "--optimizer" in sys.argv:
    weight = torch.ones(1, requires_grad=True)
    weight.grad = torch.ones(1)
    torch.optim.SGD([weight]).step()
total = torch.ones(1)
dist.all_reduce(total)
if total.item() != dist.get_world_size():
    sys.exit(f"the sum is {total.item()}")
restarts = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
os.write(1, f"{restarts} {dist.get_rank()} {os.getpid()} {time.monotonic()}\n".encode())
while "--until-killed" in sys.argv and restarts == 0:
    time.sleep(0.05)
    dist.all_reduce(torch.ones(1))
dist.destroy_process_group()
