"""Runs one fault under one launcher, on two nodes, and reads whom each node blames."""

import os
import re
import subprocess
import time
from typing import NamedTuple

from harness import IDISTRUN, PYTHON, ROOT, TEST_BIN, TORCHRUN, library

# The shm backend is compiled once, for all trials.
PACKAGE = library.PACKAGE | {"IDIST_CACHE_DIR": os.environ.get("IDIST_CACHE_DIR", TEST_BIN / "python-cache")}
GROUP_TIMEOUT_S = 20
HANG_TIMEOUT_S = 8
ROOT_CAUSE = {
    "idistrun": r"^idistrun: root cause: rank (\d+)",
    "torchrun": r"^Root Cause \(first observed failure\):\n(?:.*\n)*? +rank +: (\d+)",
}


class Outcome(NamedTuple):
    blamed: list[int | None]  # by each node
    errors: list[str]  # each node's stderr


def build_shm_backend():
    variables = os.environ | {name: str(value) for name, value in PACKAGE.items()}
    subprocess.run([PYTHON, "-m", "idistrun.torch"], env=variables, check=True, stdout=subprocess.DEVNULL)


def start(cluster, launcher, fault, group_timeout=600):
    is_python = fault.language == "Python"
    program = [ROOT / "tests" / "blame" / "faulty.py"] if is_python else ["--no-python", TEST_BIN / "faulty"]
    command = [IDISTRUN if launcher == "idistrun" else TORCHRUN, "--nnodes=2", "--master-addr=n1"]
    # Each node has its own /dev/shm. A DataLoader's sockets need a folder with a short name.
    variables = PACKAGE | {"GROUP_TIMEOUT": group_timeout, "TMPDIR": "/dev/shm"}
    if launcher == "idistrun" and fault.kind == "hang":
        command += [f"--hang-timeout={HANG_TIMEOUT_S}", "--shutdown-timeout=2"]
    if launcher == "torchrun":
        # As its manual advises, so that it can order the errors by time.
        variables["RECORD_ERRORS"] = 1
    no_cores = ["sh", "-c", 'ulimit -c 0; exec "$@"', "sh"]
    return [
        node.start(
            *no_cores,
            *command,
            f"--node-rank={index}",
            f"--nproc-per-node={2 - index}",
            *program,
            fault.name,
            fault.culprit,
            env=variables,
        )
        for index, node in enumerate(cluster.add_nodes("n1", "n2"))
    ]


def run(cluster, launcher, fault, limit_s):
    """A launcher that is still running at the limit is killed, and has blamed nobody."""
    job = start(cluster, launcher, fault, GROUP_TIMEOUT_S)
    deadline = time.monotonic() + limit_s
    while any(node.code is None for node in job) and time.monotonic() < deadline:
        time.sleep(0.1)
    cluster.kill_all()
    errors = [node.wait(None).err for node in job]
    causes = [re.search(ROOT_CAUSE[launcher], text, re.MULTILINE) for text in errors]
    return Outcome([int(cause[1]) if cause else None for cause in causes], errors)
