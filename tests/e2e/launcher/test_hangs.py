"""Hang reports and --hang-timeout, for Python scripts and for programs on the library."""

import json
import os
import re
import signal
import threading

import pytest
from harness import IDISTRUN, PYTHON
from harness.jobs import WORKERS, pid_of, read_events, sh, verdict_of, wait_all
from harness.library import SCENARIO

pytestmark = pytest.mark.torch


@pytest.fixture
def nodes(cluster):
    return cluster.add_nodes("n1", "n2")


def start(nodes, *arguments, **options):
    """Ranks 0-1 on n1, and rank 2 on n2."""
    meeting = [IDISTRUN, "--nnodes", 2, "--master-addr", "n1", "--nproc-per-node"]
    return [node.start(*meeting, 2 - index, *arguments, **options) for index, node in enumerate(nodes)]


def expect_report(launchers, headline, detail):
    for launcher in launchers:
        launcher.wait_for(rf"^idistrun: hang: {headline} waited [\d.]+ s\n    {detail}")


def test_each_way_to_hold_up_a_python_script_is_explained_and_ends_nothing(cluster, nodes):
    os.mkfifo(cluster.folder / "fifo")
    wrapper = sh('python "$@"; exit $?')
    job = start(nodes, "--hang-warn", 1, "--events", "events", *wrapper, "sh", WORKERS / "hanging.py", "delays")

    def act(name, headline):
        expect_report(job, f"rank 2 on n2 has not {headline}", r"rank 2 is in load_batch \(hanging.py:1\d\)")
        cluster.write(name, "")

    act("init", "initialised: it has not called init_process_group; ranks 0-1 have")
    fifth = r"entered all_reduce #5 \(float32\[4096\]\); ranks 0-1 have"
    job[0].wait_for(fifth)
    ranks = json.loads(nodes[1].run(IDISTRUN, "--status", "--json").out)["ranks"]
    assert [(rank["state"], rank["collectives"]) for rank in ranks] == [("waiting", 4)] * 2 + [("running", 4)]
    stacks = json.loads(nodes[0].run(IDISTRUN, "--stacks", "--json").out)["stacks"]
    assert [(group["ranks"], group["frames"][0]["function"]) for group in stacks] == [
        ([2], "load_batch"),
        ([0, 1], "all_reduce"),
    ]
    act("sleep", fifth)

    expect_report(job, "rank 2 on n2 has not entered barrier #6; ranks 0-1 have", "rank 2 is stopped")
    os.kill(int(job[0].wait_for(r"kill -CONT (\d+)")[0]), signal.SIGCONT)
    expect_report(job, r"rank 2 on n2 has not entered all_reduce #7 \(int64\[7\]\).*", "rank 2 is in keep_the_gil")
    (cluster.folder / "fifo").write_text("")

    job[0].wait_for(r"all_reduce #1 \(float32\[4096\]\) of group 1")
    cluster.write("subgroup", "")
    job[0].wait_for("rank 1 waits in recv for rank 2|rank 2 on n2 has not answered recv; rank 1 has")
    cluster.write("message", "")
    cluster.write("progress", "")
    act("ddp", r"entered all_reduce #\d+ \(float32\[12\]\); ranks 0-1 have")

    job[0].wait_for("straggling")
    assert "most often wait for rank 1:" in nodes[0].run(IDISTRUN, "--status").out
    cluster.write("straggler", "")
    wait_all(job)
    assert "float32[11]" not in job[0].err
    assert any(re.search(fifth, event["text"]) for event in read_events(cluster.folder / "events", "warning"))


