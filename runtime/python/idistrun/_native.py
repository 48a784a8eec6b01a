"""Builds the shm backend against the torch that is installed, once, and loads it."""

from __future__ import annotations

import fcntl
import functools
import hashlib
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import ModuleType

import torch

NAME = "idistrun_shm"
OLDEST_TORCH = (2, 8)
PACKAGE = Path(__file__).resolve().parent
# Installed, the sources are inside the package. In a checkout, the package is among them.
SOURCES = PACKAGE / "sources" if (PACKAGE / "sources").is_dir() else PACKAGE.parents[2]
TORCH = Path(torch.__file__).resolve().parent
# conda's torch keeps pybind11 and parts of itself in the environment's own folders. A venv may be made over one.
CONDA = [
    prefix
    for prefix in (Path(sys.prefix).resolve(), Path(sys.base_prefix).resolve())
    if TORCH.is_relative_to(prefix) and any(prefix.glob("conda-meta/pytorch-[0-9]*.json"))
][:1]
SHOWN_LINES = 30


def _units() -> list[list[Path]]:
    """The CPU backend is cpu/ and the files directly in backends/. Each list is compiled as one file."""
    backends = SOURCES / "runtime" / "backends"
    files = sorted([*backends.glob("*.cpp"), *backends.glob("cpu/**/*.cpp"), SOURCES / "runtime/python/module.cpp"])
    # Only the first needs c10d's headers, which take most of the time.
    units: list[list[Path]] = [[], [], []]
    for file in files:
        units[{"shm": 1, "mesh": 2, "internode": 2}.get(file.parent.name, 0)].append(file)
    return units


def _compile_options() -> list[str]:
    folders = [TORCH / "include", Path(sysconfig.get_path("include")), *(prefix / "include" for prefix in CONDA)]
    options = ["-std=c++20", "-O2", "-DNDEBUG", "-fPIC", "-fvisibility=hidden", "-pthread", "-w"]
    options += ["-DUSE_DISTRIBUTED", f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"]
    options += [f"-I{SOURCES}", f"-I{SOURCES / 'runtime/include'}", *(f"-isystem{folder}" for folder in folders)]
    # pybind11 shares types only between modules that agree on these.
    for name in ("COMPILER_TYPE", "STDLIB", "BUILD_ABI"):
        if value := getattr(torch._C, f"_PYBIND11_{name}", None):
            options.append(f'-DPYBIND11_{name}="{value}"')
    return options


def _link_options() -> list[str]:
    folders = [f"-L{TORCH / 'lib'}", *(f"-L{prefix / 'lib'}" for prefix in CONDA)]
    return ["-shared", "-pthread", *folders, "-ltorch_python", "-ltorch_cpu", "-lc10"]


def _fingerprint() -> str:
    """Covers all that the module depends on, so that one cache can serve several environments and kinds of machine."""
    library = (TORCH / "lib" / "libtorch_python.so").stat()
    facts = [torch.__version__, torch.version.git_version, library.st_size, sysconfig.get_config_var("SOABI")]
    digest = hashlib.sha256(repr([*facts, os.confstr("CS_GNU_LIBC_VERSION"), _compile_options()]).encode())
    for file in sorted(SOURCES.glob("runtime/**/*.?pp")):
        digest.update(file.read_bytes())
    return digest.hexdigest()[:24]


def _cache() -> Path:
    if folder := os.environ.get("IDIST_CACHE_DIR"):
        return Path(folder).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "idistrun"


def _compiler() -> list[str]:
    stated = shlex.split(os.environ.get("CXX", ""))
    # pip's torch loads the system's C++ runtime, which may be too old for what a compiler from conda makes.
    folders = sorted(map(Path, os.get_exec_path()), key=lambda folder: (folder.parent / "conda-meta").is_dir())
    usual = [str(prefix / "bin" / "g++") for prefix in CONDA]
    usual += [str(folder / name) for name in ("g++", "c++", "clang++") for folder in folders]
    for command in [stated] if stated else [[name] for name in usual]:
        if shutil.which(command[0]):
            return command
    problem = f"CXX names '{stated[0]}', which cannot be run" if stated else "there is none"
    raise RuntimeError(f"the shm backend needs a C++20 compiler, but {problem}; install g++ 12 or later, or set CXX")


def _run(command: list[str]) -> None:
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if done.returncode != 0:
        said = "\n".join(done.stderr.splitlines()[:SHOWN_LINES])
        raise RuntimeError(
            f"the shm backend does not build against torch {torch.__version__} with {command[0]}, which returned "
            f"{done.returncode}; set CXX to g++ 12 or later, or use gloo\n{said}"
        )


def _build(target: Path) -> None:
    if tuple(int(part) for part in torch.__version__.split(".")[:2]) < OLDEST_TORCH:
        raise RuntimeError(f"the shm backend needs torch 2.8 or later, not {torch.__version__}; upgrade, or use gloo")
    if not (Path(sysconfig.get_path("include")) / "Python.h").exists():
        raise RuntimeError("the shm backend needs Python's headers; install python3-dev (or python3-devel)")
    compiler = _compiler()
    print(
        f"idistrun: building the shm backend for torch {torch.__version__}, once; it takes about a minute",
        file=sys.stderr,
    )
    with tempfile.TemporaryDirectory(prefix="build-", dir=target.parent) as folder:
        objects, commands = [], []
        for number, unit in enumerate(_units()):
            source = Path(folder) / f"unit{number}.cpp"
            source.write_text("".join(f'#include "{file.relative_to(SOURCES)}"\n' for file in unit))
            objects.append(f"{source}.o")
            commands.append([*compiler, *_compile_options(), "-c", str(source), "-o", objects[-1]])
        with ThreadPoolExecutor() as pool:
            list(pool.map(_run, commands))
        built = Path(folder) / target.name
        _run([*compiler, *objects, *_link_options(), "-o", str(built)])
        with built.open("rb") as file:
            os.fsync(file.fileno())
        built.replace(target)


@functools.cache
def load() -> ModuleType:
    target = _cache() / _fingerprint() / f"{NAME}.so"
    if not target.exists():
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            # The kernel drops the lock of a builder that is killed, and the next rank takes over.
            with (target.parent / "lock").open("a") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if not target.exists():
                    _build(target)
        except OSError as error:
            raise RuntimeError(
                f"cannot build in {target.parent}: {error}; set IDIST_CACHE_DIR to another folder"
            ) from None
    spec = importlib.util.spec_from_file_location(NAME, target)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
