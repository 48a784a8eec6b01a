"""-H and --hostfile, through real ssh clients and servers. The remote launcher runs on a node of its own."""

import hashlib
import json
import os
import random
import re
import signal
import subprocess
from pathlib import Path

import pytest
from harness import BIN, IDISTRUN, wait_until
from harness.jobs import UNTIL_GO, WORKERS, pid_of, read_events, sh, status_of, verdict_of
from harness.sshd import Sshd

PLACE = sh("echo $RANK/$WORLD_SIZE $LOCAL_RANK/$LOCAL_WORLD_SIZE $(hostname)")
LINGER = sh("setsid sleep 1000 & echo ready; sleep 1000")


@pytest.fixture
def sshd(cluster):
    cluster.add_nodes("login", "n1", "n2")
    with Sshd(cluster) as servers:
        yield servers


@pytest.fixture
def login(cluster, sshd):
    return cluster.nodes[0]


def lines(job):
    return sorted(job.out.splitlines())


@pytest.mark.parametrize(
    ("options", "places"),
    [
        (["-np", 3, "-H", "n2:2,n1:2"], ["0/3 0/2 n2", "1/3 1/2 n2", "2/3 0/1 n1"]),
        (["-np", 3, "-H", "n1,n2"], ["0/3 0/2 n1", "1/3 1/2 n1", "2/3 0/1 n2"]),
        (["-np", 1, "-H", "n2:2,absent:2"], ["0/1 0/1 n2"]),
        (["-H", "n[1-2]", "--nproc-per-node", 1, "-p", 2222], ["0/2 0/1 n1", "1/2 0/1 n2"]),
        (["-H", "localhost:1,root@10.77.0.3:1"], ["0/2 0/1 login", "1/2 0/1 n2"]),
        (["-H", "n1:1,login:1"], ["0/2 0/1 n1", "1/2 0/1 login"]),
        (["--hostfile", "hosts"], ["0/3 0/1 n1", "1/3 0/2 n2", "2/3 1/2 n2"]),
    ],
    ids=str,
)
def test_ranks_follow_the_hosts_and_a_healthy_job_says_nothing(cluster, login, options, places):
    (cluster.folder / "hosts").write_bytes(b"\xef\xbb\xbf# ours\r\n\r\nn1\r\nn2\tslots=2  # new\r\n")
    job = login.run(IDISTRUN, *options, *PLACE)
    assert (lines(job), job.err_without_reminders) == (places, "")


@pytest.mark.torch
def test_pytorch_runs_on_hosts_that_know_no_names(cluster, login):
    for node in cluster.nodes[1:]:
        node.set_hosts(f"127.0.1.1 {node.name}")
    job = login.run(IDISTRUN, "-H", "n1:1,n2:2", WORKERS / "all_reduce.py")
    assert lines(job) == [f"rank {rank} of 3 has 6" for rank in range(3)]


def test_each_host_preloads_and_a_refusal_is_said_once(cluster, login):
    cluster.write("helper.py", "import os\nPID = os.getpid()\n")
    cluster.write("train.py", "import helper, os\nprint(helper.PID != os.getpid())\n")
    job = login.run(IDISTRUN, "-H", "n1,n2", "--preload", "helper", "train.py")
    assert (lines(job), job.err_without_reminders) == (["True", "True"], "")
    job = login.run(IDISTRUN, "-H", "n1,n2", "--preload", "absent", "train.py")
    assert lines(job) == ["False", "False"] and job.err.count("without --preload: cannot import absent") == 1


def test_the_folder_variables_and_arguments_arrive_unchanged(cluster, login):
    odd = ["", "a b", "'\"\\", "$(touch made) `touch made` $HOME", "*", "two\nlines", "--", "é", os.fsdecode(b"\xff")]
    odd += ["64(x2)", "a$$b", "--r=16", "--help"]
    folder = cluster.folder / "it's a $folder"
    folder.mkdir()
    env_file = cluster.write("env", "export FROM_FILE='a $b' # why\nBOTH=file\n")
    env = {f"ODD_{i}": text for i, text in enumerate(odd)}
    options = ["-H", "n1,n2", "--env-file", env_file, "-x", "BOTH=option", "-x", "ODD_1"]
    login.run("env", "-C", folder, IDISTRUN, *options, WORKERS / "report.py", *odd, env=env)
    for rank in range(2):
        seen = json.loads((folder / f"seen-{rank}.json").read_text())
        assert (seen["argv"], seen["cwd"]) == (odd, str(folder))
        assert seen["environment"].items() >= (env | {"FROM_FILE": "a $b", "BOTH": "option"}).items()
    assert not list(cluster.folder.rglob("made"))


