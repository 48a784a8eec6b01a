"""Nodes find each other, or say why they do not."""

import hmac
import re
import socket
import struct

import pytest
from harness import IDISTRUN, PYTHON, wait_until
from harness.jobs import UNTIL_GO, WORKERS, agent_of, lines_of, read_events, sh, start_job, status_of, wait_all
from harness.process import TIMEOUT

ALL_REDUCE = WORKERS / "all_reduce.py"
WHO = sh("echo $RANK/$WORLD_SIZE node $GROUP_RANK/$GROUP_WORLD_SIZE $(hostname)")
SUMS = ["rank 0 of 2 has 3", "rank 1 of 2 has 3"]


def start_and_wait_for_listener(node, *arguments, **options):
    launcher = node.start(IDISTRUN, "--verbose", "--master-addr", node.name, *arguments, **options)
    launcher.wait_for(f"{node.name} joined")
    return launcher


@pytest.mark.torch
@pytest.mark.parametrize("own_name", ["127.0.1.1", None])
def test_python_all_reduce_needs_no_usable_own_host_name(cluster, own_name):
    n1, n2 = cluster.add_nodes("n1", "n2")
    for node, other in [(n1, n2), (n2, n1)]:
        node.set_hosts(f"{other.ipv4} {other.name}", *([f"{own_name} {node.name}"] if own_name else []))
    assert lines_of(wait_all(start_job([n1, n2], ALL_REDUCE))) == SUMS


@pytest.mark.torch
def test_nodes_with_ipv6_only(cluster):
    nodes = cluster.add_nodes("n1", "n2", ipv4=False, ipv6=True)
    meeting = ["--nnodes", 2, "--rdzv-backend", "c10d", "--rdzv-endpoint", f"[{nodes[0].ipv6}]:1234"]
    assert lines_of(wait_all([node.start(IDISTRUN, *meeting, ALL_REDUCE) for node in nodes])) == SUMS


@pytest.mark.torch
def test_a_name_that_resolves_to_different_families(cluster):
    n1, n2, n3 = cluster.add_nodes("n1", "n2", "n3", ipv6=True)
    n2.set_hosts(f"{n1.ipv6} n1")
    n3.set_hosts(f"{n1.ipv4} n1")
    assert lines_of(wait_all(start_job([n1, n2, n3], ALL_REDUCE))) == [f"rank {r} of 3 has 6" for r in range(3)]


@pytest.mark.torch
def test_rank_0_can_serve_the_store_on_the_jobs_port(cluster):
    n1, n2 = cluster.add_nodes("n1", "n2")
    common = ["--nnodes", 2, "--master-addr", "n1", "--store", "rank0"]
    script = sh(f"echo $MASTER_ADDR:$MASTER_PORT $TORCHELASTIC_USE_AGENT_STORE; python {ALL_REDUCE}")
    launchers = [n1.start(IDISTRUN, *common, "--node-rank", 1, *script), n2.start(IDISTRUN, *common, *script)]
    assert lines_of(wait_all(launchers)) == [f"{n2.ipv4}:29500 False"] * 2 + SUMS


def test_ten_one_node_jobs_at_once_stay_apart_and_on_loopback(cluster):
    (node,) = cluster.add_nodes("n1")
    node.set_hosts()
    script = sh(f"echo $MASTER_ADDR:$MASTER_PORT $GLOO_SOCKET_IFNAME; {UNTIL_GO}")
    launchers = [node.start(IDISTRUN, *script) for _ in range(10)]
    endpoints = {launcher.wait_for(r"^(127\.0\.0\.1:\d+) lo$")[0] for launcher in launchers}
    listening = {line.split()[3] for line in node.run("ss", "-Hltn").out.splitlines()}
    assert len(endpoints) == 10 and listening == endpoints
    cluster.write("go", "")
    assert [launcher.err for launcher in wait_all(launchers)] == [""] * 10


