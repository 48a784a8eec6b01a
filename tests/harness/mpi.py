"""What the tests of MPICH and of Open MPI share."""

import re
import subprocess

import pytest

from .sandbox import IDISTRUN


def system_library(name):
    found = re.search(rf"{re.escape(name)} .*=> (.*)", subprocess.check_output(["/sbin/ldconfig", "-p"], text=True))
    return found[1] if found else pytest.skip(f"needs the system's {name}")


def start_unequal(cluster, *arguments):
    """Two workers on n1, and one on n2."""
    meeting = [IDISTRUN, "--nnodes", 2, "--master-addr", "n1"]
    nodes = cluster.add_nodes("n1", "n2")
    return [node.start(*meeting, "--nproc-per-node", 2 - i, *arguments) for i, node in enumerate(nodes)]