@pytest.mark.parametrize("mask", [0o077, 0o002], ids=oct)
def test_the_umask_holds_for_the_workers_and_the_logs(cluster, login, mask):
    job = f"{IDISTRUN} -H n1,n2 --log-dir logs -r 3 --events events sh -c 'touch made$RANK'"
    login.run(*sh(f"umask {mask:o}; mkdir work; cd work; {job}"))
    files = [path for path in (cluster.folder / "work").rglob("*") if path.is_file()]
    assert len(files) == 7 and {path.stat().st_mode & 0o777 for path in files} == {0o666 & ~mask}


def test_a_sweep_loop_keeps_the_lines_that_no_worker_reads(login):
    job = f"{IDISTRUN} -H n1,n2 --stdin 1 sh -c '[ $RANK = 0 ] || {{ read b; echo $0 $b; }}' $a"
    assert login.run(*sh(f"seq 4 | while read a; do {job}; done")).out == "1 2\n3 4\n"


def test_no_value_or_secret_is_on_a_command_line(cluster, login):
    env_file = cluster.write("env", "TOKEN=hidden-token\n")
    worker = sh(f'echo "ready ${{#TOKEN}} ${{#KEY}} ${{#IDIST_SECRET}}"; {UNTIL_GO}')
    env = {"KEY": "hidden-key", "IDIST_SECRET": "hidden-secret"}
    job = login.start(IDISTRUN, "-H", "n1,n2", "--env-file", env_file, "-x", "KEY", *worker, env=env)
    job.wait_for("^ready 12 10 0$", 2)
    commands = cluster.processes().values()
    assert sum("BatchMode" in command for command in commands) == 2
    assert [command for command in commands if "hidden" in command] == []
    cluster.write("go", "")
    job.wait()


@pytest.mark.parametrize("mount", [f"-t tmpfs empty {BIN}", f"--bind /bin/true {IDISTRUN}"], ids=["none", "other"])
def test_a_host_without_this_binary_is_sent_it_and_keeps_no_copy(cluster, login, mount):
    cluster.nodes[2].namespaces.configure(f"mount {mount}")
    job = login.run(IDISTRUN, "-H", "n1,n2", *sh("echo $(hostname) $(readlink /proc/$PPID/exe)"))
    own, sent = lines(job)
    assert own == f"n1 {IDISTRUN}"
    assert re.fullmatch(rf"n2 {cluster.folder}/tmp/idistrun\.\w+/idistrun \(deleted\)", sent)
    assert not list((cluster.folder / "tmp").iterdir())


def test_what_login_scripts_print_is_not_the_jobs_output(cluster, login):
    cluster.write(".bashrc", f"printf welcome; echo beware >&2; touch {cluster.folder}/greeted\n")
    job = login.run(IDISTRUN, "-H", "n1,n2", "echo", "hello")
    assert (job.out, job.err_without_reminders) == ("hello\nhello\n", "")
    assert (cluster.folder / "greeted").exists()


def test_a_refused_key_is_named_and_another_can_be_given(cluster, login, sshd):
    key = (sshd.state / "user").rename(cluster.folder / "my key")
    job = login.run(IDISTRUN, "-H", "n1,n2", "touch", "ran", code=125)
    assert re.search(r"ssh to n1 failed: .*Permission denied.*\n.* -i.*ssh-copy-id n1", job.err), job
    assert not (cluster.folder / "ran").exists()
    assert len(lines(login.run(IDISTRUN, "-H", "n1,n2", "-i", key, *PLACE))) == 2


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (["-H", "n1,absent"], r"ssh to absent failed: .*Could not resolve.*\n.*spelling"),
        (["-H", "n1,10.78.0.1"], r"ssh to 10.78.0.1 failed: .*unreachable\n.*is up"),
        (["-H", "n2", "-p", 23], r"ssh to n2 failed: .*refused\n.*start sshd"),
    ],
    ids=["name", "route", "port"],
)
def test_an_unreachable_host_is_named_and_no_worker_starts(cluster, login, sshd, options, complaint):
    assert re.search(complaint, login.run(IDISTRUN, *options, "touch", "ran", code=125).err)
    sshd.wait_until_idle()
    assert not (cluster.folder / "ran").exists()


