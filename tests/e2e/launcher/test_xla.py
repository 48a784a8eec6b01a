"""torch_xla on its CPU device, which `scripts/test-xla` installs.

That device's runtime is confined to one process, so each worker is an XLA world of one. These tests show start-up and
the shared store, but no collective between workers, and nothing about TPUs.
"""

import pytest
from harness import IDISTRUN
from harness.jobs import WORKERS, start_job, wait_all
from harness.library import column, reports
from training import TOOLS

pytestmark = [pytest.mark.peers, pytest.mark.torch]

PREFIX = TOOLS / "xla"
PYTHON = PREFIX / "bin" / "python"
SCRIPT = WORKERS / "with_xla.py"
# The wheel needs libpython, and does not know where a conda environment keeps it.
VARIABLES = {"PJRT_DEVICE": "CPU", "PYTHON_EXEC": PYTHON, "LD_LIBRARY_PATH": PREFIX / "lib"}


@pytest.fixture(autouse=True)
def installed():
    if not PYTHON.exists():
        pytest.skip("run scripts/test-xla")


def assert_computed_in_place(found, indexes):
    totals = [8 * (index + 1) ** 2 for index in indexes]
    assert column(found, "index", "spawned", "device", "compiled", "totals", "xla_size") == [
        (index, False, "xla:0", True, totals, 1) for index in indexes
    ]


@pytest.mark.parametrize("workers", [1, 2])
def test_workers_compute_on_the_device_and_spawn_nothing(cluster, workers):
    (node,) = cluster.add_nodes("n1")
    job = node.run(IDISTRUN, "--nproc-per-node", workers, SCRIPT, env=VARIABLES)
    assert_computed_in_place(reports(job), range(workers))


def test_workers_on_two_nodes_share_the_launchers_store(cluster):
    launchers = wait_all(start_job(cluster.add_nodes("n1", "n2"), SCRIPT, env=VARIABLES))
    assert_computed_in_place(reports(*launchers), [0, 0])


def test_with_no_launcher_the_same_script_does_spawn(cluster):
    (node,) = cluster.add_nodes("n1")
    assert column(reports(node.run(PYTHON, SCRIPT, env=VARIABLES)), "spawned") == [True]
    cluster.wait_until_empty()
