"""How ranks find each other. Tests with fixed ports run on nodes of their own."""

import json
import signal

import pytest
from harness import IDISTRUN, PYTHON, TORCHRUN, wait_until
from harness.library import SCENARIO, assert_one_job, column, mpiexec, reports, start_by_hand

pytestmark = pytest.mark.torch

LAYOUT = ("local_rank", "local_size", "node_rank", "nodes")


def finished(processes):
    return reports(*(process.wait() for process in processes))


def test_a_process_alone_is_serial(local):
    process = local.run(SCENARIO, "join", "rounds=2")
    assert column(reports(process), "backend", "model", "size", *LAYOUT) == [("serial", "serial", 1, 0, 1, 0, 1)] * 2
    assert process.err == ""


@pytest.mark.parametrize(
    "launcher",
    [
        lambda: [IDISTRUN, "--nproc-per-node=2"],
        lambda: [TORCHRUN, "--nproc-per-node=2", "--no-python"],
        lambda: mpiexec(2),
    ],
    ids=["idistrun", "torchrun", "mpiexec"],
)
def test_ranks_join_again_and_again_with_no_variable_set_by_hand(cluster, launcher):
    (node,) = cluster.add_nodes("n1")
    found = reports(node.run(*launcher(), SCENARIO, "join", "rounds=3"))
    assert_one_job(found[::3], 2)
    assert column(found, "sum", "model", *LAYOUT) == [(3, "native-dist", rank, 2, 0, 1) for rank in (0, 0, 0, 1, 1, 1)]
    assert not list(cluster.folder.glob("tmp/idist-*/.idist-*"))


def test_mpi_joins_again(local):
    assert_one_job(reports(local.run(*mpiexec(2), SCENARIO, "join", "rounds=2", "backend=mpi"))[::2], 2, "mpi")


@pytest.mark.parametrize(
    ("init_method", "ipv6"), [("env://", False), ("tcp://[fd77::1]:7000", True), ("file://meet", False)]
)
def test_interleaved_unequal_nodes_meet_twice_though_their_names_resolve_to_loopback(cluster, init_method, ipv6):
    n1, n2 = cluster.add_nodes("n1", "n2", ipv4=not ipv6, ipv6=ipv6)
    n1.set_hosts("127.0.1.1 n1")
    n2.set_hosts("127.0.1.1 n2", f"{n1.ipv4 or n1.ipv6} n1")
    env = {"MASTER_ADDR": "n1", "MASTER_PORT": 7000} if init_method == "env://" else {}
    arguments = ["join", "rounds=2", f"init_method={init_method}", "world_size=3"]
    nodes = reversed(list(enumerate([n1, n2, n1])))
    found = finished([node.start(SCENARIO, *arguments, f"rank={rank}", env=env) for rank, node in nodes])[::2]
    assert_one_job(found, 3)
    assert column(found, *LAYOUT) == [(0, 2, 0, 2), (0, 1, 1, 2), (1, 2, 0, 2)]
    assert not (cluster.folder / "meet").exists()


@pytest.mark.parametrize("backend", ["shm", "mpi"])
def test_mpiexec_across_nodes(cluster, backend):
    n1, n2 = cluster.add_nodes("n1", "n2")
    if "--oversubscribe" in mpiexec(3):
        pytest.skip("these are the options of MPICH's mpiexec")
    job = n1.run(*mpiexec(3), "-launcher", "rsh", "-launcher-exec", cluster.remote_shell(), "-iface", "eth0",
                 "-hosts", "n1,n2", SCENARIO, "report", f"backend={backend}")  # fmt: skip
    assert_one_job(reports(job), 3, backend)
    assert column(reports(job), "host", *LAYOUT) == [("n1", 0, 2, 0, 2), (n2.name, 0, 1, 1, 2), ("n1", 1, 2, 0, 2)]


def test_gloo_takes_a_list_of_interfaces(cluster):
    (node,) = cluster.add_nodes("n1")
    assert_one_job(
        finished(start_by_hand(node, 2, "report", "backend=gloo", env={"GLOO_SOCKET_IFNAME": "lo,eth0"})), 2, "gloo"
    )


def test_a_stale_file_is_named_as_the_cause(local):
    arguments = ["fail", "by=stall", "init_method=file://meet"]
    earlier = start_by_hand(local, 2, *arguments)
    for process in earlier:
        process.wait_for("ready")
    for process in earlier:
        process.signal(signal.SIGKILL)
    for process in start_by_hand(local, 2, *arguments):
        assert "meet is stale" in process.wait(1).err
    wait_until(lambda: all(process.code is not None for process in earlier), "the earlier job has ended")


def test_a_file_with_other_data_is_left_alone(local):
    notes = local.write("notes", "a week of notes\n")
    process = local.run(SCENARIO, "join", "init_method=file://notes", "rank=0", "world_size=2", code=1)
    assert "notes holds other data" in process.err
    assert notes.read_text() == "a week of notes\n"


def test_ranks_that_never_come_are_named(local):
    arguments = ["join", "init_method=file://meet", "rank=1", "world_size=4", "timeout=100"]
    assert "ranks 0,2-3 did not join in time" in local.run(SCENARIO, *arguments, code=1).err
    assert not (local.folder / "meet").exists()


