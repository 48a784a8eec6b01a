"""--status, --stacks, reports and the event log on the machine of a remote launcher, through real ssh and SLURM."""

import json
import os
import re
import signal
import subprocess

import pytest
from harness import IDISTRUN, PYTHON, wait_until
from harness.jobs import UNTIL_GO, agent_of, read_events, sh, verdict_of

IDLE = sh(f"echo agent$RANK $PPID; {UNTIL_GO}")
NAPPER = """
    import os, time
    def nap():
        print(f"agent{os.environ['RANK']}", os.getppid())
        while not os.path.exists("go"): time.sleep(0.05)
    nap()
"""


def ask(node, *arguments):
    return json.loads(node.run(IDISTRUN, *arguments, "--json").out)


def reached(node):
    return [rank["state"] != "unreachable" for rank in ask(node, "--status")["ranks"]]


def test_the_job_is_seen_from_where_it_was_started_even_when_a_node_falls_silent(cluster, launch):
    login, n1, n2 = cluster.nodes
    job = login.start(*launch, cluster.write("napper.py", NAPPER).name)
    job.wait_for("^agent", 2)
    wait_until(lambda: reached(login) == [True, True], "the nodes have reported their start")
    watch = login.start(IDISTRUN, "--status", "--watch", "--json")
    pid = agent_of(job) if launch[0] == "salloc" else job.pid

    lines = login.run(IDISTRUN, "--status").out.splitlines()
    assert re.fullmatch(rf"napper.py \(pid {pid}, id \S+\): 2 ranks on 2 nodes, up 0:\d\d:\d\d", lines[0])
    assert [line.split()[:2] for line in lines[1:]] == [["RANK", "HOST"], ["0", "n1"], ["1", "n2"]]
    wait_until(lambda: "\nranks 0-1 on n1, n2:\n    nap (" in login.run(IDISTRUN, "--stacks").out, "both nap")

    here, there = ask(login, "--stacks"), ask(n1, "--stacks")
    assert [each.keys() for each in (here, here["job"])] == [each.keys() for each in (there, there["job"])]
    for name in pid, "napper.py", there["job"]["run_id"], there["job"]["slurm_job"] or pid:
        assert ask(login, "--stacks", name)["job"]["pid"] == pid

    watch.wait_for('"ranks"')
    n2.cut_off()
    assert reached(login) == [True, False]
    n2.reconnect()
    cluster.write("go", "")
    job.wait()
    watch.wait()
    assert "\x1e" not in job.out + job.err


def test_another_node_answers_when_the_first_is_out_of_reach(cluster, login):
    job = login.start(IDISTRUN, "-H", "n1,n2", *IDLE)
    job.wait_for("^agent", 2)
    wait_until(lambda: reached(login) == [True, True], "the nodes have reported their start")
    login.namespaces.configure("ip neighbour replace 10.77.0.2 lladdr 02:00:00:00:00:01 dev eth0")
    assert reached(login) == [True, True]
    login.namespaces.configure("ip neighbour delete 10.77.0.2 dev eth0")
    cluster.write("go", "")
    job.wait()


def test_a_job_with_a_node_here_is_listed_once_and_only_for_its_owner(cluster, login):
    jobs = [login.start(IDISTRUN, "-H", hosts, "--rdzv-id", hosts, *IDLE) for hosts in ("login,n1", "n1,n2")]
    for job in jobs:
        job.wait_for("^agent", 2)
    listed = re.findall(r"sh \(pid (\d+), id ([\w,]+)\)", login.run(IDISTRUN, "--status", code=2).err)
    assert sorted(listed, key=lambda each: each[1]) == [(str(jobs[0].pid), "login,n1"), (str(jobs[1].pid), "n1,n2")]
    for name in jobs[0].pid, "login,n1":
        answer = ask(login, "--status", name)
        assert (answer["job"]["pid"], [rank["host"] for rank in answer["ranks"]]) == (jobs[0].pid, ["login", "n1"])

    caller = """if True:
        import os, socket, sys
        name = next(row.split("@")[1].strip() for row in open("/proc/net/unix") if row.endswith(f"/{sys.argv[2]}\\n"))
        os.setuid(int(sys.argv[1]))
        line = socket.socket(socket.AF_UNIX)
        line.connect("\\0" + name)
        try: line.send(b"R"); print(line.recv(1).decode())
        except ConnectionError: pass"""
    assert login.run(PYTHON, "-c", caller, 0, agent_of(jobs[1])).out == "{\n"
    assert not login.run(PYTHON, "-c", caller, 65534, agent_of(jobs[1])).out.strip()
    cluster.write("go", "")
    for job in jobs:
        job.wait()


