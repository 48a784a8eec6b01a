"""--status and --stacks, and the hook in Python. On nodes of their own, where no other test's jobs can be seen."""

import json
import os
import re
import signal

import pytest
from harness import IDISTRUN, PYTHON, wait_until
from harness.jobs import pid_of, sh, start_job, status_of, wait_all

NAPPER = """
    import os, time
    def nap():
        print("ready", os.getpid())
        while not os.path.exists("go"): time.sleep(0.05)
    def dream(): nap()
    dream() if os.environ["RANK"] == "2" else nap()
"""

# All that a script might notice.
OBSERVER = """
    import sys
    modules = sorted(set(sys.modules) - {"zipimport", "struct", "_struct"})
    import json, os, signal, threading
    print(json.dumps({
        "modules": modules, "path": sys.path, "hooks": [len(sys.meta_path), len(sys.path_hooks)],
        "variables": {name: value for name, value in os.environ.items() if "TORCH" not in name and "PORT" not in name},
        "threads": [threading.active_count(), len(os.listdir("/proc/self/task"))], "next descriptor": os.dup(0),
        "signals": [str(signal.getsignal(number)) for number in signal.valid_signals()],
        "customized": getattr(sys.modules.get("sitecustomize"), "__file__", None), "runs": getattr(sys, "runs", 0),
    }))
"""


@pytest.fixture
def node(cluster):
    return cluster.add_nodes("n1")[0]


def ask(node, *arguments):
    return json.loads(node.run(IDISTRUN, *arguments, "--json").out)


