"""Where the programs under test are. scripts/bench sets the variables."""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ["IDIST_BUILD_DIR"])
ENVIRONMENT = Path(os.environ["IDIST_TOOLS"]) / "env"
PEERS = Path(os.environ["IDIST_TOOLS"]) / "bench"
FRAMEWORKS = Path(os.environ["IDIST_TOOLS"]) / "frameworks"
TORCHFT = Path(os.environ["IDIST_TOOLS"]) / "torchft"
WORKERS = Path(__file__).resolve().parent / "workers"

IDISTRUN = str(BUILD / "bin" / "idistrun")
IDIST_BENCH = str(BUILD / "bin" / "idist-bench")
PYTHON = str(ENVIRONMENT / "bin" / "python")
TORCHRUN = str(ENVIRONMENT / "bin" / "torchrun")
MPICH = str(ENVIRONMENT / "bin" / "mpiexec")
OPEN_MPI = [str(PEERS / "bin" / "mpiexec"), "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
# With the transports that a benchmark names, this is its best, and it searches for no networks.
OPEN_MPI += ["--mca", "pml", "ob1"]
OPEN_MPI_ON_ONE_NODE = [*OPEN_MPI, "--mca", "btl", "self,sm"]