def test_an_unknown_host_key_is_not_accepted_for_the_user(login, sshd):
    (sshd.state / "known_hosts").write_text("")
    assert "check and accept it once: ssh n1 true" in login.run(IDISTRUN, "-H", "n1", "true", code=125).err


def test_a_silent_host_is_reported_and_ctrl_c_ends_the_wait(cluster, login, sshd):
    login.namespaces.configure("ip neighbour add 10.77.0.99 lladdr 02:00:00:00:00:99 dev eth0")
    job = login.start(IDISTRUN, "-H", "n1,10.77.0.99", "true")
    job.wait_for("waiting for ssh to 10.77.0.99")
    job.signal(signal.SIGINT)
    assert "interrupted before the job started" in job.wait(130).err
    sshd.wait_until_idle()


def test_a_missing_folder_or_program_is_named_with_its_host(cluster, login, sshd):
    program = cluster.write("mine/work/train", "#!/bin/sh\n", mode=0o755)
    cluster.nodes[2].namespaces.configure('mount -t tmpfs empty "$1"', cluster.folder / "mine")
    job = login.run("env", "-C", program.parent, IDISTRUN, "-H", "n1,n2", "true", code=125)
    assert f"on n2: cannot enter the working folder {program.parent}: No such file or directory; create it" in job.err
    assert re.search(r"n2.*mine/work/train", verdict_of(login.run(IDISTRUN, "-H", "n1,n2", program, code=127)))
    sshd.wait_until_idle()


@pytest.mark.parametrize("host", ["-oProxyCommand=touch made", "n1;touch", "$(touch)", "-l@n1", "n1'", "n1@-v"])
def test_a_host_name_is_never_an_option_or_shell_text(local, host):
    local.write("hosts", f"n1\n{host}\n")
    assert "expected such as n1" in local.run(IDISTRUN, "--dry-run", f"--hosts={host}", "true", code=2).err
    assert "hosts:2:" in local.run(IDISTRUN, "--dry-run", "--hostfile", "hosts", "true", code=2).err


def test_one_verdict_and_the_culprits_code_after_a_restart(cluster, login):
    script = '[ $RANK != 2 ] || { echo "broken $TORCHELASTIC_RESTART_COUNT" >&2; exit 7; }; sleep 1000'
    job = login.run(IDISTRUN, "-H", "n1:2,n2:2", "--max-restarts", 1, "--events", "events", *sh(script), code=7)
    assert job.err.count("root cause:") == 1
    assert re.match(r"idistrun: root cause: rank 2 on n2 .* code 7\n    broken 1\n", verdict_of(job)), job
    assert len(read_events(cluster.folder / "events", "verdict")) == 2


def test_signals_to_the_remote_launcher_reach_each_worker_once(login):
    script = (
        "trap 'echo usr1 $RANK' USR1; trap 'echo term $RANK; exit 0' TERM; echo ready; while :; do sleep 0.02; done"
    )
    job = login.start(IDISTRUN, "-H", "n1:2,n2:1", *sh(script))
    job.wait_for("^ready", 3)
    job.signal(signal.SIGUSR1)
    job.wait_for("^usr1", 3)
    job.signal(signal.SIGTERM)
    assert lines(job.wait())[3:] == [f"{name} {rank}" for name in ("term", "usr1") for rank in range(3)]


@pytest.mark.parametrize(("option", "readers"), [("0", [0]), ("2", [2]), ("all", [0, 1, 2]), ("none", [])])
def test_stdin_reaches_its_ranks_whole(cluster, login, option, readers):
    content = random.Random(1).randbytes(3_000_000)
    (cluster.folder / "input").write_bytes(content)
    with (cluster.folder / "input").open("rb") as stdin:
        job = login.run(IDISTRUN, "-H", "n1:2,n2:1", "--stdin", option, *sh("echo $RANK $(md5sum)"), stdin=stdin)
    assert lines(job) == [f"{i} {hashlib.md5(content if i in readers else b'').hexdigest()} -" for i in range(3)]


def test_a_signal_passes_input_that_nobody_reads(cluster, login):
    with Path("/dev/zero").open("rb") as stdin:
        job = login.start(
            IDISTRUN, "-H", "n1,n2", *sh("head -c 2000000 >/dev/null; echo ready; sleep 1000"), stdin=stdin
        )
    job.wait_for("^ready", 2)
    job.signal(signal.SIGTERM)
    job.wait(143)


