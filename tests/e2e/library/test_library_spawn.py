import signal

import pytest
from harness import IDISTRUN
from harness.library import SCENARIO, assert_one_job, column, reports

pytestmark = pytest.mark.torch


def test_one_main_spawns_twice_and_its_arguments_arrive_unchanged(local):
    echo = "-- 'a  b' \"c\"\n$HOME"
    process = local.run(SCENARIO, "spawn_twice", f"echo={echo}", env={"PATH": "/usr/bin:/bin"})
    assert sorted(column(reports(process), "size", "rank", "echo")) == [(1, 0, echo), (2, 0, echo), (2, 1, echo)]
    assert process.out.count("parent done") == 1
    assert not list(local.folder.glob("tmp/idist-spawn-*"))


@pytest.mark.parametrize(
    "meeting", [["master_addr=n1", "master_port=7000"], ["init_method=tcp://n1:7000"], ["init_method=file://meet"]]
)
def test_each_node_spawns_its_own_workers(cluster, meeting):
    arguments = [SCENARIO, "report", "nproc_per_node=2", "nnodes=2", *meeting]
    parents = [node.start(*arguments, f"node_rank={i}") for i, node in enumerate(cluster.add_nodes("n1", "n2"))]
    found = reports(*(parent.wait() for parent in parents))
    assert_one_job(found, 4)
    assert column(found, "host", "node_rank", "local_rank") == [("n1", 0, 0), ("n1", 0, 1), ("n2", 1, 0), ("n2", 1, 1)]


def test_one_call_spawns_on_several_hosts(login):
    found = reports(login.run(SCENARIO, "report", "nproc_per_node=2", "hosts=n[1-2]"))
    assert_one_job(found, 4)
    assert column(found, "host") == ["n1", "n1", "n2", "n2"]
    # No host shares this folder, through which the cause reaches the parent on one machine.
    failing = [SCENARIO, "fail", "by=exception", "nproc_per_node=1", "hosts=n1,n2"]
    failed = login.run(*failing, env={"TMPDIR": "/dev/shm"}, code=1)
    assert "loss is nan" in failed.err.partition("SpawnError: the spawned job ended with code 1: ")[2], failed
    assert "warning" not in failed.err


@pytest.mark.parametrize(
    ("by", "code", "told"), [("exception", 1, ": std::domain_error: loss is nan at step 310"), ("death", 137, "")]
)
def test_a_workers_failure_is_thrown_in_the_parent(local, by, code, told):
    process = local.run(SCENARIO, "fail", f"by={by}", "nproc_per_node=2", code=code)
    assert f"caught idist::SpawnError: the spawned job ended with code {code}{told}" in process.err


@pytest.mark.parametrize(
    ("number", "code"), [(signal.SIGTERM, 128 + signal.SIGTERM), (signal.SIGKILL, -signal.SIGKILL)]
)
def test_the_workers_end_with_their_parent(local, number, code):
    parent = local.start(SCENARIO, "fail", "by=stall", "nproc_per_node=1")
    parent.wait_for("ready")
    parent.signal(number)
    parent.wait(code)
    local.wait_until_empty()


def test_a_worker_of_a_launcher_may_not_spawn(local):
    job = local.run(IDISTRUN, SCENARIO, "report", "nproc_per_node=2", code=1)
    assert "leave nproc_per_node out" in job.err


def test_a_missing_launcher_is_named(local):
    process = local.run(SCENARIO, "report", "nproc_per_node=2", env={"IDIST_LAUNCHER": "absent"}, code=1)
    assert "IDIST_LAUNCHER is 'absent'" in process.err
