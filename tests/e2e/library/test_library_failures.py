"""Ranks that disagree, die, stall or throw."""

import json
import re
import signal

import pytest
from harness import IDISTRUN, TEST_BIN, TORCHRUN
from harness.library import SCENARIO, assert_one_job, launcher, mpiexec, reports, start_by_hand

pytestmark = pytest.mark.torch

# The calls of ranks 0-1, and that of rank 2.
DISAGREEMENTS = {
    "dtype": ("all_reduce(float32[4], sum)", "all_reduce(int32[4], sum)"),
    "reduction": ("all_reduce(float32[4], sum)", "all_reduce(float32[4], max)"),
    "process_group": ("all_reduce(float32[1], sum)", "all_reduce(int32[1], sum)"),
    "columns": ("all_gather(float32[*,2])", "all_gather(float32[*,4])"),
    "operation": ("all_gather(text)", "barrier()"),
    "count": ("finalize()", "barrier()"),
}


@pytest.fixture
def node(cluster):
    return cluster.add_nodes("n1")[0]


@pytest.fixture(params=["shm", "gloo"])
def on_backend(request):
    return {"IDIST_BACKEND": request.param}


def errors_by_case(process):
    return {report["on"]: report["error"] for report in reports(process.wait())}


def test_every_rank_hears_what_each_called(local, on_backend):
    cases = ",".join([*DISAGREEMENTS, "members", "unreceived"])
    for process in start_by_hand(local, 3, "disagree_in_turn", f"on={cases}", env=on_backend):
        errors = errors_by_case(process)
        for case, (most, last) in DISAGREEMENTS.items():
            assert errors[case] == (
                "the members of the world group (ranks 0-2) disagree on call #2:\n"
                f"  ranks 0-1 called {most}\n  rank 2 called {last}"
            )
        assert "rank 2 called new_group(1 ranks" in errors["members"]
        assert "1 sent and never received" in errors["unreceived"]


def test_the_rank_that_sees_a_disagreement_names_it_and_the_others_fail_too(local, on_backend):
    ranks = start_by_hand(local, 3, "disagree_in_turn", "on=broadcast,message,subgroup", env=on_backend)
    errors = [errors_by_case(process) for process in ranks]
    assert all(sorted(one) == ["broadcast", "message", "subgroup"] for one in errors)
    wording = {
        "gloo": "rank 0 sent int32 number\n  rank 2 expected float32 number",
        "shm": "ranks 0-1 called broadcast(int32 number, from rank 0)\n  rank 2 called broadcast(float32 number, from",
    }
    assert wording[on_backend["IDIST_BACKEND"]] in errors[2]["broadcast"]
    assert "tag 5:\n  rank 0 sent float32[4]\n  rank 2 expected int32[4]" in errors[2]["message"]
    assert "group 1 (ranks 0,2) disagree on call #1" in errors[2]["subgroup"]


def test_a_barrier_finds_a_disagreement_many_calls_back(local):
    job = local.run(
        IDISTRUN,
        "--nproc-per-node=2",
        SCENARIO,
        "disagree",
        "on=dtype",
        "backend=gloo",
        "later_calls=500",
        "then=barrier",
        code=1,
    )
    assert "went on" in job.out
    assert "on call #2:" in job.err


@pytest.mark.parametrize("env", [{"IDIST_BACKEND": "gloo", "IDIST_CHECK": 1}, {"IDIST_BACKEND": "shm"}])
def test_with_each_call_checked_nothing_is_sent(node, env):
    for process in start_by_hand(node, 2, "disagree", "on=size", env=env):
        assert "float32[4], sum)\n  rank 1 called all_reduce(float32[2], sum)" in process.wait(1).err
        assert "went on" not in process.out


@pytest.mark.parametrize(
    ("case", "calls"),
    [
        ("size", ["all_reduce(float32[4], sum)", "all_reduce(float32[2], sum)"]),
        ("future", ["finalize()", "all_reduce(float32[1], sum)"]),
    ],
)
def test_ranks_that_wait_for_each_other_hear_why_long_before_the_timeout(node, on_backend, case, calls):
    ranks = [
        process.wait(1)
        for process in start_by_hand(node, 2, "disagree", f"on={case}", "timeout=3600000", env=on_backend)
    ]
    caught = "".join(process.err.partition("caught idist::MismatchError")[2] for process in ranks)
    for rank, call in enumerate(calls):
        assert f"rank {rank} called {call}" in caught