def test_the_job_uses_its_one_port_and_the_interface_that_worked(cluster):
    nodes = cluster.add_nodes("n1", "n2")
    script = sh(f"echo $MASTER_ADDR $MASTER_PORT $GLOO_SOCKET_IFNAME ${{NCCL_SOCKET_IFNAME-unset}}; {UNTIL_GO}")
    environment = {"MASTER_ADDR": "n1", "MASTER_PORT": 4321}
    launchers = [node.start(IDISTRUN, "--nnodes", 2, *script, env=environment) for node in nodes]
    for launcher in launchers:
        launcher.wait_for("^n1 4321 eth0 unset$")
    assert [re.findall(r":(\d+) ", node.run("ss", "-Hltun", "not src 127.0.0.1").out) for node in nodes] == [
        ["4321"],
        [],
    ]
    cluster.write("go", "")
    wait_all(launchers)


def test_the_users_choice_of_interface_wins(local):
    show = sh("echo $GLOO_SOCKET_IFNAME ${NCCL_SOCKET_IFNAME-unset}")
    assert local.run(IDISTRUN, *show, env={"GLOO_SOCKET_IFNAME": "ib0"}).out == "ib0 unset\n"
    assert local.run(IDISTRUN, "--network-interface", "lo", *show, env={"GLOO_SOCKET_IFNAME": "ib0"}).out == "lo =lo\n"


@pytest.mark.parametrize("nnodes", [1, 2])
def test_a_port_that_another_program_holds_is_one_line_and_125(local, nnodes):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        launcher = local.run(IDISTRUN, "--nnodes", nnodes, "--master-port", port, "true", code=125)
    assert re.fullmatch(rf"idistrun: port {port} is in use by another program; [^\n]*\n", launcher.err)


def test_a_remote_port_that_another_program_answers_on_is_refused(cluster):
    n1, n2 = cluster.add_nodes("n1", "n2")
    serve = (
        "import socket; c = socket.create_server(('', 29500)).accept()[0]; c.recv(99); c.send(b'SSH-2.0'); c.recv(9)"
    )
    server = n1.start(PYTHON, "-c", serve)
    assert "n1:29500 is in use by another" in n2.run(IDISTRUN, "--nnodes=2", "--master-addr=n1", "true", code=125).err
    server.wait(None)


def test_one_node_jobs_with_one_port_collide_unless_under_c10d(cluster):
    (node,) = cluster.add_nodes("n1")
    first = node.start(IDISTRUN, "--master-port", 5000, *sh(f"echo $MASTER_PORT; {UNTIL_GO}"))
    first.wait_for("^5000$")
    assert "another idistrun job" in node.run(IDISTRUN, "--master-port", 5000, "true", code=125).err
    node.run(IDISTRUN, "--rdzv-backend", "c10d", "--rdzv-endpoint", "localhost:5000", *sh("[ $MASTER_PORT != 5000 ]"))
    cluster.write("go", "")
    first.wait()


def test_a_port_left_to_rank_0_is_not_taken_by_another_launcher(cluster):
    (node,) = cluster.add_nodes("n1")
    first = node.start(IDISTRUN, "--master-port", 5000, "--store", "rank0", *sh(f"echo up; {UNTIL_GO}"))
    first.wait_for("^up")
    assert "another idistrun job" in node.run(IDISTRUN, "--master-port", 5000, "true", code=125).err
    cluster.write("go", "")
    first.wait()


def test_a_node_that_never_starts_is_named_and_times_out(cluster):
    n1, n2 = cluster.add_nodes("n1", "n2")
    common = ["--nnodes", 3, "--master-addr", "n1", "--rdzv-conf"]
    second = n2.start(IDISTRUN, *common, "timeout=600", "--node-rank", 2, "echo", "a b")
    second.wait_for(r"n1:29500 is not listening; giving up in \d+ s")
    first = n1.run(IDISTRUN, *common, "timeout=5", "--node-rank", 0, "echo", "a b", code=125)
    status = "2 of 3 nodes joined (n1, n2); missing: node rank 1"
    assert re.search(re.escape(status) + r"; giving up in \d s\n", first.err)
    assert (
        "on the other nodes, run: " in first.err
        and "--node-rank=ITS_RANK" in first.err
        and "echo ARGUMENTS" in first.err
    )
    assert first.err.endswith(f"idistrun: rendezvous timed out: {status}\n")
    assert second.wait(125).err.endswith(f"idistrun: rendezvous timed out: {status}\n")


def test_a_name_that_resolves_late_is_waited_for(cluster):
    n1, n2 = cluster.add_nodes("n1", "n2")
    n2.set_hosts()
    launchers = start_job([n1, n2], "true")
    launchers[1].wait_for("n1:29500 has a name that does not resolve here")
    n2.set_hosts(f"{n1.ipv4} n1")
    wait_all(launchers)