def test_an_elastic_job_is_followed_from_before_its_start_until_after_its_first_node_has_gone(cluster, login):
    cluster.write("hosts", "")
    job = login.start(IDISTRUN, "--min-np", 1, "--host-discovery-script", "cat hosts", *IDLE)
    waiting = "no node has workers just now"
    wait_until(lambda: waiting in login.run(IDISTRUN, "--status", code=None).out, "it listens")
    for host in "n1", "n2":
        cluster.write("hosts.new", host).rename(cluster.folder / "hosts")
        wait_until(lambda host=host: [rank["host"] for rank in ask(login, "--status")["ranks"]] == [host], "it moved")
    cluster.write("go", "")
    job.wait()


def test_unread_output_is_named_as_the_reason_for_no_answer(cluster, login):
    reader, writer = os.pipe()
    job = login.start(IDISTRUN, "-H", "n1", "yes", stdout=writer, stderr=subprocess.STDOUT)
    os.close(writer)
    wait_until(lambda: "blocked on output" in cluster.nodes[1].run(IDISTRUN, "--status", code=None).out, "yes waits")
    wait_until(
        lambda: "which nobody reads" in login.run(IDISTRUN, "--status", code=None).err, "the output has piled up"
    )
    job.signal(signal.SIGKILL)
    os.close(reader)
    job.wait(-signal.SIGKILL)


@pytest.mark.torch
def test_a_hang_is_reported_once_and_its_log_makes_a_page(cluster, login):
    script = """
        import time, torch.distributed as dist
        dist.init_process_group("gloo")
        time.sleep(1000) if dist.get_rank() == 1 else dist.barrier()
    """
    options = ["--hang-warn", 1, "--hang-timeout", 2, "--events", "events"]
    job = login.run(IDISTRUN, "-H", "n1,n2", *options, cluster.write("late.py", script), code=124)
    reports = re.findall(r"(?m)^idistrun: (hang: .*)", job.err)
    logged = [
        each["text"].split("\n")[0]
        for each in read_events(cluster.folder / "events", "warning")
        if each["host"] == "n1"
    ]
    assert reports and reports == [text for text in logged if text.startswith("hang: ")]
    assert job.err.count("root cause") == 1 and "hung past --hang-timeout" in verdict_of(job)
    assert "hung past --hang-timeout" in login.run(IDISTRUN, "--report", "events").out


def test_the_event_log_here_has_each_line_once_whether_or_not_a_node_shares_the_folder(cluster, launch):
    login, _, n2 = cluster.nodes
    logs = cluster.folder / "logs"
    logs.mkdir()
    n2.namespaces.configure('mount -t tmpfs own "$1"', logs)
    job = login.run(*launch, "--events", "logs/events", *sh("[ $RANK = 0 ] && exec sleep 1000; exit 7"), code=7)
    assert "rank 1 on n2" in verdict_of(job)
    lines = (logs / "events").read_text().splitlines()
    assert len(set(lines)) == len(lines) and os.listdir(logs) == ["events"]
    assert sorted(event["host"] for event in read_events(logs / "events", "verdict")) == ["n1", "n2"]
    assert [line for line in lines if json.loads(line)["host"] == "n2"] == n2.run(
        "cat", logs / "events"
    ).out.splitlines()
    assert "rank 1 on n2" in login.run(IDISTRUN, "--report", "logs/events").out
