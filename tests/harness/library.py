"""What the library's tests share: its test programs, and ways to start their ranks."""

import json
import os
import re
from pathlib import Path

import pytest

from . import devices
from .sandbox import BUILD, ROOT, TEST_BIN

CONFORMANCE = TEST_BIN / "conformance"
SCENARIO = TEST_BIN / "scenario"
# With these variables, Python finds idistrun.torch.
PACKAGE = {"PYTHONPATH": ROOT / "runtime" / "python", "PYTHONDONTWRITEBYTECODE": 1}


def mpiexec(ranks):
    """The launcher of the MPI that the library was built with."""
    found = re.search(r"^MPIEXEC_EXECUTABLE:\w+=(.*)$", (BUILD / "CMakeCache.txt").read_text(), re.MULTILINE)
    return mpirun(Path(found[1]), ranks)


def open_mpi():
    program = Path(os.environ.get("IDIST_TOOLS", ROOT / ".tools")) / "oldest" / "bin" / "mpirun"
    if not program.exists():
        pytest.skip("needs Open MPI, which 'scripts/test-variant oldest' installs")
    return program


def mpirun(program, ranks):
    is_open_mpi = program.with_name("ompi_info").exists()
    return [program, *(["--allow-run-as-root", "--oversubscribe"] if is_open_mpi else []), "-n", ranks]


def launcher(backend, ranks, *options):
    return mpiexec(ranks) if backend == "mpi" else devices.launcher(backend, ranks, *options)


def start_by_hand(place, ranks, *arguments, env=None):
    """Starts `scenario` once per rank, with no launcher to step in when one of them fails."""
    variables = {"WORLD_SIZE": ranks, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 29500} | (env or {})
    return [place.start(SCENARIO, *arguments, env=variables | {"RANK": rank}) for rank in range(ranks)]


def reports(*processes):
    """The JSON lines that `scenario` printed, in the order of rank."""
    found = [json.loads(line) for process in processes for line in process.out.splitlines() if line.startswith("{")]
    return sorted(found, key=lambda report: report.get("rank", 0))


def column(found, *keys):
    return [tuple(report[key] for key in keys) if len(keys) > 1 else report[keys[0]] for report in found]


def assert_conforms(output, backend, ranks, more_than=7000):
    passed = re.findall(rf"^rank (\d) of {ranks} passed (\d+) checks on {backend}$", output, re.MULTILINE)
    assert sorted(int(rank) for rank, _ in passed) == list(range(ranks))
    assert all(int(checks) > more_than for _, checks in passed)


def assert_one_job(found, size, backend="shm"):
    assert column(found, "rank", "size", "sum", "backend") == [
        (rank, size, size * (size + 1) // 2, backend) for rank in range(size)
    ]
