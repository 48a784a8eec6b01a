"""A script that knows nothing of idistrun. In each act, rank 2 is held up until the test makes a file of that name."""

import ctypes
import os
import signal
import sys
import time

import torch
import torch.distributed as dist

RANK = int(os.environ["RANK"])


def load_batch(act):
    while RANK == 2 and not os.path.exists(act):
        time.sleep(0.02)


def keep_the_gil():
    if RANK == 2:
        ctypes.PyDLL(None).open(b"fifo", os.O_RDONLY)


def delays():
    tensor = torch.ones(4096)
    for step in range(5):
        if step == 4:
            load_batch("sleep")
        dist.all_reduce(tensor)

    if RANK == 2:
        os.kill(os.getpid(), signal.SIGSTOP)
    dist.barrier()

    keep_the_gil()
    dist.all_reduce(torch.ones(7, dtype=torch.int64))

    pair = dist.new_group([1, 2])
    load_batch("subgroup")
    if RANK > 0:
        dist.all_reduce(tensor, group=pair, async_op=True).wait()

    load_batch("message")
    if RANK > 0:
        dist.send(tensor, 1) if RANK == 2 else dist.recv(tensor, 2)

    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 3))
    for batch in torch.utils.data.DataLoader(torch.ones(1, 3), num_workers=1, multiprocessing_context="fork"):
        loss = model(batch).sum()
        load_batch("ddp")
        loss.backward()

    # Nobody waits for a call that is merely under way, nor for ranks that keep making calls of their own.
    load_batch("progress")
    work = dist.all_reduce(torch.ones(11), async_op=True) if RANK == 0 else None
    for _ in range(25):
        if RANK > 0:
            time.sleep(0.1)
            dist.barrier(pair)
        else:
            time.sleep(0.05)
    (work or dist.all_reduce(torch.ones(11), async_op=True)).wait()

    done, steps = torch.zeros(1), 0
    while not done:
        time.sleep(0.04 if RANK == 1 else 0)
        done.fill_(os.path.exists("straggler"))
        dist.all_reduce(done)
        if (steps := steps + 1) == 50:
            print("straggling", flush=True)


def different_calls():
    dist.barrier()
    dist.recv(torch.ones(1), 0) if RANK == 2 else dist.all_reduce(torch.ones(2))


def flood():
    if RANK == 2:
        sys.stdout.write("line\n" * 600_000)
    dist.barrier()


load_batch("init")
dist.init_process_group("gloo")
for name in sys.argv[1:]:
    globals()[name]()
dist.destroy_process_group()
