"""Makes the same calls of torch.distributed on the backends shm and gloo, and compares what comes out."""

import copy
import os
from datetime import timedelta

import idistrun.torch
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

dist.init_process_group("shm")
gloo = dist.new_group(backend="gloo")
rank, size = dist.get_rank(), dist.get_world_size()
torch.manual_seed(rank)


def collectives(group, own):
    def after(call, *tensors, **options):
        tensors = copy.deepcopy(tensors)
        call(*tensors, group=group, **options)
        return tensors

    rows = list(own.chunk(size))
    yield after(dist.all_reduce, own)
    yield after(dist.all_reduce, own.t(), op=dist.ReduceOp.MAX)
    yield after(dist.all_reduce, own.to_sparse())
    yield after(dist.broadcast, own, src=size - 1)
    yield after(dist.reduce, own, dst=0)[0] if rank == 0 else after(dist.reduce, own, dst=0)[0].shape
    yield after(dist.all_gather, [own.clone() for _ in range(size)], own)
    yield after(dist.all_gather_into_tensor, own.repeat(size, 1), own)
    yield after(dist.reduce_scatter_tensor, rows[0].clone(), own)
    yield after(dist.reduce_scatter, rows[0].clone(), rows)
    yield after(dist.gather, own, [own.clone() for _ in range(size)] if rank == 0 else None)[1] or []
    yield after(dist.scatter, rows[0].clone(), rows if rank == 0 else None)[0]
    yield after(dist.all_to_all_single, own.clone(), own)
    yield after(dist.all_reduce_coalesced, [own, own[1:].t()])
    # Rank r sends r + n rows to rank n, and so rank 0 sends itself none.
    counts = [rank + other for other in range(size)]
    uneven = own.repeat(2, 1)[: sum(counts)]
    yield after(dist.all_to_all_single, uneven.clone(), uneven, output_split_sizes=counts, input_split_sizes=counts)
    passed = torch.empty_like(own)
    ring = [
        dist.P2POp(dist.isend, own, (rank + 1) % size, group),
        dist.P2POp(dist.irecv, passed, (rank - 1) % size, group),
    ]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    yield passed
    (ranks,) = after(lambda ranks, group: dist.all_gather_object(ranks, rank, group), [None] * size)
    yield ranks


for dtype in (torch.float32, torch.bfloat16, torch.int64):
    own = torch.randint(-9, 9, (size * 2, 700)).to(dtype)
    for ours, theirs in zip(collectives(None, own), collectives(gloo, own), strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)

# Lightning averages its batch sizes on every backend but Gloo, which cannot.
counts = torch.tensor([rank * rank, -rank * rank, 127], dtype=torch.int8)
with torch.profiler.profile() as profile:
    dist.all_reduce(counts, dist.ReduceOp.AVG)
assert counts.tolist() == [1, -1, 127] and "shm:all_reduce" in [event.name for event in profile.events()]

# The profiler may stop as soon as the future is complete.
for _ in range(200):
    with torch.profiler.profile() as profile:
        dist.all_reduce(torch.ones(4), async_op=True).get_future().wait()
    [call] = [event for event in profile.events() if event.name == "shm:all_reduce"]
    assert call.time_range.end > call.time_range.start

shared = idistrun.torch.move_to_shared_memory(torch.full((50_000,), float(rank)))
assert idistrun.torch.is_in_shared_memory(shared[5:]) and not idistrun.torch.is_in_shared_memory(shared.clone())


def reduce_again(future):
    return dist.all_reduce(future.value()[0], op=dist.ReduceOp.AVG, async_op=True).get_future().wait()


dist.all_reduce(shared, async_op=True).get_future().then(reduce_again).wait()
assert shared.eq(sum(range(size))).all()

# Waiting for one call must not mean waiting for a later one, which here the others make only after hearing from rank 0.
earlier = dist.all_reduce(shared, async_op=True)
later = dist.all_reduce(torch.ones(1), async_op=True) if rank == 0 else None
earlier.wait()
dist.barrier(gloo)
(later or dist.all_reduce(torch.ones(1), async_op=True)).wait()

if rank == 0:
    strided = torch.zeros(300_000, 2)[:, 0]
    assert sorted((dist.recv(strided, tag=7), strided.mean().item()) for _ in range(1, size)) == [
        (n, n) for n in range(1, size)
    ]
else:
    dist.send(torch.full((300_000,), float(rank)), 0, tag=7)

impatient = dist.new_group()
dist.barrier(gloo)  # else a slow rank would still be making the group when rank 0 gives up on it
if rank == 0:
    options = dist.AllreduceOptions()
    options.timeout = timedelta(milliseconds=50)
    try:
        impatient.allreduce([shared], options).wait()
    except RuntimeError as error:
        print(error, flush=True)
dist.barrier(gloo)

unequal = dist.new_group()
try:
    expected = [1] * (size - 1) + [1 + (rank == 0)]
    dist.all_to_all_single(torch.empty(sum(expected)), torch.ones(size), expected, [1] * size, unequal)
    dist.barrier(unequal)
except RuntimeError as error:
    print(error, flush=True)

pair = dist.new_group([0, size - 1])
if rank in (0, size - 1):
    try:
        dist.all_reduce(torch.ones(2 + rank), group=pair)
    except RuntimeError as error:
        print(error, flush=True)


def trained(group, hook):
    torch.manual_seed(rank)
    layers = nn.Sequential(nn.Linear(784, 512), nn.BatchNorm1d(512), nn.ReLU(), nn.Linear(512, 10))
    model = nn.parallel.DistributedDataParallel(layers, process_group=group, bucket_cap_mb=1)
    if hook:
        model.register_comm_hook(group, hook)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(10):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(torch.randn(16, 784)), torch.randint(10, (16,))).backward()
        optimizer.step()
    return nn.utils.parameters_to_vector(model.parameters()).detach()


for hook, tolerance in ((None, 1e-6), (default_hooks.fp16_compress_hook, 1e-3)):
    weights = trained(None, hook)
    torch.testing.assert_close(weights, trained(gloo, hook), rtol=0, atol=tolerance)
    first = weights.clone()
    dist.broadcast(first, 0)
    assert first.equal(weights)


def in_shared_memory(_, bucket):
    assert idistrun.torch.is_in_shared_memory(bucket.buffer())
    return default_hooks.allreduce_hook(None, bucket)


os.environ["DDP_DISABLE_COMM_MEM"] = "0"
torch.testing.assert_close(trained(None, in_shared_memory), trained(gloo, None), rtol=0, atol=1e-6)

dist.barrier()
print(f"rank {rank} matches gloo on {dist.get_backend()}")
dist.destroy_process_group()
