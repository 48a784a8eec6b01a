"""idist-load, which the benchmarks of scale rest on, against a real launcher."""

import os
import signal
import socket
import subprocess

import pytest
from harness import IDISTRUN, TEST_BIN
from harness.jobs import UNTIL_GO, agent_of, read_events, sh
from harness.process import TIMEOUT

LOAD = TEST_BIN / "idist-load"


@pytest.mark.parametrize(
    ("nnodes", "steps", "sizes"),
    [("40", ["join 39", "fail"], [40, 40]), ("2:40", ["join 39", "fail", "leave 20", "join 20"], [40, 40, 20, 40])],
)
def test_a_crowd_of_agents_takes_a_real_coordinator_through_each_step(cluster, nnodes, steps, sizes):
    (node,) = cluster.add_nodes("n1")
    line = ["--nnodes", nnodes, "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1", "--max-restarts=1", *sh(UNTIL_GO)]
    coordinator = node.start(IDISTRUN, "--events", "events", *line)
    crowd = node.start(LOAD, "agents", *line, stdin=subprocess.PIPE)
    crowd.popen.stdin.write("".join(f"{step}\n" for step in steps).encode())
    crowd.wait_for(r"^\w+ [\d.]+$", len(steps))
    cluster.write("go", "")
    crowd.popen.stdin.close()
    crowd.wait()
    coordinator.wait()
    generations = read_events(cluster.folder / "events", "generation")
    # The job may regroup once more for those that are heard to leave later.
    assert [event["nodes"] for event in generations if event["nodes"] in sizes] == sizes
    assert generations[-1]["restarts"] == 1


def test_a_crowd_of_agents_outlives_its_coordinator(cluster):
    (node,) = cluster.add_nodes("n1")
    line = ["--nnodes=2:40", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1", "--max-restarts=1", *sh(UNTIL_GO)]
    coordinator = node.start(IDISTRUN, *line)
    crowd = node.start(LOAD, "agents", *line, stdin=subprocess.PIPE)
    # The agents run only during a step. By the end of the second, the voters among them know that they are.
    crowd.popen.stdin.write(b"join 39\nfail\n")
    crowd.wait_for("^fail ")
    os.kill(agent_of(coordinator), signal.SIGKILL)
    coordinator.wait(125)
    crowd.popen.stdin.write(b"outlive\n")
    crowd.popen.stdin.close()
    assert [line.split()[0] for line in crowd.wait().out.splitlines()] == ["join", "fail", "outlive", "succeed"]


def test_store_clients_meet_although_the_launcher_began_with_few_descriptors(local):
    clients = sh(f'ulimit -Sn; exec "{LOAD}" store $MASTER_PORT 300')
    assert local.run("prlimit", "--nofile=64:", IDISTRUN, *clients).out.startswith("64\nstore ")


def test_store_clients_notice_a_wrong_answer(local):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(TIMEOUT)
        clients = local.start(LOAD, "store", server.getsockname()[1], 1)
        with server.accept()[0] as line:
            line.sendall(b"pong")
            assert "wrong answer" in clients.wait(1).err
