"""Only a job's owner joins it or reaches its store."""

import os
import re
import stat

import pytest
from harness import IDISTRUN, PYTHON
from harness.elastic import ElasticJob
from harness.jobs import UNTIL_GO, WORKERS, lines_of, sh, start_job, wait_all

NOBODY = 65534
UP = sh(f'echo "up $MASTER_ADDR $MASTER_PORT"; {UNTIL_GO}')
REMEDIES = r"--secret-file or IDIST_SECRET.*--trust-network"
SERVICE = """table ip service {
    chain towards { type nat hook %s priority -100; ip daddr 10.77.0.200 tcp dport %d dnat to %s:29500; }
    chain onwards { type nat hook postrouting priority 100; ct status dnat %s; }
}"""
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")


def knock(node, host, port, user=None):
    """What the store does with a request in each of its protocols."""
    return set(node.run(PYTHON, WORKERS / "knock.py", host, port, *([user] if user else [])).out.split())


def start_as_nobody(node, *arguments):
    node.run("install", IDISTRUN, "/dev/shm/idistrun")
    user = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups", "env", "--chdir=/"]
    return node.start(*user, "/dev/shm/idistrun", *arguments, env={"HOME": "/dev/shm", "TMPDIR": "/dev/shm"})


def finish(cluster, launchers):
    cluster.write("go", "")
    return wait_all(launchers)


@needs_root
@pytest.mark.parametrize("sandbox", [[], [PYTHON, WORKERS / "without_sock_diag.py"]], ids=["sock_diag", "tables"])
def test_the_store_of_one_node_admits_only_its_owner(cluster, sandbox):
    (node,) = cluster.add_nodes("n1", ipv6=True)
    launcher = node.start(*sandbox, IDISTRUN, *UP)
    port = launcher.wait_for(r"^up 127.0.0.1 (\d+)$")[0]
    # PyTorch calls an IPv4 address from an IPv6 socket.
    for address in "127.0.0.1", "::ffff:127.0.0.1":
        assert knock(node, address, port, NOBODY) == {"refused"}
        assert knock(node, address, port) == {"served"}
    assert "from 127.0.0.1, which no process of yours made" in finish(cluster, [launcher])[0].err


@needs_root
@pytest.mark.parametrize(
    ("options", "others_user", "other_machine"),
    [
        ([], "refused", "refused"),
        (["--store-allow", "10.77.0.0/24", "--store-allow", "fd77::/64"], "refused", "served"),
        (["--trust-network"], "served", "served"),
    ],
)
def test_each_node_vouches_for_its_owners_processes(cluster, options, others_user, other_machine):
    n1, n2, outsider = cluster.add_nodes("n1", "n2", "n3", ipv6=True)
    n2.namespaces.configure("ip address add 10.88.0.2/24 dev eth0")
    n1.namespaces.configure("ip address add 10.88.0.1/24 dev eth0")
    launchers = start_job([n1, n2], *options, *UP)
    launchers[1].wait_for("^up")
    for node in n1, n2:
        for address in n1.ipv4, n1.ipv6, "10.88.0.1":
            assert knock(node, address, 29500) == {"served"}
        assert knock(node, n1.ipv4, 29500, NOBODY) == {others_user}
    assert knock(outsider, n1.ipv4, 29500) == {other_machine}
    finish(cluster, launchers)


@needs_root
def test_a_request_whose_sender_has_left_is_not_taken_for_roots(cluster):
    """The kernel reports user 0 for a closed socket."""
    (node,) = cluster.add_nodes("n1")
    launcher = node.start(IDISTRUN, "--master-port", 29500, *UP)
    launcher.wait_for("^up")
    script = f"""
import encodings.idna, os, socket, struct
blob = lambda data: struct.pack("<Q", len(data)) + data
hello = b"\\x00\\xce\\xf7\\x85\\x3c"
os.seteuid({NOBODY})
with socket.create_connection(("127.0.0.1", 29500)) as thief:
    thief.send(hello + b"\\x01" + blob(b"/k") + blob(b"v"), socket.MSG_MORE)  # leaves together with the FIN
os.seteuid(0)
with socket.create_connection(("127.0.0.1", 29500)) as owner:
    owner.sendall(hello + b"\\x0dping")
    assert owner.recv(4) == b"ping"
    owner.sendall(b"\\x05" + struct.pack("<Q", 1) + blob(b"/k"))
    print("set" if owner.recv(1) == b"\\x00" else "unset")
"""
    assert node.run(PYTHON, "-c", script).out == "unset\n"
    finish(cluster, [launcher])