def test_a_slow_reader_is_waited_for_and_different_calls_fail_the_job(cluster, nodes):
    cluster.write("init", "")
    read_end, write_end = os.pipe()
    arguments = ["--hang-warn", 1, "--hang-timeout", 4, WORKERS / "hanging.py", "flood", "different_calls"]
    job = start(nodes, *arguments, stdout=write_end)
    os.close(write_end)
    job[0].wait_for(
        r"has not entered barrier #1; ranks 0-1 have waited ([4-9]|\d\d).*\n    rank 2 is blocked on output"
    )
    with open(read_end, "rb") as output:
        reader = threading.Thread(target=output.read)
        reader.start()
        wait_all(job, 124)
        reader.join()
    assert "hang: rank 2 on n2 is in recv, but ranks 0-1 are in all_reduce #3 (float32[2])" in job[0].err
    assert re.match(r"idistrun: root cause: rank 2 on n2 \(pid \d+\) hung past --hang-timeout", verdict_of(*job))


@pytest.mark.parametrize(
    ("case", "headline"),
    [
        ("in=process_group", r"entered all_reduce #5 \(float32\[1\]\)"),
        ("in=initialize", "initialised: it has not called initialize"),
    ],
)
def test_a_slow_cpp_rank_is_found_and_its_sleep_is_not_cut_short(cluster, nodes, case, headline):
    job = start(nodes, "--hang-warn", 0.5, SCENARIO, "hang", case)
    expect_report(job, f"rank 2 on n2 has not {headline}; ranks 0-1 have", r"rank 2 is in load_batch \(scenario\+0x")
    cluster.write("go", "")
    wait_all(job)


def test_a_hang_timeout_blames_the_stopped_rank_and_restarts_apply(nodes):
    job = wait_all(start(nodes, "--hang-timeout", 3, "--max-restarts", 1, SCENARIO, "hang", "by=stop"), 124)
    pid = job[1].wait_for(r"loading (\d+)", 2)[1]
    assert re.fullmatch(
        rf"idistrun: root cause: rank 2 on n2 \(pid {pid}\) hung past --hang-timeout: it has not entered "
        r"all_reduce #5 \(float32\[2\]\); ranks 0-1 have waited [\d.]+ s\n    rank 2 is stopped.*\n"
        "idistrun: ranks 0-1 then lost their connection or were stopped\nidistrun: this was after 1 restart\n",
        verdict_of(*job),
    )


def test_heartbeats_are_progress(cluster, nodes):
    job = start(nodes, "--hang-warn", 2, SCENARIO, "hang", "by=heartbeat")
    pid_of(job[1], "loading")
    watch = nodes[0].start(IDISTRUN, "--status", "--watch")
    watch.wait_for(r"waiting ([3-9]|\d\d) s in all_reduce #5 ")
    cluster.write("go", "")
    wait_all([*job, watch])
    assert "all_reduce" not in job[0].err


def test_a_pytorch_that_the_hook_cannot_read_is_named_once(local):
    script = local.write(
        "unknown.py",
        """
        import os, time, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.distributed_c10d._world = "of another release"
        while not os.path.exists("done"):
            time.sleep(0.05)
        os._exit(0)
        """,
    )
    job = local.start(IDISTRUN, "--nproc-per-node", 2, "--hang-warn", 1, script)
    job.wait_for(
        r"its hangs may go unreported\n    its PyTorch may be newer.*AttributeError: 'str' object has no attribute"
    )
    for _ in range(3):
        local.run(IDISTRUN, "--status", job.pid)
    local.write("done", "")
    assert job.wait().err.count("cannot see what the Python worker") == 1


@pytest.mark.parametrize(
    ("python", "variables", "reason"),
    [
        (["-I"], {}, "it has not loaded idistrun's hook"),
        ([], {"TORCH_FR_BUFFER_SIZE": 0}, "TORCH_FR_BUFFER_SIZE=0 turns"),
    ],
)
def test_a_blind_spot_of_the_hook_is_named(local, python, variables, reason):
    code = "import time, torch.distributed as dist; dist.init_process_group('gloo'); time.sleep(1000)"
    job = local.start(IDISTRUN, "--hang-warn", 1, PYTHON, *python, "-c", code, env=variables)
    job.wait_for(f"its hangs may go unreported\n    {reason}")
    job.signal()
    job.wait(143)


