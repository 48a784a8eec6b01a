"""worker.py BACKEND ACT: an ordinary torch.distributed script, in which rank 1 does whatever goes wrong."""

import os
import signal
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

BACKEND, ACT = sys.argv[1:]
RANK = int(os.environ["RANK"])
DEVICE = torch.device("cpu")
if os.environ.get("SHARES_GPU"):
    os.environ["NCCL_HOSTID"] = f"r{RANK}"
if BACKEND == "nccl":
    DEVICE = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.cuda.set_device(DEVICE)


def wait_for_file(name):
    while not os.path.exists(name):
        time.sleep(0.02)


def load_batch():
    """Holds up rank 1 until the test makes the file `go`. Rank 0 goes on only once that has begun."""
    if RANK == 1:
        Path("held").touch()
    while not os.path.exists("go" if RANK == 1 else "held"):
        time.sleep(0.02)


def save_recorders_when_asked():
    wait_for_file("dump")
    c10d = torch._C._distributed_c10d
    readers = {
        "gloo": lambda: c10d._dump_fr_trace_json(),
        "nccl": lambda: c10d._dump_nccl_trace_json(),
        "nccl2": lambda: c10d._dump_fr_trace_json(backend="nccl2"),
    }
    for name, read in readers.items():
        try:
            Path(f"recorder-{name}-rank{RANK}.json").write_bytes(read())
        except Exception as error:  # Each version has only some of them.
            Path(f"recorder-{name}-rank{RANK}.error").write_text(repr(error))
    Path(f"dumped{RANK}").touch()


def total(group=None):
    tensor = torch.tensor([RANK + 1.0], device=DEVICE)
    dist.all_reduce(tensor, group=group)
    return int(tensor.item())


def exchange():
    own, other = torch.full([4], float(RANK), device=DEVICE), torch.empty(4, device=DEVICE)
    for work in dist.batch_isend_irecv(
        [dist.P2POp(dist.isend, own, 1 - RANK), dist.P2POp(dist.irecv, other, 1 - RANK)]
    ):
        work.wait()
    assert other.tolist() == [1 - RANK] * 4


def hang_in_all_reduce():
    total()
    load_batch()


def hang_in_constructor():
    layer = torch.nn.Linear(3, 3).to(DEVICE)
    load_batch()
    torch.nn.parallel.DistributedDataParallel(layer)


def hang_in_backward():
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 3).to(DEVICE))
    for step in range(3):
        loss = model(torch.ones(1, 3, device=DEVICE)).sum()
        if step == 2:
            load_batch()
        loss.backward()
        assert model.module.bias.grad.tolist() == [step + 1] * 3


def hang_in_batch_isend_irecv():
    total()
    exchange()
    load_batch()
    exchange()


def hang_after_batch_isend_irecv():
    total()
    exchange()
    load_batch()


def outlast_the_timeout():
    total()
    hasty = dist.new_group(timeout=timedelta(seconds=15 if BACKEND == "nccl" else 4))
    total(hasty)
    load_batch()
    total(hasty)


def raise_an_error():
    total()
    if RANK == 1:
        raise ValueError("loss is nan")


def die_once():
    total()
    if RANK == 1 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        print("dying", flush=True)
        os.kill(os.getpid(), signal.SIGKILL)


def lose_no_step():
    import idistrun

    def train(keeps):
        torch.manual_seed(RANK)
        net = torch.nn.Sequential(torch.nn.Linear(9, 99), torch.nn.Dropout(), torch.nn.Linear(99, 1)).to(DEVICE)
        model = torch.nn.parallel.DistributedDataParallel(net)
        optimizer = torch.optim.Adam(model.parameters())
        state = idistrun.State(model=model, optimizer=optimizer, step=0) if keeps else None
        for step in range(state.step if state else 0, 6):
            optimizer.zero_grad()
            model(torch.randn(4, 9, device=DEVICE)).sum().backward()
            optimizer.step()
            if state:
                if step == 3:
                    die_once()
                state.step += 1
                state.commit()
        print(f"restored from {state and state.restored_from}")
        return [each.tolist() for each in net.parameters()]

    assert train(keeps=True) == train(keeps=False)


# So that the copies for a device run where there is none.
if ACT == "lose_no_step" and BACKEND != "nccl":
    torch.Tensor.is_cpu = property(lambda tensor: "/idistrun/state/" not in sys._getframe(1).f_code.co_filename)
threading.Thread(target=save_recorders_when_asked, daemon=True).start()
dist.init_process_group(BACKEND)
globals()[ACT]()
print(f"rank {RANK} has {total()} on {DEVICE.type}", flush=True)
dist.destroy_process_group()