@needs_root
def test_no_other_user_can_stand_in_for_the_store_at_localhost(cluster):
    (node,) = cluster.add_nodes("n1", ipv6=True)
    launcher = node.start(IDISTRUN, "--master-addr", "localhost", "--master-port", 29500, *UP)
    launcher.wait_for("^up localhost 29500")
    listen = f"import os, socket; os.setuid({NOBODY}); socket.create_server(('::1', 29500), family=socket.AF_INET6)"
    assert "Address already in use" in node.run(PYTHON, "-c", listen, code=1).err
    finish(cluster, [launcher])


@pytest.mark.parametrize("masquerade", ["", "masquerade"])
def test_workers_reach_the_store_through_a_services_address(cluster, masquerade):
    n1, n2, router = cluster.add_nodes("n1", "n2", "n3")
    if masquerade:
        setup = 'ip address add 10.77.0.200/24 dev eth0; echo 1 > /proc/sys/net/ipv4/ip_forward; nft "$1"'
        router.namespaces.configure(setup, SERVICE % ("prerouting", 80, n1.ipv4, masquerade))
    else:
        n2.namespaces.configure('nft "$1"', SERVICE % ("output", 80, n1.ipv4, ""))
    script = sh(f'python {WORKERS / "knock.py"} "$MASTER_ADDR" "$MASTER_PORT"')
    launchers = [
        n1.start(IDISTRUN, "--nnodes=2", "--master-addr=n1", *script),
        n2.start(IDISTRUN, "--nnodes=2", "--master-addr=10.77.0.200", "--master-port=80", *script),
    ]
    assert set(lines_of(wait_all(launchers))) == {"served"}


@needs_root
@pytest.mark.parametrize("forwarded", [False, True])
def test_another_user_gains_nothing_from_a_workers_source_port(cluster, forwarded):
    n1, n2 = cluster.add_nodes("n1", "n2")
    n1.namespaces.configure("ip address add 10.77.0.99/24 dev eth0")
    address = "10.77.0.200" if forwarded else n1.ipv4
    for node in n1, n2:
        node.namespaces.configure('nft "$1"', SERVICE % ("output", 29500, n1.ipv4, ""))
    line = [IDISTRUN, "--nnodes=2", "--master-addr", address, "--node-rank"]
    launchers = [n1.start(*line, 0, *UP), n2.start(*line, 1, *UP)]
    script = f"""
import encodings.idna, os, socket
def ping(address):
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    client.bind(("", 20000))
    client.connect((address, 29500))
    client.sendall(b"\\x00\\xce\\xf7\\x85\\x3c\\x0dping")
    try:
        print("served" if client.recv(4) else "refused")
    except ConnectionResetError:
        print("refused")
    return client
worker = ping("{address}")
os.setuid({NOBODY})
ping("10.77.0.99")
"""
    for node, launcher in zip([n1, n2], launchers, strict=True):
        launcher.wait_for("^up")
        assert node.run(PYTHON, "-c", script).out.split() == ["served", "refused"]
    finish(cluster, launchers)


def test_owners_of_listed_endpoints_with_different_keys_do_not_each_run_the_job(cluster):
    nodes = cluster.add_nodes("n1", "n2")
    line = [IDISTRUN, "--nnodes=1:2", "--rdzv-backend=c10d", "--rdzv-conf=last_call_timeout=0", "--rdzv-endpoint=n1,n2"]
    first = nodes[0].start(*line, *UP)
    first.wait_for("^up")
    second = nodes[1].run(*line, *UP, env={"HOME": "/dev/shm"}, code=125)
    assert "different secrets" in second.err and not second.out
    finish(cluster, [first])


