"""--preload: the option, and the fork server through restarts, signals and kills."""

import os
import re
import signal
from pathlib import Path

import pytest
from harness import IDISTRUN, wait_until
from harness.jobs import agent_of, pid_of, read_events, status_of, verdict_of
from harness.preload import PRELOAD, REFUSAL, kinds, write_job


def server_of(launcher):
    return int(launcher.wait_for(r"the fork server is pid (\d+)")[0])


def test_a_prefix_that_fits_an_older_option_still_means_that_one(local):
    assert re.search(r"\d\d:\d\d.*hello", local.run(IDISTRUN, "--pre", "echo", "hello").out)


def test_one_import_serves_every_generation_and_nothing_of_one_is_left_in_the_next(local):
    script = """
        import random, subprocess, sys
        print("draw", random.random())
        if os.path.exists("stray"): assert not os.path.exists("/proc/" + open("stray").read())
        open("stray", "w").write(str(subprocess.Popen(["setsid", "sleep", "1000"]).pid))
        sys.exit(generation < 2)
    """
    script = write_job(local, script, "open('imports', 'a').write('x')\n")
    job = local.run(*PRELOAD, "--no-keep-descendants", "--max-restarts", 2, "--events", "events", script)
    assert kinds(job).count("forked0") == 3 and (local.folder / "imports").read_text() == "x"
    assert len(set(re.findall("draw .*", job.out))) == 3
    exits = read_events(local.folder / "events", "exit")
    assert [event["pid"] for event in exits] == [int(pid) for pid in re.findall(r"forked0 (\d+)", job.out)]
    assert all(event["cpu_seconds"] > 0 for event in exits)


def test_a_server_that_dies_harms_no_worker_and_later_ones_start_fresh(local):
    script = write_job(local, "wait_for('go'); exit(generation == 0)")
    job = local.start(*PRELOAD, "--verbose", "--max-restarts", 1, script)
    pid_of(job, "forked0")
    os.kill(server := server_of(job), signal.SIGKILL)
    wait_until(lambda: not os.path.exists(f"/proc/{server}"), "the server is gone")
    local.write("go", "")
    assert kinds(job.wait()) == ["forked0", "fresh0"]
    assert re.search(f"{REFUSAL}the fork server on .* was killed by SIGKILL\n", job.err)


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGKILL], ids=lambda number: number.name)
def test_a_process_that_stands_by_takes_no_signal_along_and_is_replaced_if_killed(local, number):
    script = write_job(local, "wait_for('go'); exit(generation == 0)")
    job = local.start(*PRELOAD, "--verbose", "--max-restarts", 1, script)
    server, agent = server_of(job), agent_of(job)
    known = {server, pid_of(job, "forked0")}
    children = Path(f"/proc/{agent}/task/{agent}/children")
    [standby] = wait_until(lambda: {*map(int, children.read_text().split())} - known, "a process stands by")
    wait_until(lambda: len(os.listdir(f"/proc/{server}/fd")) == 4 and status_of(server, "State") == "S", "all is still")
    os.kill(standby, number)
    wait_until(lambda: number != signal.SIGKILL or not os.path.exists(f"/proc/{standby}"), "it is gone")
    local.write("go", "")
    second = int(job.wait().wait_for(r"^forked0 (\d+)", 2)[1])
    assert (second == standby) == (number != signal.SIGKILL) and REFUSAL not in job.err


@pytest.mark.parametrize(("victim", "code"), [("guardian", -9), ("agent", 125), ("worker", 137)])
def test_nothing_is_left_after_a_kill(local, victim, code):
    script = write_job(local, "os.system('setsid sleep 1000 &'); say('ready'); wait_for('never')")
    job = local.start(*PRELOAD, "--nproc-per-node", 2, script)
    pids = {"worker": pid_of(job, "ready1"), "guardian": job.pid, "agent": agent_of(job)}
    pid_of(job, "ready0")
    os.kill(pids[victim], signal.SIGKILL)
    assert "forked1" in kinds(job.wait(code))
    if victim == "worker":
        assert "rank 1 on" in verdict_of(job) and "SIGKILL from outside" in job.err
    else:
        local.wait_until_empty()


def test_signals_reach_workers_and_spare_the_server(local):
    script = """
        import signal
        signal.signal(signal.SIGUSR1, lambda *_: say("noticed"))
        signal.signal(signal.SIGTERM, lambda *_: exit())
        say(f"ready{generation}-")
        wait_for(f"fail{generation}")
        exit(1)
    """
    job = local.start(*PRELOAD, "--verbose", "--max-restarts", 1, write_job(local, script))
    pid_of(job, "ready0-0")
    # As a scheduler does, which signals every process.
    os.kill(server_of(job), signal.SIGUSR1)
    job.signal(signal.SIGUSR1)
    pid_of(job, "noticed0")
    local.write("fail0", "")
    job.wait_for("^noticed0", 2)
    job.signal(signal.SIGTERM)
    assert kinds(job.wait()) == ["forked0", "forked0", "noticed0", "noticed0", "ready0-0", "ready1-0"]


@pytest.mark.parametrize(("number", "code"), [(signal.SIGTERM, 143), (signal.SIGUSR1, 75)], ids=["TERM", "USR1"])
def test_a_stop_does_not_wait_for_the_import(local, number, code):
    script = write_job(local, helper="import time\nopen('importing', 'w')\ntime.sleep(1000)\n")
    job = local.start(*PRELOAD, "--events", "events", "--max-restarts", 1, script)
    wait_until(lambda: read_events(local.folder / "events", "generation"), "the generation has begun")
    wait_until((local.folder / "importing").exists, "the import has begun")
    job.signal(number)
    assert job.wait(code).out == "" and REFUSAL not in job.err


def test_kept_descendants_are_spared_and_the_server_is_not(local):
    script = write_job(local, "os.system('setsid sleep 1000 >/dev/null 2>&1 &')")
    assert kinds(local.run(*PRELOAD, script)) == ["forked0"]
    wait_until(lambda: list(local.processes().values()) == ["sleep 1000 "], "only the descendant is left")
    local.kill_all()


def test_the_option_is_checked_and_shown_by_a_dry_run(local):
    script = write_job(local, helper="open('imported', 'w')\n")
    job = local.run(IDISTRUN, "--preload", "a, b.c", "--preload=helper", "--dry-run", script)
    assert "\npreload: a, b.c, helper\n" in job.out and not (local.folder / "imported").exists()
    assert local.run(*PRELOAD, "--dry-run", "true").err.startswith(REFUSAL)
    bound = [*PRELOAD, "--dry-run", "--nproc-per-node", 2, "--bind", "core", script]
    if len(os.sched_getaffinity(0)) > 1:
        assert "with OMP_PLACES" in local.run(*bound, env={"OMP_PLACES": "cores"}).err
    assert "another program" in local.run(*PRELOAD, "--dry-run", "-np", 2, "python", "-m", "step$local_rank").err
    for bad in "helper.py", "a b", "a,,b", "src/helper", "a;print(1)":
        assert "expected the names of Python modules" in local.run(IDISTRUN, "--preload", bad, script, code=2).err


@pytest.mark.torch
def test_the_server_and_its_spare_forks_leave_nothing_in_dev_shm(cluster):
    (node,) = cluster.add_nodes("n1")
    job = node.run(IDISTRUN, "--preload", "torch", "--max-restarts", 1, cluster.write("train.py", "import torch"))
    assert (job.err, node.run("ls", "-A", "/dev/shm").out) == ("", "")
