"""What only the shm backend promises. It runs the conformance suite and the failure tests too."""

import re
import signal

import pytest
from harness import BIN, IDISTRUN, TORCHRUN
from harness.library import CONFORMANCE, SCENARIO, assert_conforms, assert_one_job, mpiexec, reports, start_by_hand

pytestmark = pytest.mark.torch
BENCH = BIN / "idist-bench"


def start_on(nodes, *command, env=None):
    """Starts one rank on each entry of `nodes`, with no launcher."""
    job = {"WORLD_SIZE": len(nodes), "MASTER_ADDR": nodes[0].name, "MASTER_PORT": 29500, "OMP_NUM_THREADS": 1}
    return [node.start(*command, env=job | {"RANK": rank} | (env or {})) for rank, node in enumerate(nodes)]


@pytest.mark.asan
def test_unequal_interleaved_nodes_conform(cluster):
    n1, n2, n3 = cluster.add_nodes("n1", "n2", "n3")
    ranks = [process.wait() for process in start_on([n1, n2, n3, n2], CONFORMANCE, "shm")]
    assert_conforms("".join(process.out for process in ranks), "shm", 4)


@pytest.mark.asan
def test_ranks_that_disagree_across_nodes_all_throw_at_that_call(cluster):
    n1, n2 = cluster.add_nodes("n1", "n2")
    for process in start_on([n1, n2, n2], SCENARIO, "disagree", "on=size"):
        assert "ranks 0-1 called all_reduce(float32[4], sum)\n  rank 2 called" in process.wait(1).err
        assert "went on" not in process.out


@pytest.mark.asan
def test_a_disagreement_that_nobody_waits_for_fails_the_next_call(local):
    job = local.run(IDISTRUN, "-np", 2, SCENARIO, "disagree", "on=dropped", "then=barrier", code=1)
    assert "disagree on a call before #3:\n  rank 0 called all_reduce(float32[4], sum)" in job.err


@pytest.mark.parametrize("names", [["n1"] * 3, ["n1", "n2", "n3", "n4", "n4"]], ids=["one node", "four nodes"])
@pytest.mark.asan
def test_a_rank_killed_amid_collectives_fails_the_others_and_leaves_nothing(cluster, names):
    nodes = {node.name: node for node in cluster.add_nodes(*sorted(set(names)))}
    *survivors, victim = start_on([nodes[name] for name in names], SCENARIO, "reduce_for_ever")
    victim.wait_for("reducing")
    # The victim's forked child lives on until the test ends it, and holds copies of all its descriptors.
    victim.signal(signal.SIGKILL)
    for process in survivors:
        assert "caught idist::CommunicationError: all_reduce(float32[100000], sum)" in process.wait(1).err
        assert f"lost rank {len(names) - 1}, which ended or left" in process.err
    (cluster.folder / "go").touch()
    victim.wait(-signal.SIGKILL)
    assert {node.run("ls", "-A", "/dev/shm").out for node in nodes.values()} == {""}


@pytest.mark.parametrize("how", ["late", "frozen", "cut off"])
def test_a_silent_rank_is_named_on_every_node(cluster, how):
    nodes = cluster.add_nodes("n1", "n2", "n3", "n4")
    scenario = ["fail", "by=stall"] if how == "late" else ["reduce_for_ever"]
    # The timeout also covers joining, for which a loaded machine needs seconds.
    *others, silent = start_on(nodes, SCENARIO, *scenario, "timeout=12000")
    silent.wait_for("ready|reducing")
    if how == "frozen":
        silent.signal(signal.SIGSTOP)
    if how == "cut off":
        nodes[-1].cut_off()
    for process in others:
        assert re.search(
            r"timed out on rank \d: shm timed out after 12000 ms of waiting for rank 3\n", process.wait(1).err
        )
    cluster.kill_all()


def test_a_message_from_a_dead_rank_on_another_node_fails_at_once(cluster):
    survivor, victim = start_on(cluster.add_nodes("n1", "n2"), SCENARIO, "fail", "by=death", "in=recv")
    victim.wait(-signal.SIGKILL)
    assert "failed on rank 0: shm lost rank 1, which ended or left" in survivor.wait(1).err


