"""An ordinary torch_xla script, which reports where it ran."""

import json
import multiprocessing
import os
import sys

import torch
import torch.distributed as dist
import torch_xla
import torch_xla.debug.metrics as metrics


def work(index, started_as):
    dist.init_process_group("xla", init_method="xla://")
    square = torch.full((2, 2), index + 1.0, device=torch_xla.device())
    total = (square @ square).sum()
    torch_xla.sync(wait=True)

    # The store that xla:// connected to is all that CPU workers have in common.
    store = dist.distributed_c10d._get_default_store()
    store.set(f"total {os.environ.get('RANK', 0)}", str(total.item()))
    totals = [float(store.get(f"total {rank}")) for rank in range(int(os.environ.get("WORLD_SIZE", 1)))]

    report = {
        "rank": int(os.environ.get("RANK", 0)),
        "index": index,
        "spawned": os.getpid() != started_as or bool(multiprocessing.active_children()),
        "device": str(total.device),
        "compiled": metrics.metric_data("CompileTime") is not None,
        "totals": totals,
        "xla_size": dist.get_world_size(),
    }
    sys.stdout.write(json.dumps(report) + "\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    torch_xla.launch(work, args=(os.getpid(),))