def test_ranks_that_are_all_busy_do_not_hang_and_ranks_that_are_all_blocked_do(local):
    script = local.write(
        "train.py",
        """
        import socket, time, torch.distributed as dist
        def read_from_bucket():
            time.sleep(1000)
        def for_a_while(work):
            end = time.monotonic() + 3
            while time.monotonic() < end:
                work() if dist.get_rank() == 1 else time.sleep(0.1)
        dist.init_process_group("gloo")
        for_a_while(lambda: None)
        with open("/dev/zero", "rb", buffering=0) as file:
            for_a_while(lambda: (file.read(1 << 20), time.sleep(0.1)))
        server = socket.create_server(("127.0.0.1", 0))
        sender, receiver = socket.create_connection(server.getsockname()), server.accept()[0]
        for_a_while(lambda: (sender.send(bytes(1 << 16)), receiver.recv(1 << 20), time.sleep(0.1)))
        read_from_bucket()
        """,
    )
    job = local.start(IDISTRUN, "--nproc-per-node", 2, "--hang-warn", 2, script)
    job.wait_for(
        "hang: every rank has been blocked and idle for .*\n    rank 0 is in read_from_bucket .*\n    so is rank 1"
    )
    job.signal()
    assert "for_a_while" not in job.wait(143).err


def test_a_busy_rank_that_gets_little_of_a_crowded_core_is_not_idle(local):
    script = local.write(
        "train.py",
        """
        import os, time, torch.distributed as dist
        dist.init_process_group("gloo")
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        os.nice(17)
        if os.path.exists("/proc/self/autogroup"):
            os.write(os.open("/proc/self/autogroup", os.O_WRONLY), b"17")
        print("ready", flush=True)
        end = time.monotonic() + 6
        while time.monotonic() < end:
            pass
        print("done", flush=True)
        os._exit(0)
        """,
    )
    job = local.start(IDISTRUN, "--hang-warn", 3, script)
    job.wait_for("ready")
    crowd = local.start("taskset", "-c", min(os.sched_getaffinity(0)), "sh", "-c", "while :; do :; done")
    job.wait_for("done")
    crowd.signal()
    crowd.wait(None)
    assert "blocked and idle" not in job.wait().err


def test_a_second_process_group_works_when_one_rank_comes_late(local):
    script = local.write(
        "folds.py",
        """
        import os, sys, time, torch, torch.distributed as dist
        rank = int(os.environ["RANK"])
        for fold in sys.argv[1:]:
            if rank == int(fold) % 2:
                while not os.path.exists(fold):
                    time.sleep(0.02)
            dist.init_process_group("gloo")
            total = torch.ones(1)
            dist.all_reduce(total)
            print("sum", int(total), flush=True)
            dist.destroy_process_group()
        """,
    )
    local.write("0", "")
    job = local.start(
        IDISTRUN, "--nproc-per-node", 2, "--hang-warn", 1, *sh(f"python {script} 0 1 && python {script} 2")
    )
    for fold in (1, 2):
        job.wait_for("sum 2", 2 * fold)
        job.wait_for(rf"rank {fold % 2} on \S+ has not .*\n    rank {fold % 2} is in <module>")
        local.write(str(fold), "")
    assert job.wait().out.count("sum 2") == 6


def test_a_message_that_has_arrived_is_not_waited_for(local):
    script = local.write(
        "deferred.py",
        """
        import os, sys, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        weights = torch.ones(500, 500, requires_grad=True)
        if dist.get_rank() == 1:
            sys.exit(dist.recv(torch.ones(1), 0))
        sending, loss = dist.isend(torch.ones(1), 1), (weights @ weights @ weights).sum()
        print("computing", flush=True)
        while not os.path.exists("done"):
            loss.backward(retain_graph=True)
        """,
    )
    job = local.start(IDISTRUN, "--nproc-per-node", 2, script)
    job.wait_for("computing")
    for _ in range(3):
        assert json.loads(local.run(IDISTRUN, "--status", job.pid, "--json").out)["ranks"][0]["state"] == "running"
    local.write("done", "")
    job.wait()
