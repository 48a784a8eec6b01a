"""The entry that nodes elect by, in a real etcd and in a shared file."""

import contextlib
import fcntl
import json
import os
import shutil
import signal
import struct
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import PYTHON, TEST_BIN, wait_until
from harness.etcd import Etcd
from harness.jobs import SAMPLES, status_of

FILE = "--rdzv-endpoint file://meet"
ETCD = "--rdzv-backend etcd-v2 --rdzv-endpoint n1"


class Client:
    def __init__(self, place, options, lifetime, timeout):
        timing = [int(lifetime * 1000), int(timeout * 1000)]
        words = [TEST_BIN / "registry_client", *timing, "--nnodes", 2, *options.split(), "true"]
        self.process = place.start(*words, stdin=subprocess.PIPE)
        self._asked = 0

    def ask(self, version=None, text=""):
        self.send(version, text)
        return self.answer()

    def send(self, version, text):
        self._asked += 1
        self.process.popen.stdin.write(b"\n" if version is None else f"{version} {text}\n".encode())

    def answer(self):
        return json.loads(self.process.wait_for(r"^\{.*\}$", self._asked)[-1])

    def insist(self, version=None, text=""):
        return wait_until(lambda: not (got := self.ask(version, text))["error"] and got, "the registry answers")

    def refusal(self):
        outcome = wait_until(lambda: (got := self.ask(0))["is_hopeless"] and got, "the client gives up")
        return outcome["error"]


@pytest.fixture
def connect(cluster):
    clients = []

    def make(place, options, lifetime=600, timeout=30):
        clients.append(Client(place, options, lifetime, timeout))
        return clients[-1]

    yield make
    for client in clients:
        client.process.popen.stdin.close()
        client.process.wait()


@pytest.fixture
def etcd():
    if reason := Etcd.why_unavailable():
        pytest.skip(reason)
    return Etcd


@pytest.fixture(params=[FILE, ETCD], ids=["file", "etcd"])
def registry(request, cluster, etcd):
    nodes = cluster.add_nodes("n1")
    with etcd(nodes) if request.param == ETCD else contextlib.nullcontext():
        yield nodes[0], request.param