def test_a_program_that_never_finalizes_is_checked_when_it_exits(node):
    assert_one_job(reports(*[process.wait() for process in start_by_hand(node, 2, "report_and_exit")]), 2)
    for process in start_by_hand(node, 2, "disagree_and_exit", "on=dtype", "backend=gloo"):
        assert "rank 1 called all_reduce(int32[4], sum)" in process.wait(1).err


def test_mpi_ranks_that_disagree_fail(local):
    assert_one_job(reports(local.run(*mpiexec(2), SCENARIO, "report_and_exit", "backend=mpi")), 2, "mpi")
    job = local.run(*mpiexec(2), SCENARIO, "disagree", "on=dtype", "backend=mpi", code=None)
    assert job.code != 0
    assert "rank 1 called all_reduce(int32[4], sum)" in job.err


@pytest.mark.parametrize(
    ("where", "named"),
    [
        ("subgroup", "all_reduce(float32[2], sum) #1 in group 1 (ranks 0-1) failed on rank 0"),
        ("process_group", "all_reduce(float32[1], sum) #2 in the world group (ranks 0-1) failed on rank 0"),
        ("recv", "recv(float32[1], from rank 1) in the world group (ranks 0-1) failed on rank 0"),
    ],
)
@pytest.mark.asan
def test_a_dead_peer_is_an_exception_that_names_operation_and_group(cluster, node, on_backend, where, named):
    record = cluster.folder / "error.json"
    env = on_backend | {"TORCHELASTIC_ERROR_FILE": record}
    survivor, victim = start_by_hand(node, 2, "fail", "by=death", f"in={where}", env=env)
    victim.wait(-signal.SIGKILL)
    assert f"caught idist::CommunicationError: {named}" in survivor.wait(1).err
    assert json.loads(record.read_text())["idist"] == {"version": 1, "communication": True}


@pytest.mark.parametrize("backend", ["shm", "gloo", "mpi"])
def test_a_timeout_is_an_exception_that_names_operation_and_group(local, backend):
    # The timeout also covers joining, for which a loaded machine needs seconds.
    job = local.run(
        *launcher(backend, 2), SCENARIO, "fail", "by=stall", f"backend={backend}", "timeout=10000", code=None
    )
    assert job.code != 0
    assert "CommunicationError: all_reduce(float32[2], sum) #2 in the world group (ranks 0-1) timed out" in job.err
    local.wait_until_empty()


@pytest.mark.parametrize("arguments", [["fail"], ["fail_without_parallel", "uncaught=1"]])
def test_an_exception_reaches_the_report_of_idistrun(local, arguments):
    job = local.run(IDISTRUN, "--nproc-per-node=3", SCENARIO, *arguments, "by=exception", code=None)
    assert job.code == (128 + signal.SIGABRT if "uncaught=1" in arguments else 1)
    verdict = job.err[job.err.index("idistrun: root cause:") :]
    assert verdict.startswith("idistrun: root cause: rank 2 ")
    assert "std::domain_error: loss is nan at step 310" in verdict


def start_stranded(node):
    meeting = {"WORLD_SIZE": 3, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 29500}
    ranks = [node.start(TEST_BIN / "stranded", env=meeting | {"RANK": rank}) for rank in range(3)]
    for process in ranks:
        process.wait_for("held up")
    return ranks


def test_a_rank_that_waits_for_its_gpu_ends_on_term_once_a_peer_is_gone(node):
    survivor, unsignalled, victim = start_stranded(node)
    victim.signal(signal.SIGKILL)
    survivor.signal(signal.SIGTERM)
    assert "rank 0 ends on SIGTERM without saving, because rank 2 is gone" in survivor.wait(-signal.SIGTERM).err
    assert unsignalled.code is None
    unsignalled.signal(signal.SIGTERM)
    unsignalled.wait(-signal.SIGTERM)


def test_it_still_gets_to_save_while_its_peers_live(cluster, node):
    ranks = start_stranded(node)
    ranks[0].signal(signal.SIGTERM)
    # By then its watch has looked for lost peers more than once.
    ranks[0].wait_for("held up", len(ranks[0].wait_for("held up")) + 4)
    cluster.write("go", "")
    for process in ranks:
        process.wait(75)


def test_an_exception_reaches_the_report_of_torchrun(node):
    job = node.run(TORCHRUN, "--nproc-per-node=2", "--no-python", SCENARIO, "fail", "by=exception", code=1)
    assert re.search(r"traceback *: std::domain_error: loss is nan at step 310", job.err)
