import os
from pathlib import Path

import pytest
from harness import IDISTRUN, Cluster, Sandbox
from harness.devices import GPUS
from harness.slurm import Slurm
from harness.sshd import Sshd


@pytest.fixture
def local(tmp_path, request):
    """This machine, with tmp_path as the working folder. Fails the test if it leaves a process behind."""
    with Sandbox(tmp_path) as sandbox:
        yield sandbox
        if fixtures := os.environ.get("IDIST_TEST_FIXTURES"):
            sandbox.save_output(Path(fixtures, request.path.stem, request.node.name))


@pytest.fixture
def cluster(tmp_path):
    """Nodes made of namespaces, cut off from the real network. Fails the test if it leaves a process behind."""
    if reason := Cluster.why_unavailable():
        pytest.skip(reason)
    with Cluster(tmp_path) as made:
        yield made


@pytest.fixture
def login(cluster):
    """A node from which ssh reaches n1 and n2."""
    cluster.add_nodes("login", "n1", "n2")
    with Sshd(cluster) as servers:
        yield cluster.nodes[0]
        servers.wait_until_idle()


@pytest.fixture(params=["ssh", "srun"])
def launch(request, cluster):
    """The words that start one worker on each of n1 and n2, from the first of the cluster's nodes."""
    if request.param == "ssh":
        request.getfixturevalue("login")
        yield [IDISTRUN, "-H", "n1,n2"]
        return
    cluster.add_nodes("login", "n1", "n2")
    with Slurm(cluster):
        yield ["salloc", "--quiet", "--nodes=2", "--nodelist=n1,n2", IDISTRUN, "--nnodes", 2]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not GPUS:
        pytest.skip("needs a GPU, and runs through scripts/test-gpu")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and os.environ.get("CI") and not item.get_closest_marker("gpu"):
        report.outcome = "failed"
        report.longrepr = f"only GPU tests may skip in CI: {report.longrepr}"
    return report