def test_nodes_with_only_ipv6_exchange_data(cluster):
    nodes = cluster.add_nodes("n1", "n2", ipv4=False, ipv6=True)
    assert_one_job(reports(*[process.wait() for process in start_on(nodes, SCENARIO, "report")]), 2)


def test_auto_gives_way_to_a_rank_that_asks_for_gloo_and_shm_does_not(cluster):
    (node,) = cluster.add_nodes("n1")

    def start(*backends):
        job = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 29500}
        return [
            node.start(SCENARIO, "report", f"backend={one}", env=job | {"RANK": n}) for n, one in enumerate(backends)
        ]

    assert_one_job(reports(*[process.wait() for process in start("auto", "gloo")]), 2, "gloo")
    for process in start("shm", "gloo"):
        assert "rank 0 has backend shm, but rank 1 has gloo" in process.wait(1).err


def test_where_memory_cannot_be_shared_auto_says_so_and_shm_is_an_error(local):
    limited = [IDISTRUN, "--nproc-per-node=2", "prlimit", "--fsize=65536", SCENARIO, "report"]
    job = local.run(*limited)
    assert_one_job(reports(job), 2, "gloo")
    assert job.err.count("(ranks 0-1) uses gloo, because rank 0 cannot share memory") == 1
    assert re.search(r"cannot use backend 'shm': .*ulimit -f", local.run(*limited, "backend=shm", code=1).err)


def test_it_needs_no_dev_shm(cluster):
    (node,) = cluster.add_nodes("n1")
    node.namespaces.configure("mount -t tmpfs -o ro,size=4k small /dev/shm")
    assert_one_job(reports(*[process.wait() for process in start_by_hand(node, 2, "report")]), 2)


@pytest.mark.parametrize(
    ("launcher", "arguments", "sizes"),
    [
        (lambda: [IDISTRUN, "-np", 3], "all_reduce --backend shm --sizes 8,4K,1M --shared", [8, 4096, 1 << 20]),
        (lambda: [IDISTRUN, "-np", 3], "reduce_scatter --sizes 8,100000", [8, 100000]),
        (lambda: [TORCHRUN, "--nproc-per-node=2", "--no-python"], "all_gather --backend gloo --sizes 64", [64]),
        (lambda: mpiexec(2), "broadcast --backend mpi --sizes 64", [64]),
        *(
            (lambda: [IDISTRUN, "-np", 3], f"{name} --sizes 8,100000", [8, 100000])
            for name in ("reduce", "gather", "scatter", "all_to_all", "ping_pong")
        ),
        (lambda: [], "barrier", [0]),
        (lambda: [IDISTRUN, "-np", 2], "ddp_step", [4 * 669_706]),
    ],
)
def test_idist_bench_prints_a_line_for_each_size(cluster, launcher, arguments, sizes):
    job = cluster.add_nodes("n1")[0].run(*launcher(), BENCH, *arguments.split(), "--seconds", 0)
    rows = [line.split() for line in job.out.splitlines()]
    assert [int(row[0]) for row in rows] == sizes
    assert all(0 < float(row[2]) <= float(row[1]) <= float(row[3]) for row in rows)


def test_idist_bench_finds_a_wrong_result(local):
    # Rank 1 makes the same calls, but its first all_reduce adds the wrong numbers.
    script = f'[ $RANK = 1 ] && exec "{SCENARIO}" spoil; exec "{BENCH}" all_reduce --sizes 8'
    assert "wrong result on rank 0: element 0 of 2" in local.run(IDISTRUN, "-np", 2, "sh", "-c", script, code=1).err


@pytest.mark.parametrize(
    "arguments", ["all_reduce --sizes 8,lots", "all_reduce --sizes -8", "sum", "ddp_step --shared"]
)
def test_idist_bench_refuses_bad_arguments(local, arguments):
    assert arguments.split()[-1].split(",")[-1] in local.run(BENCH, *arguments.split(), code=2).err
