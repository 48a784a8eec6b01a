"""Jobs that meet through a real etcd or a shared file."""

import contextlib
import json
import os
import shutil
import signal

import pytest
from harness import IDISTRUN
from harness.etcd import Etcd
from harness.jobs import SAMPLES, UNTIL_GO, agent_of, lines_of, sh, wait_all

ETCD = "--rdzv-backend etcd-v2 --rdzv-endpoint keeper"
FILE = "--rdzv-backend c10d --rdzv-conf store_type=file --rdzv-endpoint meet"
PLACE = sh("echo $RANK/$WORLD_SIZE $TORCHELASTIC_RUN_ID")
LINGER = sh(f"echo generation $IDIST_GENERATION rank $RANK/$WORLD_SIZE; {UNTIL_GO}")


@pytest.fixture
def nodes(cluster):
    if reason := Etcd.why_unavailable():
        pytest.skip(reason)
    return cluster.add_nodes("keeper", "n1", "n2")[1:]


@pytest.fixture
def etcd(cluster, nodes):
    with Etcd(cluster.nodes[:1]) as server:
        yield server


@pytest.fixture(params=[ETCD, FILE], ids=["etcd", "file"])
def registry(request, cluster, nodes):
    with Etcd(cluster.nodes[:1]) if request.param == ETCD else contextlib.nullcontext():
        yield request.param


def start(nodes, options, command):
    return [node.start(IDISTRUN, *options.split(), *command, env={"IDIST_SECRET": "s"}) for node in nodes]


def coordinator_first(launchers):
    for launcher in launchers:
        launcher.wait_for("^generation 0")
    return sorted(launchers, key=lambda launcher: "rank 0/" not in launcher.out)


def test_torchruns_command_lines_run_side_by_side_and_again(nodes, etcd):
    lines = {
        "a": "--rdzv_backend=etcd --rdzv_endpoint=keeper:2379 --rdzv_conf=timeout=300,etcd_prefix=/mine",
        "b": ETCD,
        "c": ETCD,
        "d": FILE,
        "e": "--rdzv-endpoint file://meet",
    }
    for _ in range(2):
        jobs = {name: start(nodes, f"--nnodes 2 --rdzv-id {name} {line}", PLACE) for name, line in lines.items()}
        for name, launchers in jobs.items():
            assert lines_of(wait_all(launchers)) == [f"0/2 {name}", f"1/2 {name}"]
            assert [launcher.err_without_reminders for launcher in launchers] == ["", ""]


def test_two_nodes_survive_losing_the_coordinator_which_may_then_come_back(cluster, nodes, registry):
    options = f"--nnodes 1:2 {registry}"
    launchers = start(nodes, options, LINGER)
    coordinator, survivor = coordinator_first(launchers)
    os.kill(agent_of(coordinator), signal.SIGKILL)
    coordinator.wait(125)
    survivor.wait_for("^generation 1 rank 0/1")
    (again,) = start([nodes[launchers.index(coordinator)]], options, LINGER)
    again.wait_for("^generation 2 rank 1/2")
    cluster.write("go", "")
    wait_all([survivor, again])


def test_a_coordinator_that_is_cut_off_stops_before_its_successor_starts(cluster, nodes, etcd):
    # A worker of an older generation that still ran would keep the lock.
    worker = sh(f"exec 9>lock; [ $RANK != 0 ] || flock -n 9 || exit 9; {LINGER[-1]}")
    launchers = start(nodes, f"--nnodes 1:2 --node-timeout 3 {ETCD}", worker)
    coordinator, survivor = coordinator_first(launchers)
    nodes[launchers.index(coordinator)].cut_off()
    survivor.wait_for("^generation 1 rank 0/1")
    cluster.write("go", "")
    survivor.wait()
    nodes[launchers.index(coordinator)].reconnect()
    assert "the job has ended without this node" in coordinator.wait(125).err


def test_the_entry_of_a_killed_job_does_not_hold_up_the_next(cluster, nodes, registry):
    launchers = coordinator_first(start(nodes, f"--nnodes 2 {registry}", LINGER))
    for launcher in launchers:
        os.kill(agent_of(launcher), signal.SIGSTOP)
    for launcher in launchers:
        os.kill(agent_of(launcher), signal.SIGKILL)
    wait_all(launchers, 125)
    again = start(nodes, f"--nnodes 2 --start-timeout 50 {registry}", sh("echo $RANK $IDIST_GENERATION"))
    assert lines_of(wait_all(again)) == ["0 0", "1 0"]


def test_the_released_entry_of_a_killed_elastic_job_is_taken_over(cluster):
    (node,) = cluster.add_nodes("n1")
    path = shutil.copy(SAMPLES / "registry-v1-running", cluster.folder / "meet")
    again = start([node, node], f"--nnodes 2:2 --node-timeout 10 {FILE}", sh("echo $RANK $IDIST_GENERATION"))
    assert lines_of(wait_all(again)) == ["0 0", "1 0"]
    entry = json.loads(path.read_text().partition("\n")[2])
    assert (entry["protocol"], entry["job"]) == (2, "54deb2e2f47a70c986d610cfcebde8b2") and entry["epoch"] > 1


def test_etcd_may_be_down_at_the_start_and_briefly_in_between(cluster, nodes, etcd):
    keeper = cluster.nodes[0]
    etcd.kill(keeper)
    launchers = start(nodes, f"--nnodes 1:2 {ETCD}", LINGER)
    launchers[0].wait_for("etcd at keeper:2379: Connection refused; giving up in")
    etcd.start(keeper)
    coordinator, other = coordinator_first(launchers)
    etcd.kill(keeper)
    etcd.start(keeper)
    # Only a coordinator that has found etcd again can start this generation.
    other.signal(signal.SIGTERM)
    other.wait(143)
    coordinator.wait_for("^generation 1 rank 0/1")
    cluster.write("go", "")
    assert "no longer the coordinator" not in coordinator.wait().err


def test_a_hopeless_registry_ends_the_launcher_at_once(cluster, nodes):
    cluster.write("meet", "my notes\n")
    (launcher,) = start(nodes[:1], f"--nnodes 2 {FILE}", PLACE)
    assert "meet is not a rendezvous file of idistrun" in launcher.wait(125).err
