"""What workers leave running is left to finish after a success, and ended otherwise."""

import os
import re
import signal

import pytest
from harness import IDISTRUN, wait_until
from harness.jobs import UNTIL_GO, pid_of, read_events, sh, start_job, wait_all
from harness.process import is_alive

UPLOAD = f"({UNTIL_GO}; echo uploaded; echo noted >&2; touch done)"
# In a session of its own, without its parent, and deaf to TERM.
DAEMON = """(setsid sh -c 'trap "" TERM; echo $$ > pid$RANK; exec sleep 1000' >/dev/null 2>&1 &)
until [ -s pid$RANK ]; do sleep 0.02; done
"""


def test_the_launcher_returns_and_a_background_upload_finishes_with_its_output(local):
    launcher = local.start(IDISTRUN, "--events", "events", *sh(f"{UPLOAD} & echo child $!"))
    child = pid_of(launcher, "child")
    wait_until(lambda: launcher.code == 0, "the launcher has returned")
    (warning,) = read_events(local.folder / "events", "warning")
    assert f"left running: sh (pid {child})" in warning["text"]
    assert "uploaded" not in launcher.out and local.run(IDISTRUN, "--status", launcher.pid, code=None).code != 0
    local.write("go", "")
    assert launcher.wait().out.endswith("uploaded\n")
    assert launcher.err == f"idistrun: {warning['text']}\nnoted\n"
    local.wait_until_empty()


def test_the_jobs_own_output_is_complete_when_the_launcher_returns(local):
    local.run(*sh(f"{IDISTRUN} --tee 1 --log-dir logs sh -c '{UPLOAD} & printf last' >out 2>err"))
    assert (local.folder / "out").read_text().strip() == "[default0]:last"
    local.write("go", "")
    local.wait_until_empty()
    assert [log.read_text() for log in local.folder.glob("logs/**/stdout.log")] == ["lastuploaded\n"]


def test_a_stream_that_no_leftover_holds_ends_with_the_launcher(local):
    local.write("worker", f"{UPLOAD} >/dev/null & echo result")
    launcher = local.start(*sh(f'echo "got $({IDISTRUN} sh ./worker)"; touch go'))
    assert launcher.wait().out == "got result\n" and launcher.err.endswith("noted\n")
    local.wait_until_empty()


@pytest.mark.parametrize(
    ("options", "code", "is_spared"),
    [([], 0, True), (["--keep-descendants"], 0, True), (["--no-keep-descendants"], 0, False), ([], 1, False)],
)
def test_a_daemon_is_spared_only_after_a_success(local, options, code, is_spared):
    launcher = local.run(IDISTRUN, *options, *sh(f"{DAEMON}exit {code}"), code=code)
    pid = int((local.folder / "pid0").read_text())
    assert re.findall("left running: (.*);", launcher.err) == [f"sleep (pid {pid})"] * is_spared
    assert list(local.processes()) == [pid] * is_spared
    local.kill_all()


@pytest.mark.parametrize(
    ("ending", "code"), [("exit 7", 7), ("kill -TERM $PPID", 0), ("kill -USR1 $PPID", 75), ("restart", 0)]
)
def test_a_node_that_has_succeeded_ends_its_leftovers_when_the_job_does_not(cluster, ending, code):
    script = sh(f"""
        if [ $IDIST_GENERATION = 1 ]; then ! kill -0 $(cat pid1) 2>/dev/null; exit; fi
        if [ $RANK = 1 ]; then {DAEMON} exit 0; fi
        trap 'exit 0' TERM; trap 'exit 75' USR1; {UNTIL_GO}
        {ending.replace("restart", "exit 1")}; while :; do sleep 0.02; done""")
    restarts = int(ending == "restart")
    launchers = start_job(cluster.add_nodes("n1", "n2"), "--max-restarts", restarts, "--verbose", *script)
    launchers[1].wait_for("still running, and spared")
    pid = int((cluster.folder / "pid1").read_text())
    assert is_alive(pid)
    cluster.write("go", "")
    wait_all(launchers, code)
    assert not is_alive(pid)


def test_the_jobs_port_is_free_while_leftovers_finish(cluster):
    nodes = cluster.add_nodes("n1", "n2")
    first = start_job(nodes, *sh(f"{UPLOAD} &"))
    wait_until(lambda: all(each.code == 0 for each in first), "the launchers have returned")
    wait_all(start_job(nodes, "true"))
    cluster.write("go", "")
    assert [each.out for each in wait_all(first)] == ["uploaded\n"] * 2
    cluster.wait_until_empty()


def test_a_signal_ends_the_agent_that_stayed_behind_and_spares_the_leftover(local):
    launcher = local.start(IDISTRUN, *sh("sleep 1000 & echo child $!; echo agent $PPID"))
    wait_until(lambda: launcher.code == 0, "the launcher has returned")
    os.kill(pid_of(launcher, "agent"), signal.SIGTERM)
    launcher.wait()
    assert list(local.processes()) == [pid_of(launcher, "child")]
    local.kill_all()


def test_the_callers_lock_is_free_although_a_leftover_runs(local):
    caller = local.start("flock", "lock", IDISTRUN, *sh(f"({UNTIL_GO}) &"))
    wait_until(lambda: caller.code == 0, "the launcher has returned")
    local.run("flock", "--nonblock", "lock", "true")
    local.write("go", "")
    local.wait_until_empty()
