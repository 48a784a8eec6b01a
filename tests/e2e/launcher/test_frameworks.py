"""Unmodified scripts on real training frameworks. `scripts/test-frameworks` installs those that CI lacks."""

import pytest
from harness import PYTHON
from harness.frameworks import frameworks_python
from harness.jobs import WORKERS, lines_of, start_job, wait_all

pytestmark = pytest.mark.torch
extra = pytest.mark.peers


@pytest.mark.parametrize("nnodes", [1, 2])
@pytest.mark.parametrize(
    "framework", ["ignite", pytest.param("lightning", marks=extra), pytest.param("accelerate", marks=extra)]
)
def test_ranks_that_start_apart_end_with_the_same_model(cluster, framework, nnodes):
    python = PYTHON if framework == "ignite" else frameworks_python()
    nodes = cluster.add_nodes(*["n1", "n2"][:nnodes])
    script = WORKERS / f"with_{framework}.py"
    launchers = wait_all(start_job(nodes, "--nproc-per-node", 2 // nnodes, script, env={"PYTHON_EXEC": python}))
    results = [line.split()[1:] for line in lines_of(launchers) if line.startswith("result")]
    assert results == [["0", "2", results[0][2]], ["1", "2", results[0][2]]]