@pytest.mark.parametrize(
    ("first", "wrong", "right", "both_values"),
    [
        ("--nnodes 2 true", "--nnodes 3 true", "--nnodes 2 true", "n2 has --nnodes 3, but n1 has --nnodes 2"),
        ("--node-rank 1 true", "--node-rank 1 true", "true", "n2 has --node-rank 1, but n1 already has --node-rank 1"),
        (
            "--rdzv-id a true",
            "--rdzv-id b true",
            "--rdzv-id a echo",
            "--rdzv-id 'b', but the job on n1 has --rdzv-id 'a'",
        ),
        ("true", "echo", "--role other echo", "n2 runs 'echo', but n1 runs 'true'"),
    ],
)
def test_a_contradiction_is_refused_with_both_values_and_the_job_goes_on(cluster, first, wrong, right, both_values):
    n1, n2 = cluster.add_nodes("n1", "n2")
    listener = start_and_wait_for_listener(n1, "--nnodes", 2, *first.split())
    common = [IDISTRUN, "--nnodes", 2, "--master-addr", "n1"]
    assert both_values in n2.run(*common, *wrong.split(), code=125).err
    n2.run(*common, *right.split())
    assert both_values in listener.wait().err


def test_another_protocol_version_is_refused_with_both_values(cluster):
    n1, n2 = cluster.add_nodes("n1", "n2")
    listener = start_and_wait_for_listener(n1, "--nnodes", 2, "true")
    greeting = b"IDRN" + struct.pack(">IB", 7, 0) + bytes(32)
    n2.run(PYTHON, "-c", f"import socket; c = socket.create_connection(('n1', 29500)); c.send({greeting}); c.recv(99)")
    listener.wait_for("it speaks protocol version 7, but this node speaks version 3")
    n2.run(IDISTRUN, "--nnodes", 2, "--master-addr", "n1", "true")
    listener.wait()


def test_a_node_too_many_is_refused_and_harms_nobody(cluster):
    n1, n2, n3 = cluster.add_nodes("n1", "n2", "n3")
    launchers = start_job([n1, n2], *sh(f"echo up; {UNTIL_GO}"))
    launchers[1].wait_for("^up")
    assert "no room for n3" in n3.run(IDISTRUN, "--nnodes=2", "--master-addr=n1", *sh(":"), code=125).err
    cluster.write("go", "")
    wait_all(launchers)


def test_unequal_nodes_get_ranks_in_natural_order_after_the_listener(cluster):
    nodes = cluster.add_nodes("n66", "n7", "n9")
    common = ["--nnodes", 3, "--master-addr", "n9", "--nproc-per-node"]
    launchers = [node.start(IDISTRUN, *common, count, *WHO) for node, count in zip(nodes, [3, 3, 2], strict=True)]
    hosts = ["0/3 n9"] * 2 + ["1/3 n7"] * 3 + ["2/3 n66"] * 3
    assert lines_of(wait_all(launchers)) == [f"{rank}/8 node {host}" for rank, host in enumerate(hosts)]


def test_stated_ranks_are_kept_and_the_scheduler_orders_the_rest(cluster):
    n1, n2, n3, n4 = cluster.add_nodes("n1", "n2", "n3", "n4")
    common = [IDISTRUN, "--nnodes", 4, "--master-addr", "n1"]
    launchers = [
        n1.start(*common, *WHO),
        n2.start(*common, *WHO, env={"SLURM_NODEID": 3}),
        n3.start(*common, *WHO, env={"SLURM_NODEID": 2}),
        n4.start(*common, "--node-rank", 0, *WHO),
    ]
    assert [line.split()[-1] for line in lines_of(wait_all(launchers))] == ["n4", "n1", "n3", "n2"]


def test_several_launchers_on_one_machine_meet_at_the_default_endpoint(cluster):
    (node,) = cluster.add_nodes("n1")
    launchers = wait_all([node.start(IDISTRUN, "--nnodes", 4, *sh("echo $RANK $MASTER_ADDR")) for _ in range(4)])
    assert lines_of(launchers) == [f"{rank} 127.0.0.1" for rank in range(4)]
    assert not any("secret" in launcher.err for launcher in launchers)


