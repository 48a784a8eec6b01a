"""Prints what a rank sees of PyTorch, with DataLoader workers and a process pool of both kinds."""

import json
import multiprocessing
import os
import random

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset


class Ranks(Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return index + 10 * int(os.environ["RANK"])


def main():
    draws = [random.random(), np.random.rand(), torch.rand(1, dtype=torch.float64).item()]
    dist.init_process_group("gloo")
    total = torch.ones(1)
    dist.all_reduce(total)
    seen = {"total": total.item(), "threads": [torch.get_num_threads(), torch.get_num_interop_threads()]}
    seen["product"] = (torch.ones(300, 300) @ torch.ones(300, 300)).sum().item()
    seen["fork"] = [batch.item() for batch in DataLoader(Ranks(), num_workers=1, multiprocessing_context="fork")]
    # Once is enough, since it imports torch again.
    if os.environ["IDIST_GENERATION"] == "1" and dist.get_rank() == 1:
        seen["spawn"] = [batch.item() for batch in DataLoader(Ranks(), num_workers=1, multiprocessing_context="spawn")]
    with multiprocessing.get_context("fork").Pool(1) as pool:
        seen["pool"] = pool.apply(os.getenv, ["RANK"])
    print(json.dumps({"rank": dist.get_rank(), "draws": draws, **seen}))
    dist.barrier()
    if os.environ["IDIST_GENERATION"] == "0" and dist.get_rank() == 1:
        dist.elastic.multiprocessing.errors.record(lambda: 1 / 0)()
    dist.destroy_process_group()


if __name__ == "__main__":
    import torch.distributed.elastic.multiprocessing.errors

    main()
