"""The library beside other people's programs: Python ranks, and Open MPI's launcher."""

import pytest
from harness import IDISTRUN, PYTHON
from harness.library import SCENARIO, assert_one_job, column, mpiexec, mpirun, open_mpi, reports

pytestmark = pytest.mark.torch

# The counterpart of with_python in tests/conformance/scenarios.cpp.
PYTHON_PEER = """
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    rank = dist.get_rank()
    own = rank + 1.0

    def after(call, values, *arguments, dtype=None, **options):
        tensor = torch.tensor(values, dtype=dtype)
        call(tensor, *arguments, **options)
        return tensor.tolist()

    assert after(dist.all_reduce, [own, 10]) == [3, 20]
    assert after(dist.all_reduce, [rank], dist.ReduceOp.MAX) == [1]
    assert after(dist.broadcast, [own], 1) == [2]
    assert after(dist.broadcast, [0.1 * own], 0, dtype=torch.float64) == [0.1]
    pieces = [torch.zeros(1), torch.zeros(1)]
    dist.all_gather(pieces, torch.tensor([own]))
    assert torch.cat(pieces).tolist() == [1, 2]
    pieces = [torch.zeros(1), torch.zeros(1)]
    dist.gather(torch.tensor([own]), pieces if rank == 0 else None)
    assert torch.cat(pieces).tolist() == ([1, 2] if rank == 0 else [0, 0])
    assert after(dist.scatter, [0.0], [torch.tensor([5.0]), torch.tensor([6.0])] if rank == 0 else None) == [4 + own]
    assert after(dist.all_to_all_single, [0.0, 0.0], torch.tensor([own, 10 * own])) == [[1, 2], [10, 20]][rank]
    sending = dist.isend(torch.tensor([own]), 1 - rank, tag=3)
    assert after(dist.recv, [0.0], 1 - rank, tag=3) == [3 - own]
    sending.wait()
    dist.barrier()
    assert after(dist.all_reduce, [own], group=dist.new_group([0, 1])) == [3]
    dist.destroy_process_group()
    print("Python done")
"""


def test_a_python_rank_and_a_cpp_rank_share_a_group_under_idistrun(local):
    choose = 'if [ "$RANK" = 0 ]; then exec "$1" with_python; else exec "$2" "$3"; fi'
    peer = local.write("peer.py", PYTHON_PEER)
    job = local.run(IDISTRUN, "--nproc-per-node=2", "sh", "-c", choose, "sh", SCENARIO, PYTHON, peer)
    assert {"C++ done", "Python done"} <= set(job.out.splitlines())


def test_a_python_rank_0_serves_the_store_to_a_cpp_rank(cluster):
    n1, n2 = cluster.add_nodes("n1", "n2")
    env = {"WORLD_SIZE": 2, "MASTER_ADDR": "n1", "MASTER_PORT": 7000}
    python = n1.start(PYTHON, cluster.write("peer.py", PYTHON_PEER), env=env | {"RANK": 0})
    assert "C++ done" in n2.run(SCENARIO, "with_python", env=env | {"RANK": 1}).out
    assert "Python done" in python.wait().out


@pytest.mark.peers
def test_open_mpi_starts_a_build_with_any_mpi(local):
    found = reports(local.run(*mpirun(open_mpi(), 3), SCENARIO, "join", "rounds=2"))[::2]
    assert_one_job(found, 3)
    assert sorted(column(found, "local_rank")) == [0, 1, 2]


@pytest.mark.peers
def test_open_mpi_across_nodes(cluster):
    n1, _ = cluster.add_nodes("n1", "n2")
    agent = ["--mca", "plm_rsh_agent", cluster.remote_shell()]
    job = n1.run(*mpirun(open_mpi(), 3), *agent, "--host", "n1,n2", "--map-by", "node", SCENARIO, "report")
    assert_one_job(reports(job), 3)
    assert column(reports(job), "host", "node_rank", "local_size") == [("n1", 0, 2), ("n2", 1, 1), ("n1", 0, 2)]
    assert not list(cluster.folder.glob(".idist-*"))


@pytest.mark.peers
def test_the_mpi_backend_refuses_the_launcher_of_the_other_mpi(local):
    other = PYTHON.with_name("mpiexec") if "--oversubscribe" in mpiexec(2) else open_mpi()
    job = local.run(*mpirun(other, 2), SCENARIO, "report", "backend=mpi", code=None)
    assert job.code != 0
    assert "cannot use backend 'mpi'" in job.err