@pytest.mark.parametrize(
    ("second", "message"),
    [(["rank=1", "world_size=2"], "two processes are rank 1"), (["rank=2", "world_size=3"], "world size 3")],
)
def test_ranks_that_contradict_each_other_are_refused(cluster, second, message):
    (node,) = cluster.add_nodes("n1")
    serve = "import torch.distributed as d; s = d.TCPStore('127.0.0.1', 7000, is_master=True); "
    server = node.start(PYTHON, "-c", serve + "s.wait(['idist/.0/terms']); print('joined', flush=True); s.wait(['x'])")
    first = node.start(SCENARIO, "join", "init_method=tcp://127.0.0.1:7000", "rank=1", "world_size=2")
    server.wait_for("joined")
    assert message in node.run(SCENARIO, "join", "init_method=tcp://127.0.0.1:7000", *second, code=1).err
    for process in (first, server):
        process.signal(signal.SIGKILL)
        process.wait(None)


def test_a_taken_port_is_an_error_at_once(cluster):
    (node,) = cluster.add_nodes("n1")
    hold = "import socket, signal; s = socket.create_server(('', 7000)); print('up', flush=True); signal.pause()"
    holder = node.start(PYTHON, "-c", hold)
    holder.wait_for("up")
    process = node.run(SCENARIO, "join", "init_method=tcp://n1:7000", "rank=0", "world_size=2", code=1)
    assert "cannot listen at n1:7000: Address already in use" in process.err
    holder.signal()
    holder.wait(None)


@pytest.mark.parametrize(
    ("arguments", "env", "message"),
    [
        ([], {"RANK": 0}, "RANK is set but WORLD_SIZE is not"),
        ([], {"IDIST_BACKEND": "glue"}, "'glue', which IDIST_BACKEND names: there is no such backend"),
        (["backend=nccl"], {"CUDA_VISIBLE_DEVICES": ""}, "cannot use backend 'nccl'"),
        (["backend=xla-tpu"], {}, "built without torch_xla; run 'pip install torch==2.9.0 torch_xla==2.9.0'"),
        (["backend=mpi"], {"RANK": 1, "WORLD_SIZE": 2}, "this is rank 1 of 2, but to MPI it is rank 0 of 1"),
        (["backend=gloo"], {"GLOO_SOCKET_IFNAME": "lo,absent"}, "GLOO_SOCKET_IFNAME names 'absent'"),
        (["nnodes=2"], {}, "give nproc_per_node too"),
    ],
)
def test_what_cannot_run_is_an_error_with_the_reason(local, arguments, env, message):
    process = local.run(SCENARIO, "report", *arguments, env=env, code=1)
    assert "caught idist::Error" in process.err
    assert message in process.err
    assert process.out == ""


@pytest.mark.parametrize("log", ["untouched", "dropped", "silenced", "routed", "replaced"])
def test_warnings_go_to_the_spdlog_logger_named_idist(local, log):
    warning = "MASTER_ADDR is set but RANK and WORLD_SIZE are not, so this process runs alone\n"
    process = local.run(SCENARIO, "configure_log", f"log={log}", env={"MASTER_ADDR": "127.0.0.1"})
    assert process.err == (f"idist: {warning}" if log in ("untouched", "dropped") else "")
    assert process.out.partition("] ")[2] == (f"[idist] [warning] {warning}" if log in ("routed", "replaced") else "")


def test_available_backends_are_those_that_can_run(local):
    listed = json.loads(local.run(SCENARIO, "backends", env={"CUDA_VISIBLE_DEVICES": ""}).out)
    assert listed == ["gloo", "mpi", "shm", "horovod"]


def test_sync_adopts_a_group_and_leaves_it_usable(local):
    found = finished([local.start(SCENARIO, "adopt", f"rank={rank}", "world_size=2") for rank in range(2)])
    assert_one_job(found, 2, "gloo")
    assert column(found, "local_rank", "local_size") == [(7, 2)] * 2


# Horovod's rendezvous protocol: PUT stores a body, GET returns it or 404.
HOROVOD_STORE = """
    from http.server import BaseHTTPRequestHandler, HTTPServer

    class Store(BaseHTTPRequestHandler):
        values = {}

        def do_PUT(self):
            self.values[self.path] = self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(200)
            self.end_headers()

        def do_GET(self):
            value = self.values.get(self.path)
            self.send_response(200 if value else 404)
            self.end_headers()
            self.wfile.write(value or b"")

    server = HTTPServer(("", 7000), Store)
    print("up", flush=True)
    server.serve_forever()
"""


def test_ranks_meet_through_a_store_like_horovodruns(cluster):
    nodes = cluster.add_nodes("n1", "n2")
    server = nodes[1].start(PYTHON, cluster.write("store.py", HOROVOD_STORE))
    server.wait_for("up")
    env = {"HOROVOD_SIZE": 2, "HOROVOD_GLOO_RENDEZVOUS_ADDR": nodes[1].ipv4, "HOROVOD_GLOO_RENDEZVOUS_PORT": 7000}
    arguments = [SCENARIO, "join", "backend=horovod", "rounds=2"]
    found = finished([node.start(*arguments, env=env | {"HOROVOD_RANK": rank}) for rank, node in enumerate(nodes)])
    assert_one_job(found[::2], 2, "horovod")
    assert column(found, "model") == ["horovod-dist"] * 4
    server.signal()
    server.wait(None)
