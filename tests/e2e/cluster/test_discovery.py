"""Elastic jobs under an ssh remote launcher, through real ssh servers."""

import os
import signal
import subprocess

import pytest
from harness import IDISTRUN
from harness.jobs import UNTIL_GO, sh, verdict_of
from harness.sshd import Sshd

SAY = "echo $(hostname) $RANK/$WORLD_SIZE restarts $TORCHELASTIC_RESTART_COUNT agent $PPID"
WORKER = sh(f"{SAY}; {UNTIL_GO}")
SCRIPT = ["--host-discovery-script", "list hosts"]


@pytest.fixture
def sshd(cluster):
    cluster.add_nodes("login", "n1", "n2", "n3")
    with Sshd(cluster) as servers:
        yield servers
        servers.wait_until_idle()


@pytest.fixture
def login(cluster, sshd):
    cluster.write("list hosts", "#!/bin/sh\ncat hosts\n", mode=0o755)
    return cluster.nodes[0]


def list_hosts(cluster, *lines):
    cluster.write("hosts.new", "\n".join(lines)).rename(cluster.folder / "hosts")


def wait_for_world(job, *hosts):
    """Waits for a generation with one rank on each of `hosts`, in that order. Returns each one's agent."""
    pattern = rf"^{{}} {{}}/{len(hosts)} restarts 0 agent (\d+)$"
    return [int(job.wait_for(pattern.format(host, rank))[-1]) for rank, host in enumerate(hosts)]


def test_the_job_follows_the_script_and_stdin_follows_rank_0(cluster, login):
    list_hosts(cluster, "n1", "n2:1")
    worker = sh(f"{SAY}; [ $RANK != 0 ] || while read -r line; do echo $(hostname) read $line; done; {UNTIL_GO}")
    job = login.start(IDISTRUN, "-np", 2, "--min-np", 1, *SCRIPT, *worker, stdin=subprocess.PIPE)
    wait_for_world(job, "n1", "n2")
    job.popen.stdin.write(b"one\n")
    job.wait_for("^n1 read one")

    list_hosts(cluster, "n2:1")
    wait_for_world(job, "n2")
    job.popen.stdin.write(b"two\n")
    job.wait_for("^n2 read two")

    (cluster.folder / "hosts").unlink()
    job.wait_for("exited with code 1: cat: hosts: No such file or directory; its last list stays")

    # The first listener is gone, and the job cannot spare n2 until n3 is in.
    list_hosts(cluster, "n3:2")
    job.wait_for("n2 is no longer listed, but stays")
    wait_for_world(job, "n3", "n3")
    job.popen.stdin.close()
    cluster.write("go", "")
    assert "root cause" not in job.wait().err


def test_a_lost_first_host_is_called_again_and_an_absent_one_does_no_harm(cluster, login):
    options = ["--nnodes", "2:3", "-H", "absent,n1,n2,n3", "--blacklist-cooldown-range", 1, 2]
    job = login.start(IDISTRUN, *options, *WORKER)
    job.wait_for("ssh to absent failed: .*Could not resolve")
    os.kill(wait_for_world(job, "n1", "n2", "n3")[0], signal.SIGKILL)
    job.wait_for("n1 is not called again for 1 s")
    wait_for_world(job, "n2", "n3", "n1")
    cluster.write("go", "")
    job.wait()


def test_the_verdict_is_the_jobs_and_not_that_of_a_host_that_was_cut_off(cluster, login):
    worker = sh(f"{SAY}; {UNTIL_GO}; [ $RANK != 1 ] || exit 7")
    job = login.start(IDISTRUN, "--nnodes", "2:3", "-H", "n1,n2,n3", "--node-timeout", 3, *worker)
    wait_for_world(job, "n1", "n2", "n3")
    cluster.nodes[1].cut_off()
    job.wait_for(r"^n[23] [01]/2 ", 2)
    cluster.write("go", "")
    assert "rank 1 on n3" in verdict_of(job.wait(7))


def test_a_spare_waits_and_term_to_the_remote_launcher_ends_the_whole_job(login):
    job = login.start(IDISTRUN, "-np", 2, "--min-np", 1, "--max-np", 2, "-H", "n1:1,n2:1,n3:1", *WORKER)
    job.wait_for("waits until it is needed")
    job.wait_for(r"^n\d [01]/2 ", 2)
    job.signal(signal.SIGTERM)
    assert "not called again" not in job.wait(143).err


def test_horovodrun_restarts_after_a_failure_up_to_the_reset_limit(cluster, login):
    list_hosts(cluster, "localhost:1", "n1:1")
    (cluster.folder / "horovodrun").symlink_to(IDISTRUN)
    script = (
        "echo try $TORCHELASTIC_RESTART_COUNT of $HOROVOD_SIZE $HOROVOD_ELASTIC; [ $RANK != 1 ] || exit 7; sleep 1000"
    )
    job = login.run("./horovodrun", "-np", 2, "--max-np", 2, "--reset-limit", 1, *SCRIPT, *sh(script), code=7)
    assert [line for line in job.out.splitlines() if line.startswith("[1]")] == [
        f"[1]<stdout>:try {count} of 2" for count in range(2)
    ]


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (["echo no quota >&2; exit 3"], "--host-discovery-script exited with code 3: no quota"),
        (["echo 'n1;reboot'"], "printed no list of hosts: output:1:"),
        (["yes"], "printed more than the limit"),
        (["sleep 1000", "--start-timeout", 0.2], "did not end in time"),
        (["true", "--elastic-timeout", 0.2], "too few hosts came: 0 of 0 listed hosts are ready"),
    ],
    ids=["fails", "garbage", "endless", "hangs", "empty"],
)
def test_a_script_that_yields_no_hosts_is_explained(cluster, options, complaint):
    (node,) = cluster.add_nodes("login")
    assert complaint in node.run(IDISTRUN, "-np", 2, "--host-discovery-script", *options, "true", code=125).err


def test_a_list_past_the_limit_of_workers_is_a_usage_error(local):
    job = local.run(IDISTRUN, "--min-np", 1, "--host-discovery-script", "echo localhost:4097", "true", code=2)
    assert "printed a list that is refused: output:1:" in job.err