def test_node_0_listens_when_the_address_is_only_forwarded_to_it(cluster):
    n1, n2 = cluster.add_nodes("n1", "n2")
    n1.set_hosts("10.77.0.200 service")
    n2.set_hosts(f"{n1.ipv4} service")
    common = [IDISTRUN, "--nnodes", 2, "--master-addr", "service", "--node-rank"]
    assert len(lines_of(wait_all([n1.start(*common, 0, *WHO), n2.start(*common, 1, *WHO)]))) == 2


def test_a_waiting_node_outlives_a_listener_that_is_restarted(cluster):
    n1, n2, n3 = cluster.add_nodes("n1", "n2", "n3")
    listener = start_and_wait_for_listener(n1, "--nnodes", 3, "true")
    common = [IDISTRUN, "--nnodes", 3, "--master-addr", "n1", "true"]
    waiting = n2.start(*common)
    listener.wait_for("n2 joined")
    listener.signal()
    assert "interrupted before the job started" in listener.wait(143).err
    wait_all([waiting, n1.start(*common), n3.start(*common)])


def test_a_range_of_nodes_starts_with_those_that_came(cluster):
    n1, n2 = cluster.add_nodes("n1", "n2")
    common = [
        "--nnodes",
        "2:4",
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        "n1",
        "--rdzv-conf",
        "last_call_timeout=0",
    ]
    launchers = wait_all([node.start(IDISTRUN, *common, *WHO) for node in (n1, n2)])
    assert lines_of(launchers) == ["0/2 node 0/2 n1", "1/2 node 1/2 n2"]


def test_only_nodes_that_know_the_secret_join_and_workers_never_see_it(cluster):
    n1, n2 = cluster.add_nodes("n1", "n2")
    script = sh("env; cat /proc/$PPID/cmdline")
    listener = start_and_wait_for_listener(n1, "--nnodes", 2, *script, env={"IDIST_SECRET": "sesame"})
    common = [IDISTRUN, "--nnodes", 2, "--master-addr", "n1"]
    assert "different secrets" in n2.run(*common, *script, code=125).err
    assert "different secrets" in n2.run(*common, *script, env={"IDIST_SECRET": "barley"}, code=125).err
    joined = n2.run(*common, "--secret-file", cluster.write("key", "\ufeffsesame\r\n"), *script)
    assert "RANK=1" in joined.out and "sesame" not in joined.out + listener.wait().out + listener.err


def test_junk_half_frames_and_idle_connections_harm_nothing(local):
    events = local.folder / "events"
    script = sh(f"echo port $MASTER_PORT; {UNTIL_GO}; [ $IDIST_GENERATION = 1 ]")
    # So few descriptors that the idle connections would take them all, and leave none for the restart.
    launcher = local.start("prlimit", "--nofile=256", IDISTRUN, "--max-restarts", 1, "--events", events, *script)
    address = ("127.0.0.1", int(launcher.wait_for(r"port (\d+)")[0]))
    before = int(status_of(agent_of(launcher), "VmRSS"))
    greeting = b"IDRN" + struct.pack(">IB", 3, 2) + hmac.digest(b"IDRN", b"", "sha256")[:8] + bytes(32)
    junk = [
        b"GET / HTTP/1.1\r\n\r\n",
        bytes(range(256)) * 64,
        b"\x00\xce\xf7\x85\x3c\x01" + struct.pack("<Q", 1 << 60),
        greeting[:9],
        greeting + struct.pack(">I", 100) + b'{"type":',
        greeting + struct.pack(">I", 1 << 31),
        greeting + struct.pack(">I", 9000) + b"[" * 9000,
        greeting + struct.pack(">I", 20) + b'{"type":"dismissed"}',
    ]
    connections = []
    for message in junk + [b""] * 1000:
        connections.append(socket.create_connection(address, TIMEOUT))
        connections[-1].sendall(message)
    assert connections[-200].recv(1) == b"", "an idle connection should have made way"
    assert int(status_of(agent_of(launcher), "VmRSS")) - before < 32 * 1024
    local.write("go", "")
    wait_until(lambda: read_events(events, "verdict"), "the job has ended")
    launcher.wait()
    for connection in connections:
        connection.close()
