"""What the tests of installing share: building as a user would, and running the result away from the checkout."""

import os
import shutil
import subprocess
from pathlib import Path

from training import fashion_mnist, result_of

from .jobs import wait_all
from .sandbox import BUILD, PYTHON, ROOT

ENVIRONMENT = PYTHON.parents[1]
OUTSIDE = ROOT / "tests" / "outside"
# Neither the build's programs nor the Python of the tests.
BARE = {"PATH": "/usr/bin:/bin"}


def call(*argv, env=None, succeeds=True):
    """Runs a tool with the caller's variables, for as long as it takes, and returns its output."""
    variables = os.environ | {name: str(value) for name, value in (env or {}).items()}
    done = subprocess.run(list(map(str, argv)), env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    output = done.stdout.decode(errors="replace")
    assert (done.returncode == 0) == succeeds, f"{argv} -> {done.returncode}\n{output[-6000:]}"
    return output


def install(build, folder, cmake="cmake"):
    """Installs into one place and moves the result to another."""
    call(cmake, "--install", build, "--prefix", folder / "first")
    return Path(shutil.move(folder / "first", folder / "prefix"))


def make_venv(folder):
    """Returns the command that installs into it."""
    call(PYTHON, "-m", "venv", "--without-pip", folder)
    return [PYTHON, "-m", "pip", "--python", folder / "bin" / "python", "install"]


def nodes_without(cluster, *folders):
    """Two nodes on which the build folder, the sources and these folders are empty."""
    nodes = cluster.add_nodes("n1", "n2")
    for node in nodes:
        hidden = [BUILD, ROOT / "apps", ROOT / "launcher", ROOT / "runtime", *folders]
        node.namespaces.configure('for folder; do mount -t tmpfs hidden "$folder"; done', *hidden)
    return nodes


def assert_main_job(nodes, idistrun, train):
    command = [idistrun, "--nnodes", 2, "--nproc_per_node", 1, "--master_addr", "n1", train, "--dataset"]
    command += ["fashion-mnist", "--data", fashion_mnist(), "--model", "mlp", "--epochs", 1, "--output", "out"]
    result = result_of(wait_all([node.start(*command, env=BARE | {"OMP_NUM_THREADS": 1}) for node in nodes])[0])
    assert (result.world_size, result.samples) == (2, 10000) and result.accuracy > 0.75


def assert_spawns(node, outside, env=BARE):
    assert "2 ranks sum to 3\n" in node.run(outside, env=env).err


def assert_own_python(node, venv):
    script = venv.parent / "prefix.py"
    script.write_text("import sys, idistrun; print(sys.prefix)")
    assert node.run(venv / "bin" / "idistrun", "--nproc-per-node", 2, script, env=BARE).out == f"{venv}\n" * 2