def test_lines_of_several_hosts_never_mix(login):
    job = login.run(IDISTRUN, "-H", "n1:2,n2:2", *sh('seq -f "%0300g $RANK" 3000; seq -f "%0300g $RANK" 3000 >&2'))
    expected = sorted(f"{number:0300} {rank}" for rank in range(4) for number in range(1, 3001))
    assert lines(job) == sorted(job.err_without_reminders.splitlines()) == expected


def test_killing_the_remote_launcher_leaves_nothing_on_any_host(login, sshd):
    job = login.start(IDISTRUN, "-H", "login,n1,n2", *LINGER, stdin=subprocess.PIPE)
    job.wait_for("^ready", 3)
    job.signal(signal.SIGKILL)
    job.wait(-signal.SIGKILL)
    sshd.wait_until_idle()


def test_cutting_the_remote_launchers_link_leaves_nothing_on_any_host(login, sshd):
    job = login.start(IDISTRUN, "-H", "n1,n2", "--node-timeout", 3, *LINGER)
    job.wait_for("^ready", 2)
    login.cut_off()
    assert "the connection to n" in verdict_of(job.wait(125))
    sshd.wait_until_idle()


def test_a_lost_host_is_the_root_cause(cluster, login, sshd):
    job = login.start(IDISTRUN, "-H", "n1,n2", "--node-timeout", 3, *LINGER)
    job.wait_for("^ready", 2)
    cluster.nodes[2].cut_off()
    assert "n2" in verdict_of(job.wait(125)).splitlines()[0]
    sshd.wait_until_idle()


def freeze(agent):
    """With its guardian, which would else wake it."""
    pids = [int(status_of(agent, "PPid")), agent]
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    return pids


def test_what_a_remote_worker_left_running_finishes_after_the_remote_launcher_has_returned(cluster, login, sshd):
    job = login.run(IDISTRUN, "-H", "n1,login", *sh(f"({UNTIL_GO}; echo late) & echo early"))
    files = [Path(name) for name in job.wait_for(r"left running: sh \(pid.* output goes to (\S+);", 2)]
    cluster.write("go", "")
    wait_until(lambda: [file.read_text() for file in files] == ["late\n"] * 2, "both have finished")
    for file in files:
        file.unlink()
    assert job.out == "early\n" * 2
    sshd.wait_until_idle()
    cluster.wait_until_empty()


@pytest.mark.parametrize("options", [[], ["--min-np", 2]], ids=["fixed", "elastic"])
def test_usr1_ends_a_remote_launcher_that_waits_for_a_host_with_75(cluster, login, options):
    cluster.write("bin/ssh", "#!/bin/sh\ntouch called; exec sleep 1000\n", mode=0o755)
    job = login.start(IDISTRUN, "-H", "login,n2", *options, "/bin/echo", env={"PATH": f"{cluster.folder}/bin:/bin"})
    wait_until((cluster.folder / "called").exists, "the login has begun")
    job.signal(signal.SIGUSR1)
    assert job.wait(75).out == "" and "SIGUSR1 came before the job started" in job.err


def test_a_stuck_launcher_does_not_hold_the_remote_launcher(login, sshd):
    job = login.start(IDISTRUN, "-H", "n1,login", "--node-timeout", 3, *sh("echo $(hostname) $PPID; sleep 1000"))
    freeze(pid_of(job, "login"))
    job.wait_for("^n1")
    assert "login" in verdict_of(job.wait(125)).splitlines()[0]
    sshd.wait_until_idle()


def test_a_stop_signal_ends_a_remote_launcher_whose_only_node_is_stuck(login, sshd):
    # On stderr, the line comes after the node's report that the job has started.
    job = login.start(
        IDISTRUN, "-H", "n1", "--node-timeout", 3, "--shutdown-timeout", 0, *sh("echo n1 $PPID >&2; sleep 1000")
    )
    frozen = freeze(pid_of(job, "n1"))
    job.signal(signal.SIGTERM)
    assert "did not stop" in verdict_of(job.wait(125))
    for pid in frozen:
        os.kill(pid, signal.SIGCONT)
    sshd.wait_until_idle()


def test_dry_run_shows_the_hosts_and_calls_none(cluster):
    (node,) = cluster.add_nodes("login")
    cluster.write("bin/ssh", "#!/bin/sh\ntouch called\n", mode=0o755)
    job = node.run(IDISTRUN, "--dry-run", "-H", "login:1,me@n2:2", "-p", 2222, "/bin/true", env={"PATH": "bin:/bin"})
    assert "login is started here" in job.out
    assert re.search(r"n2 is started by: ssh .* -p 2222 -l me -- n2 ", job.out), job
    assert not (cluster.folder / "called").exists()
