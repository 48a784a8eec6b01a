"""What CMake makes of each kind of torch. The installations are imitated by empty files."""

import json
import os
import shutil
from pathlib import Path

import pytest
from harness import ROOT
from harness.sandbox import BUILD

pytestmark = pytest.mark.torch
NVIDIA = [f"nvidia/cu13/include/{name}.h" for name in ("cuda_runtime", "cusparse", "cublas_v2", "cusolverDn")]
CUDA = ["torch/lib/libtorch_cuda.so", "torch/lib/libc10_cuda.so", "nvidia/nccl/include/nccl.h", *NVIDIA]
CUDA += ["triton/backends/nvidia/include/crt/host_config.h"]


def configure(local, files):
    """Returns CMake's process, and the command for the one source of the NCCL backend."""
    for file in ["lib/libtorch_cpu.so", "lib/libc10.so", "include/torch/csrc/distributed/c10d/Backend.hpp"]:
        local.write(f"site/torch/{file}", "")
    local.write("site/torch/include/torch/csrc/api/include/torch/version.h", '#define TORCH_VERSION "2.11.0"\n')
    for file in files:
        local.write(f"site/{file}", "")
    as_built = [
        f"-D{line}"
        for line in (BUILD / "CMakeCache.txt").read_text().splitlines()
        if line.startswith(("CMAKE_CXX_COMPILER:", "CMAKE_MAKE_PROGRAM:", "CMAKE_PREFIX_PATH:"))
    ]
    off = [f"-DIDIST_{name}=OFF" for name in ("BUILD_LAUNCHER", "BUILD_TESTS", "BUILD_EXAMPLES", "MPI")]
    options = [f"-DLibTorch_ROOT={local.folder / 'site/torch'}", "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON", *as_built, *off]
    cmake = local.run(
        shutil.which("cmake"), "-S", ROOT, "-B", "build", "-GNinja", *options, env={"PATH": os.environ["PATH"]}
    )
    entries = json.loads((local.folder / "build/compile_commands.json").read_text())
    (command,) = [entry["command"] for entry in entries if Path(entry["file"]).parent.name == "nccl"]
    return cmake, command


@pytest.mark.parametrize("has_target", [False, True])
def test_pips_torch_gets_nccl_from_its_own_headers(local, has_target):
    cmake, command = configure(local, CUDA + ["nvidia/cu13/include/nv/target"] * has_target)
    assert "idist backends: gloo, shm, nccl" in cmake.out
    assert ("nccl/host_only" in command) != has_target and "/usr/local/cuda" not in command


def test_a_torch_for_rocm_is_not_used_on_the_cpu_without_a_word(local):
    cmake, command = configure(local, ["torch/lib/libtorch_hip.so"])
    assert 'built for "ROCm", whose GPUs idist cannot use' in " ".join(cmake.err.split())
    assert r"-DIDIST_OTHER_PLATFORM=\"ROCm\"" in command