def test_every_rank_on_every_node_is_shown_even_when_one_falls_silent(cluster):
    nodes = cluster.add_nodes("n1", "n2")
    script = "echo rank$RANK $$; case $RANK in 0) while :; do :; done;; 3) exit;; esac; exec sleep 1000"
    job = start_job(nodes, "--nproc-per-node", 2, *sh(script))
    pids = [pid_of(job[rank // 2], f"rank{rank}") for rank in range(4)]
    os.kill(pids[2], signal.SIGSTOP)
    wait_until(lambda: status_of(pids[2], "State") == "T" and not os.path.exists(f"/proc/{pids[3]}"), "ranks settle")
    wait_until(lambda: ask(nodes[1], "--status")["ranks"][0]["cpu_percent"] > 0, "rank 0 shows its work")
    os.kill(pids[0], signal.SIGSTOP)

    lines = nodes[1].run(IDISTRUN, "--status").out.splitlines()
    assert re.fullmatch(rf"sh \(pid {job[1].pid}\): 4 ranks on 2 nodes, up 0:\d\d:\d\d", lines[0])
    assert lines[1].split() == ["RANK", "HOST", "PID", "CPU", "MEMORY", "COLLECTIVES", "LATE", "STATE"]
    assert re.fullmatch(rf" +1  n1 +{pids[1]} +0% +\d+ MiB +- +-  running", lines[3])
    assert [line.split()[-1] for line in lines[4:]] == ["stopped", "exited"]

    nodes[0].cut_off()
    ranks = ask(nodes[1], "--status")["ranks"]
    assert [(rank["state"], rank["pid"]) for rank in ranks[1:3]] == [("unreachable", None), ("stopped", pids[2])]
    for launcher in job:
        launcher.signal(signal.SIGKILL)
    cluster.wait_until_empty()


def test_like_stacks_are_grouped_and_the_script_goes_on(cluster):
    nodes = cluster.add_nodes("n1", "n2")
    job = start_job(nodes, "--nproc-per-node", 2, cluster.write("napper.py", NAPPER))
    for launcher in job:
        launcher.wait_for("ready", 2)
    watch = nodes[0].start(IDISTRUN, "--status", "--watch", "--json")

    def grouped():
        text = nodes[0].run(IDISTRUN, "--stacks").out.replace(f"{cluster.folder}/", "")
        return text.endswith(
            "\nrank 2 on n2:\n    nap (napper.py:4)\n    dream (napper.py:5)\n    <module> (napper.py:6)\n"
            "\nranks 0-1,3 on n1, n2:\n    nap (napper.py:4)\n    <module> (napper.py:6)\n"
        )

    wait_until(grouped, "all are asleep")
    watch.wait_for('"ranks"', 2)
    cluster.write("go", "")
    wait_all([*job, watch])
    assert len(json.loads(watch.out.splitlines()[0])["ranks"]) == 4


def test_one_of_several_jobs_is_chosen_and_only_by_its_owner(cluster, node):
    assert "no job of yours is running here" in node.run(IDISTRUN, "--status", code=2).err
    jobs = [node.start(IDISTRUN, "--rdzv-id", name, *sh("echo up; exec sleep 1000")) for name in ("red", "blue")]
    for job in jobs:
        job.wait_for("up")
    assert f"sh (pid {jobs[0].pid}, id red)" in node.run(IDISTRUN, "--status", code=2).err
    assert "no job of yours is called 'green'" in node.run(IDISTRUN, "--stacks", "green", code=2).err
    assert ask(node, "--status", "blue")["job"]["pid"] == jobs[1].pid
    assert ask(node, "--stacks", jobs[0].pid)["job"]["run_id"] == "red"

    # The agent itself refuses, and not just the command.
    caller = """if True:
        import os, socket, sys
        name = next(line.split("@")[1].strip() for line in open("/proc/net/unix") if "@idistrun/agent/" in line)
        os.setuid(int(sys.argv[1]))
        line = socket.socket(socket.AF_UNIX)
        line.connect("\\0" + name)
        try: line.send(b"R"); print(line.recv(1).decode())
        except ConnectionError: pass"""
    assert node.run(PYTHON, "-c", caller, 0).out == "{\n"
    if os.geteuid() == 0:
        assert not node.run(PYTHON, "-c", caller, 65534).out.strip()
    for job in jobs:
        job.signal()
    wait_all(jobs, 143)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--watch true", "--watch goes with --status"),
        ("--status a b", "'b' is one word too many"),
        ("--status --nproc-per-node 2", "--nproc-per-node is for starting a job"),
        ("--stacks --watch", "--watch goes with --status"),
        ("--hang-timeout 0 true", "expected a time above zero"),
    ],
)
def test_bad_usage(local, arguments, message):
    assert message in local.run(IDISTRUN, *arguments.split(), code=2).err


@pytest.mark.parametrize(
    ("path", "command"),
    [
        (None, "exec python observer.py"),
        ("", "exec python observer.py"),
        ("own", "exec python observer.py"),
        (None, "PYTHONPATH=$PYTHONPATH:own python observer.py"),
        (None, "PYTHONPATH=${PYTHONPATH:+$PYTHONPATH:}own python observer.py"),
        (None, "PYTHONPATH=${PYTHONPATH:-own} python observer.py"),
        (None, 'if [ -z "$PYTHONPATH" ]; then export PYTHONPATH=own; fi; python observer.py'),
        ("other", f"exec {IDISTRUN} observer.py"),
    ],
)
def test_a_script_cannot_tell_that_the_hook_is_there(local, path, command):
    local.write("observer.py", OBSERVER)
    local.write("own/sitecustomize.py", "import sys; sys.runs = getattr(sys, 'runs', 0) + 1")
    env = {} if path is None else {"PYTHONPATH": path}
    hooked, plain = (local.run(IDISTRUN, *option, *sh(command), env=env) for option in ([], ["--no-inspect"]))
    assert json.loads(hooked.out) == json.loads(plain.out) and hooked.err == ""
    assert json.loads(hooked.out)["runs"] == (path == "own" or "own" in command)


def test_a_python_without_the_hook_runs_as_ever_and_says_why_it_has_no_stack(cluster, node):
    cluster.write("napper.py", NAPPER)
    flags = "case $RANK in 0) flag=-I;; 1) flag=-S;; 2) flag=-E;; esac; exec python -u $flag napper.py"
    jobs = [
        node.start(IDISTRUN, "--nproc-per-node", 3, *sh(flags)),
        node.start(IDISTRUN, "--nproc-per-node", 3, "--no-inspect", "napper.py"),
    ]
    for job in jobs:
        job.wait_for("ready", 3)
        assert "ranks 0-2 on n1:\n    no stack: the program neither" in node.run(IDISTRUN, "--stacks", job.pid).out
    cluster.write("go", "")
    assert [job.err for job in wait_all(jobs)] == ["", ""]
