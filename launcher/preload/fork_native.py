"""Which variables a module may have read where Python cannot see it. For the known packages a table says so. Any other
native library is taken to have read each variable whose name it contains.
"""

from __future__ import annotations

import os

THREAD_POOLS = ("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "GOTO_", "BLIS_")
# By the beginnings of the names. The last two go through all of os.environ.
PREFIXES = {
    "torch": (*THREAD_POOLS, "TORCH_", "PYTORCH_", "ATEN_", "C10_", "GLOG_", "DNNL_", "ONEDNN_", "KINETO_"),
    "numpy": (*THREAD_POOLS, "NPY_"),
    "scipy": THREAD_POOLS,
    "sklearn": THREAD_POOLS,
    "pyarrow": ("ARROW_", "JE_ARROW_", "MIMALLOC_"),
    "fsspec": ("FSSPEC_",),
    "tqdm": ("TQDM_",),
}
# These are read only when a GPU, a process group, a download or a compiler is first used.
READ_LATER = (
    *("CUDA_", "HIP_", "ROCR_", "NCCL_", "GLOO_", "TORCH_NCCL_", "TORCH_FR_"),
    *("TORCH_HOME", "TORCH_EXTENSIONS_DIR", "TORCH_CUDA_ARCH_LIST"),
)
LARGEST_LIBRARY = 32 << 20
ARROW_ALLOCATOR = "JE_ARROW_MALLOC_CONF"

putenv, unsetenv = os.putenv, os.unsetenv


def loaded_libraries() -> set[str]:
    with open("/proc/self/maps", "rb") as maps:
        return {os.fsdecode(line[line.index(b"/") : -1]) for line in maps if b" r-xp " in line and b"/" in line}


def mentions(library: str, name: str) -> bool:
    try:
        if os.path.getsize(library) > LARGEST_LIBRARY:
            return False
        with open(library, "rb") as file:
            content = file.read()
    except OSError:
        return False
    before = content.split(os.fsencode(name) + b"\0")[:-1] if b"getenv\0" in content else []
    return any(not part[-1:].isalnum() and not part.endswith(b"_") for part in before)


class NativeRead:
    """What may have been read while `module` was loaded."""

    def __init__(self, module: str, libraries: set[str]) -> None:
        self.module, self.libraries = module, libraries
        self.variables: dict[bytes, bytes] = dict(vars(os.environ)["_data"])

    def seen(self, name: str) -> str | None:
        value = self.variables.get(os.fsencode(name))
        return None if value is None else os.fsdecode(value)

    def covers(self, name: str) -> bool:
        if name.startswith(READ_LATER):
            return False
        return name.startswith(PREFIXES.get(self.module, ())) or any(mentions(each, name) for each in self.libraries)


class WithoutAllocatorThread:
    """Arrow's jemalloc starts a thread when it is loaded, even where Arrow uses another allocator. It only hands free
    pages back, which jemalloc otherwise does during its calls, as it does in any forked process."""

    def __enter__(self) -> None:
        putenv(ARROW_ALLOCATOR, ",".join(filter(None, [os.environ.get(ARROW_ALLOCATOR), "background_thread:false"])))

    def __exit__(self, *error: object) -> None:
        if ARROW_ALLOCATOR in os.environ:
            putenv(ARROW_ALLOCATOR, os.environ[ARROW_ALLOCATOR])
        else:
            unsetenv(ARROW_ALLOCATOR)