def test_nodes_that_start_together_make_one_private_key(cluster):
    nodes = cluster.add_nodes("n1", "n2")
    launchers = [node.start(IDISTRUN, "--nnodes=12", "--master-addr=n1", "true") for node in nodes * 6]
    assert {launcher.err_without_reminders for launcher in wait_all(launchers)} == {""}
    (key,) = (cluster.folder / ".idistrun").iterdir()
    assert re.fullmatch(r"[0-9a-f]{64}\n", key.read_text())
    assert (stat.S_IMODE(key.stat().st_mode), stat.S_IMODE(key.parent.stat().st_mode)) == (0o600, 0o700)


def test_nodes_with_different_keys_both_say_so_and_a_copy_mends_it(cluster):
    n1, n2 = cluster.add_nodes("n1", "n2")
    line = [IDISTRUN, "--nnodes=2", "--master-addr=n1"]
    (home := cluster.folder / "elsewhere").mkdir()
    listener = n1.start(*line, "true")
    refused = n2.run(*line, "true", env={"HOME": home}, code=125)
    assert re.search(rf"different secrets\n.*{home}/.idistrun/key.*{REMEDIES}", refused.err)
    listener.wait_for(rf"refused a node at {n2.ipv4}: .*different secrets\n.*{REMEDIES}")

    trusting = n2.run(*line, "true", env={"IDIST_TRUST_NETWORK": 1}, code=125)
    assert "it has a secret, but this node has --trust-network" in trusting.err
    listener.wait_for("it has --trust-network, but this node has a secret")

    n2.run(*line, "--secret-file", ".idistrun/key", "true", env={"HOME": home})
    listener.wait()


@needs_root
@pytest.mark.parametrize("endpoint", ["n1", "localhost"])
def test_another_user_cannot_join_an_elastic_job(cluster, endpoint):
    n1, n2 = cluster.add_nodes("n1", "n2")
    job = ElasticJob(cluster, "1:2", endpoint=endpoint)
    job.start(n1)
    job.wait_for_nodes("n1")
    line = ["--nnodes=1:2", "--rdzv-backend=c10d", "--rdzv-endpoint"]
    for node, name in (n1, endpoint), (n2, "n1"):
        assert "different secrets" in start_as_nobody(node, *line, name, *sh(":")).wait(125).err
    job.finish("n1")
    assert "generation 1" not in job["n1"].out


def test_a_job_on_one_machine_needs_no_home(cluster):
    (node,) = cluster.add_nodes("n1")
    homeless = {"HOME": "/dev/null"}
    node.run(IDISTRUN, "--master-addr=n1", "true", env=homeless)
    wait_all([node.start(IDISTRUN, "--nnodes=2", "true", env=homeless) for _ in range(2)])
    wait_all([node.start(IDISTRUN, "--nnodes=2", "true") for _ in range(2)])
    assert not (cluster.folder / ".idistrun").exists()


def test_without_a_home_several_machines_need_a_secret_or_trust(cluster):
    nodes = cluster.add_nodes("n1", "n2")
    homeless = {"HOME": "/dev/null"}
    for launcher in wait_all(start_job(nodes, "true", env=homeless), 125):
        assert re.search(rf"/dev/null/.idistrun/key cannot be .*\n.*{REMEDIES}", launcher.err)
    wait_all(start_job(nodes, "--trust-network", "true", env=homeless))
    wait_all(start_job(nodes, "true", env=homeless | {"IDIST_SECRET": "sesame"}))


@pytest.mark.parametrize(("text", "mode", "cause"), [("k", 0o644, "chmod 600"), ("\n", 0o600, "is empty")])
def test_a_key_that_is_no_secret_is_refused(cluster, text, mode, cause):
    (node,) = cluster.add_nodes("n1")
    cluster.write(".idistrun/key", text, mode)
    assert cause in node.run(IDISTRUN, "--nnodes=2", "--master-addr=n1", "true", code=125).err


@pytest.mark.parametrize("words", [["--secret-file", ""], ["--secret-file="], ["--config", "job.toml"]])
def test_an_empty_secret_file_option_is_an_error(local, words):
    local.write("job.toml", 'secret-file = ""')
    assert "secret-file" in local.run(IDISTRUN, *words, "true", code=2).err
