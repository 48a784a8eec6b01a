"""Repeats what training_test recorded, with PyTorch's DistributedDataParallel and samplers and ignite's proxy."""

import json
from pathlib import Path

import torch
import torch.distributed as dist
from ignite.distributed import DistributedProxySampler
from torch import nn
from torch.utils.data import DistributedSampler, RandomSampler, SequentialSampler

dist.init_process_group("gloo")
rank = dist.get_rank()

start, end = torch.load("ddp/checkpoint_0.pt"), torch.load("ddp/checkpoint_20.pt")
model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten(), nn.Linear(64, 3))
model.load_state_dict(start["model"])
wrapped = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, nesterov=True, weight_decay=1e-4)
for images, labels in zip(start["images"], start["labels"], strict=True):
    optimizer.zero_grad()
    nn.functional.cross_entropy(wrapped(images[rank]), labels[rank]).backward()
    optimizer.step()

cases = json.loads(Path(f"samplers_{rank}.json").read_text())
for kind, size, shuffle, seed, drop_last, epoch, indices in cases:
    if kind == "plain":
        sampler = DistributedSampler(range(size), shuffle=shuffle, seed=seed, drop_last=drop_last)
    else:
        inner = {"random": RandomSampler, "sequential": SequentialSampler}[kind](range(size))
        sampler = DistributedProxySampler(inner, dist.get_world_size(), rank)
    sampler.set_epoch(epoch)
    assert list(sampler) == indices, (kind, size, shuffle, seed, drop_last, epoch)

if rank == 0:
    distances = {
        name: max((model.state_dict()[key] - value).abs().max().item() for key, value in record["model"].items())
        for name, record in [("start", start), ("end", end)]
    }
    print(json.dumps({**distances, "sampler_cases": len(cases)}))
dist.barrier()
dist.destroy_process_group()
