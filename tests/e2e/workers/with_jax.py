"""An ordinary JAX script. Its arguments are a rank, and code which that rank runs between two all-gathers."""

import json
import os
import sys

import jax
from jax.experimental import multihost_utils


def total():
    return int(multihost_utils.process_allgather(jax.numpy.ones(1) + jax.process_index()).sum())


def report(**fields):
    print(json.dumps(fields), flush=True)


jax.distributed.initialize()
generation = int(os.environ["IDIST_GENERATION"])
report(
    generation=generation,
    rank=int(os.environ["RANK"]),
    index=jax.process_index(),
    total=total(),
    gpus=jax.config.values["jax_cuda_visible_devices"],
    coordinator=jax._src.distributed.global_state.coordinator_address,
)
if len(sys.argv) > 1 and sys.argv[1] in ("all", str(jax.process_index())):
    exec(sys.argv[2])
total()