def test_no_update_is_lost_and_jobs_keep_apart(registry, connect):
    node, options = registry

    def count_up(client):
        versions, entry = [], client.insist()
        while len(versions) < 20:
            entry = client.ask(entry["version"], int(entry["text"] or 0) + 1)
            assert not entry["error"]
            versions += [entry["version"]] if entry["replaced"] else []
        return versions

    clients = [connect(node, options) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert len({version for versions in pool.map(count_up, clients) for version in versions}) == 80
    assert clients[0].ask()["text"] == "80"
    for name in "other", "../a/b":
        assert connect(node, f"{options} --rdzv-id {name}").ask(0, "é" * 20000)["replaced"]
    assert connect(node, f"{options} --rdzv-id other").ask()["text"] == "é" * 20000
    assert clients[0].ask()["text"] == "80"


def test_an_entry_lives_while_it_is_written_and_then_vanishes(registry, connect):
    writer, reader = (connect(*registry, lifetime=1) for _ in range(2))
    began = last = time.monotonic()
    entry = writer.insist(0, "mine")
    while (now := time.monotonic()) < began + 2.5:
        entry = writer.insist(entry["version"], "mine")
        assert entry["replaced"] or time.monotonic() > last + 1
        last = now if entry["replaced"] else last
        time.sleep(0.1)
    wait_until(lambda: reader.insist()["version"] == 0, "the entry has vanished")
    assert time.monotonic() > last + 1
    assert not writer.ask(entry["version"] or 1, "late")["replaced"]
    assert writer.ask(0, "again")["version"] > entry["version"]


def test_the_file_is_private_and_keeps_its_format(cluster, connect):
    path = shutil.copy(SAMPLES / "registry-v1", cluster.folder / "meet")
    orphan = cluster.write("meet+0123456789abcdef/0123456789abcdef", "a killed writer's")
    os.utime(orphan.parent, (0, 0))
    client = connect(cluster, "--rdzv-backend c10d --rdzv-conf store_type=file --rdzv-endpoint meet")
    entry = client.ask()
    assert (entry["version"], entry["text"]) == (1798220400000000, "the entry,\nin two lines")
    version = client.ask(entry["version"], "new")["version"]
    assert path.read_text() == f"idistrun-registry 1 {version}\nnew"
    assert path.stat().st_mode & 0o777 == 0o600
    assert list(cluster.folder.glob("meet*")) == [path]

    os.utime(path, (0, 0))
    assert connect(cluster, "--rdzv-backend file --rdzv-endpoint meet").ask()["version"] == 0


def test_a_file_that_is_not_ours_is_left_alone(cluster, connect):
    for text, error in [("import torch\n", "is not a rendezvous file"), ("idistrun-registry 2 7\n", "newer idistrun")]:
        path = cluster.write("meet", text)
        assert error in connect(cluster, FILE).refusal()
        assert path.read_text() == text
    os.mkfifo(cluster.folder / "pipe")
    assert "is not a rendezvous file" in connect(cluster, "--rdzv-endpoint file://pipe").refusal()
    assert "there is no folder" in connect(cluster, "--rdzv-endpoint file://absent/meet").refusal()


def test_a_frozen_writer_neither_keeps_the_lock_nor_overwrites_later(cluster, connect):
    frozen, other = connect(cluster, FILE), connect(cluster, FILE)
    version = frozen.ask()["version"]
    thread = max(map(int, os.listdir(f"/proc/{frozen.process.pid}/task")))
    # The kernel stops the writing thread as it returns from the rename that takes the lock.
    folder = os.open(cluster.folder, os.O_RDONLY)
    fcntl.fcntl(folder, fcntl.F_SETOWN_EX, struct.pack("ii", fcntl.F_OWNER_TID, thread))
    fcntl.fcntl(folder, fcntl.F_SETSIG, signal.SIGSTOP)
    fcntl.fcntl(folder, fcntl.F_NOTIFY, fcntl.DN_RENAME)
    frozen.send(version, "the frozen one's")
    wait_until(lambda: status_of(thread, "State") == "T", "the writer is frozen")
    os.close(folder)
    assert len(list(cluster.folder.glob("meet+lock/*"))) == 1
    assert other.ask(other.ask()["version"], "the other's")["replaced"]
    frozen.process.signal(signal.SIGCONT)
    assert not frozen.answer()["replaced"]
    assert frozen.ask()["text"] == "the other's"


def test_etcd_members_stand_in_for_each_other(cluster, connect, etcd):
    *members, node = cluster.add_nodes("n1", "n2", "n3", "n4")
    with etcd(members) as servers:
        client = connect(node, "--rdzv-backend etcd --rdzv-endpoint absent,n1:2379,n2,http://n3", timeout=3)
        first = client.insist()
        assert first["own_address"] == node.ipv4
        client.insist(0, "kept")
        members[0].cut_off()
        entry = client.insist()
        assert entry["text"] == "kept"
        assert client.insist(entry["version"], "changed")["text"] == "changed"
        servers.kill(*members[1:])
        outcome = client.ask()
        assert "etcd at n3:2379: Connection refused" in outcome["error"] and not outcome["is_hopeless"]


def test_https_checks_both_sides(cluster, connect, etcd):
    (node,) = cluster.add_nodes("n1")
    node.set_hosts(f"{node.ipv4} n1 alias")
    new = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
    for name, more in {
        "ca": [],
        "strange": [],
        "server": ["-CA", "ca.crt", "-CAkey", "ca.key", "-addext", f"subjectAltName=DNS:n1,IP:{node.ipv4}"],
        "client": ["-CA", "ca.crt", "-CAkey", "ca.key"],
    }.items():
        cluster.run(*new, "-subj", f"/CN={name}", "-keyout", f"{name}.key", "-out", f"{name}.crt", *more)
    tls = ["--cert-file=server.crt", "--key-file=server.key", "--trusted-ca-file=ca.crt", "--client-cert-auth"]
    ours = "--rdzv-conf protocol=https,ssl_cert=client.crt,ssl_cert_key=client.key"
    with etcd([node], *tls, scheme="https"):
        assert connect(node, f"{ETCD} {ours},ca_cert=ca.crt").insist(0, "x" * 50000)["replaced"]
        older = "--rdzv-backend etcd --rdzv-conf protocol=https,cacert=ca.crt,cert=client.crt,key=client.key"
        assert connect(node, f"{older} --rdzv-endpoint {node.ipv4}").insist()["text"] == "x" * 50000
        assert "certificate is refused" in connect(node, f"{older} --rdzv-endpoint alias").refusal()
        assert "certificate is refused" in connect(node, f"{ETCD} {ours},ca_cert=strange.crt").refusal()
        assert "cannot read the certificate" in connect(node, f"{ETCD} {ours},ca_cert=ca.key").refusal()
        assert "ssl_cert=FILE" in connect(node, f"{ETCD} --rdzv-conf protocol=https,ca_cert=ca.crt").refusal()
        assert "protocol=https" in connect(node, ETCD).ask()["error"]


def test_a_server_that_will_not_do_is_named(cluster, connect, etcd):
    (node,) = cluster.add_nodes("n1")
    web = node.start(PYTHON, "-u", "-m", "http.server", 8000)
    web.wait_for("Serving HTTP")
    assert "this is not etcd" in connect(node, f"{ETCD}:8000").refusal()
    web.signal()
    web.wait(None)
    with etcd([node], "--enable-grpc-gateway=false"):
        assert "--enable-grpc-gateway" in connect(node, ETCD).refusal()
    with etcd([node], "--bcrypt-cost=4"):
        for method, body in {
            "user/add": {"name": "root", "password": "p"},
            "role/add": {"name": "root"},
            "user/grant": {"user": "root", "role": "root"},
            "enable": {},
        }.items():
            node.run("curl", "-sf", "--retry", 9, "-d", json.dumps(body), f"http://n1:2379/v3/auth/{method}")
        assert "demands a login" in connect(node, ETCD).refusal()
