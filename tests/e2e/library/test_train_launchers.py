"""One train binary, however its ranks are started."""

import pytest
from harness import IDISTRUN, TORCHRUN
from harness.library import mpiexec, mpirun, open_mpi
from training import TRAIN, result_of, write_idx

pytestmark = pytest.mark.torch


@pytest.fixture
def result_under(cluster):
    (node,) = cluster.add_nodes("n1")
    write_idx(cluster.folder / "data", train=240, test=50)
    options = ["--data", "data", "--model", "mlp", "--epochs", 1, "--batch_size", 24]

    def run(name, *command):
        return result_of(node.run(*command, *options, "--output", name, env={"OMP_NUM_THREADS": 1}))

    return run


def test_every_launcher_gives_the_same_result(result_under):
    expected = result_under("idistrun", IDISTRUN, "--nproc_per_node", 2, TRAIN)
    assert (expected.samples, expected.world_size) == (50, 2)
    assert result_under("torchrun", TORCHRUN, "--nproc_per_node", 2, "--no-python", TRAIN) == expected
    assert result_under("mpiexec", *mpiexec(2), TRAIN) == expected
    assert result_under("mpi", *mpiexec(2), TRAIN, "--backend", "mpi") == expected
    assert result_under("spawn", TRAIN, "--nproc_per_node", 2) == expected
    assert result_under("alone", TRAIN).world_size == 1


@pytest.mark.peers
def test_open_mpi_gives_the_same_result(result_under):
    expected = result_under("idistrun", IDISTRUN, "--nproc_per_node", 2, TRAIN)
    assert result_under("mpirun", *mpirun(open_mpi(), 2), TRAIN) == expected
