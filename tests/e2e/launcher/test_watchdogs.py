"""torchrun's watchdogs: timers set through a named pipe, and the limit on uninterruptible sleep."""

import json
import os
import shlex

import pytest
from harness import IDISTRUN
from harness.jobs import sh, start_job, verdict_of, wait_all

TIMERS = {"TORCHELASTIC_ENABLE_FILE_TIMER": 1}


def request(scope, expiry, pid="$$", signal=9):
    """Shell text that sends what FileTimerClient would."""
    rest = json.dumps({"version": 1, "scope_id": scope, "expiration_time": expiry, "signal": signal})[1:]
    return f"""echo '{{"pid":' {pid}, {shlex.quote(rest)} >"$TORCHELASTIC_TIMER_FILE" """


@pytest.mark.torch
def test_pytorchs_client_sets_and_releases_timers(cluster):
    (node,) = cluster.add_nodes("n1")
    script = cluster.write(
        "train.py",
        """
        import os, signal
        from torch.distributed.elastic import timer
        timer.configure(timer.FileTimerClient(os.environ["TORCHELASTIC_TIMER_FILE"]))
        print(os.environ["TORCHELASTIC_TIMER_FILE"])
        with timer.expires(after=600, scope="load"):
            pass
        with timer.expires(after=0.1, scope="step"):
            signal.pause()
        """,
    )
    launcher = node.run(IDISTRUN, "--max-restarts", 3, script, env=TIMERS, code=124)
    assert "hung past its timer 'step', and was sent SIGKILL" in verdict_of(launcher)
    (pipe,) = launcher.out.splitlines()
    assert not os.path.exists(pipe)


def test_an_expired_timer_is_the_root_cause_on_every_node(cluster):
    worker = sh(f"[ $RANK = 0 ] || {request('step', 1)}; exec sleep 1000")
    verdict = verdict_of(*wait_all(start_job(cluster.add_nodes("n1", "n2"), *worker, env=TIMERS), 124))
    assert "rank 1 on n2" in verdict and "timer 'step'" in verdict


def test_only_a_workers_timer_with_a_signal_that_is_still_set_ends_anything(local):
    bystander = local.start("sleep", "1000")
    # One write, so that the launcher hears of the timer and its release together.
    released = f"(TORCHELASTIC_TIMER_FILE=/dev/stdout; {request('released', 1)}; {request('released', -1)}) | cat >both"
    requests = [
        released + '; cat both >"$TORCHELASTIC_TIMER_FILE"',
        'echo nonsense >"$TORCHELASTIC_TIMER_FILE"',
        request("harmless", 1, signal=0),
        request("all", 1, pid=0),
        request("foreign", 1, pid=bystander.pid),
        request("last", 2),
    ]
    launcher = local.run(IDISTRUN, *sh("; ".join([*requests, "exec sleep 1000"])), env=TIMERS, code=124)
    assert "timer 'last'" in verdict_of(launcher)
    bystander.signal()
    bystander.wait(-15)


def test_the_timers_pipe_replaces_no_data(local):
    notes = local.write("notes", "precious")
    named = TIMERS | {"TORCHELASTIC_TIMER_FILE": notes}
    assert "would replace what is there" in local.run(IDISTRUN, "true", env=named, code=2).err
    assert notes.read_text() == "precious"
    notes.write_text("")
    local.run(IDISTRUN, "test", "-p", notes, env=named)


def test_a_worker_that_is_stuck_in_the_kernel_ends_the_job_for_good(local):
    os.mkfifo(local.folder / "pipe")
    # The parent of a vfork sleeps uninterruptibly until the child, which waits for the pipe, has executed.
    script = local.write(
        "train.py",
        """
        import os
        print("started")
        os.posix_spawn("/bin/true", ["true"], {}, file_actions=[(os.POSIX_SPAWN_OPEN, 0, "pipe", os.O_RDONLY, 0)])
        """,
    )
    limit = {"TORCHELASTIC_UNINTERRUPTIBLE_STATE_TIMEOUT": 1}
    launcher = local.run(IDISTRUN, "--max-restarts", 3, "--shutdown-timeout", 0, script, env=limit, code=124)
    assert "stuck in the kernel" in verdict_of(launcher) and launcher.out == "started\n"
