"""Lets one test run on the CPU and on NCCL, where ranks share a GPU unless there is one for each."""

import os

import pytest

from .sandbox import IDISTRUN

# scripts/test-gpu sets this. Without it, the tests that are marked `gpu` skip.
GPUS = int(os.environ.get("IDIST_TEST_GPUS", 0))

FOR_ANY_GPU = {
    "NVIDIA_TF32_OVERRIDE": 0,  # results are compared with a CPU's
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": 500,  # or the first backend's watchdog sleeps for a minute
}
# NCCL takes ranks with different NCCL_HOSTIDs for different machines, which it must then connect by sockets alone.
FOR_ONE_GPU = {
    "SHARES_GPU": 1,
    "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0],
    "NCCL_NET": "Socket",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": 1,
    "NCCL_MNNVL_ENABLE": 0,
    "NCCL_NVLS_ENABLE": 0,
}
AS_OWN_HOST = ["sh", "-c", '[ -z "$SHARES_GPU" ] || export NCCL_HOSTID=r$RANK; exec "$@"', "sh"]


def backends(on_cpu="gloo"):
    """The parameters that make a test part of the kit."""
    return [pytest.param(on_cpu, marks=pytest.mark.kit), pytest.param("nccl", marks=[pytest.mark.kit, pytest.mark.gpu])]


def python_launcher(backend, ranks, *options):
    """For a script that sets NCCL_HOSTID itself, since --preload works through no wrapper."""
    variables = {} if backend != "nccl" else FOR_ANY_GPU | (FOR_ONE_GPU if ranks > GPUS else {})
    return [
        "env",
        *(f"{name}={value}" for name, value in variables.items()),
        IDISTRUN,
        "--nproc-per-node",
        ranks,
        *options,
    ]


def launcher(backend, ranks, *options):
    return [*python_launcher(backend, ranks, *options), *AS_OWN_HOST]
