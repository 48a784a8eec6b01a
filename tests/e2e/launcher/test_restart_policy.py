"""Which failures are retried and how soon, and the user's commands around them."""

import os
import re
import signal

import pytest
from harness import IDISTRUN, wait_until
from harness.elastic import ElasticJob
from harness.jobs import UNTIL_GO, read_events, sh, start_job, verdict_of, wait_all
from harness.library import PACKAGE

RECORD = 'cat >> reports; echo "$IDIST_FAILURE_CODE $IDIST_FAILURE_NODE $IDIST_FAILURE_RANK $IDIST_FAILURE_IS_FINAL"'


def test_a_stop_signal_ends_the_pause_between_quick_restarts(local):
    launcher = local.start(IDISTRUN, "--max-restarts", 100, "--restart-backoff", "1h", *sh("exit 3"))
    launcher.wait_for(r"^idistrun: 4 failures in quick succession; waiting 1 s before restart 4 of 100$")
    launcher.signal()
    assert "exited with code 3" in launcher.wait(None).err
    assert launcher.code in (143, 3)  # on a slow machine, the signal may find the next failure


@pytest.mark.parametrize(
    "steps",
    [
        "for step in range(8):\n    idistrun.heartbeat(step)",
        "state = idistrun.State(step=0)\nwhile state.step < 7:\n    state.step += 1\n    state.commit()",
    ],
    ids=["redone", "kept"],
)
def test_the_same_failure_at_the_same_step_ends_the_job(local, steps):
    script = local.write("a.py", f"import os, idistrun\n{steps}\nraise ValueError(f'nan in process {{os.getpid()}}')")
    launcher = local.run(IDISTRUN, "--max-restarts", 9, "--restart-backoff", 0, script, env=PACKAGE, code=1)
    assert "after 2 restarts\nidistrun: no restart follows, since the same failure came 3 times in a row at step 7" in (
        verdict_of(launcher)
    )


@pytest.mark.parametrize("ending", ["os.kill(os.getpid(), 9)", "1 / 0"])
def test_a_job_that_gets_further_is_neither_slowed_nor_ended(local, ending):
    text = f"""
        import os, idistrun
        step = int(os.environ["IDIST_GENERATION"])
        idistrun.heartbeat(step)
        step == 6 or {ending}
        """
    script = local.write("a.py", text)
    launcher = local.run(IDISTRUN, "--max-restarts", 6, "--same-failure-limit", 2, script, env=PACKAGE)
    assert "quick succession" not in launcher.err


def test_a_fatal_code_is_not_retried_on_any_node(cluster):
    script = sh("[ $RANK = 1 ] || exec sleep 1000; exit $((63 + IDIST_GENERATION))")
    launchers = start_job(cluster.add_nodes("n1", "n2"), "--max-restarts", 5, "--fatal-exit-codes", "2,64-78", *script)
    verdict = verdict_of(*wait_all(launchers, 64))
    assert "after 1 restart\nidistrun: no restart follows, since --fatal-exit-codes has 64" in verdict


def test_each_failure_is_handed_to_the_command_once_and_as_text(cluster):
    script = sh("[ $RANK = 1 ] || exec sleep 1000; echo '$(touch ran) `touch ran`' >&2; exit $((7 + IDIST_GENERATION))")
    launchers = start_job(cluster.add_nodes("n1", "n2"), "--max-restarts", 1, "--on-failure", RECORD, *script)
    wait_all(launchers, 8)
    assert re.findall(r"(?m)^\d+ n.*", launchers[0].err + launchers[1].err) == ["7 n2 1 0", "8 n2 1 1"]
    reports = (cluster.folder / "reports").read_text()
    assert reports.count("root cause: rank 1 on n2") == reports.count("$(touch ran) `touch ran`") == 2
    assert reports.endswith(verdict_of(launchers[1])) and not (cluster.folder / "ran").exists()


def test_one_node_reports_a_lost_coordinator(cluster):
    launchers = start_job(cluster.add_nodes("n1", "n2", "n3"), "--on-failure", RECORD, *sh("echo up; exec sleep 1000"))
    for launcher in launchers:
        launcher.wait_for("^up")
    launchers[0].signal(signal.SIGKILL)
    wait_all(launchers[1:], 125)
    assert (cluster.folder / "reports").read_text().count("root cause") == 1
    cluster.wait_until_empty()


def test_a_remote_launcher_waits_for_the_command(cluster, launch):
    options = ["--on-failure", f"echo begun; {UNTIL_GO}; {RECORD}", "--on-failure-timeout", "1h"]
    launcher = cluster.nodes[0].start(*launch, *options, *sh("[ $RANK = 1 ] || exec sleep 1000; exit 7"))
    launcher.wait_for("begun")
    cluster.write("go", "")
    assert "7 n2 1 1" in launcher.wait(7).err


def test_the_command_neither_holds_up_a_restart_nor_changes_the_code(local):
    options = ["--max-restarts", 1, "--on-failure", f"{UNTIL_GO}; echo no mail; exit 9", "--on-failure-timeout", "1h"]
    launcher = local.run(IDISTRUN, *options, *sh("[ $IDIST_GENERATION = 1 ] && touch go"))
    assert "--on-failure exited with code 9: no mail" in launcher.err
    launcher = local.run(IDISTRUN, "--on-failure", "sleep 1000", "--on-failure-timeout", 0.1, *sh("exit 7"), code=7)
    assert "--on-failure did not end within 0.1 s (--on-failure-timeout)" in launcher.err
    local.wait_until_empty()


def test_a_success_and_a_stop_are_no_failures(local):
    local.run(IDISTRUN, "--on-failure", RECORD, "true")
    launcher = local.start(IDISTRUN, "--on-failure", RECORD, *sh("echo up; exec sleep 1000"))
    launcher.wait_for("^up")
    launcher.signal()
    launcher.wait(143)
    assert not (local.folder / "reports").exists()


def test_a_node_that_fails_its_check_at_a_restart_starts_no_worker_and_ends_the_job(cluster):
    check = 'echo "${IDIST_SECRET:-no GPU} for $LOCAL_WORLD_SIZE"; [ ! -e "bad.$(hostname)" ]'
    script = sh("[ $RANK = 1 ] || exec sleep 1000; echo ran; touch bad.n2; exit 1")
    options = ["--max-restarts", 5, "--health-check", check]
    launchers = wait_all(start_job(cluster.add_nodes("n1", "n2"), *options, *script, env={"IDIST_SECRET": "s"}), 125)
    assert "rank 1 on n2 did not start: --health-check exited with code 1: no GPU for 1;" in verdict_of(*launchers)
    assert launchers[1].out == "ran\n"


def test_an_elastic_job_goes_on_without_the_nodes_that_fail_their_check(cluster):
    n1, n2, n3, n4 = cluster.add_nodes("n1", "n2", "n3", "n4")
    job = ElasticJob(cluster, "2:2", "--max-restarts", 1, "--health-check", '[ ! -e "sick.$(hostname)" ]')
    job.start(n1, n2)
    first = job.wait_for_nodes("n1", "n2")
    worker = job.worker_on(first[1])
    cluster.write("sick.n3", "")
    job.start(n3, n4)
    assert "--health-check exited with code 1; repair this node" in job["n3"].wait(125).err
    job["n4"].wait_for("waits until it is needed")
    assert "n3" not in [event["node"] for event in read_events(cluster.folder / "events.n1", "join")]
    cluster.write("sick.n2", "")
    os.kill(worker, signal.SIGKILL)
    last = job.wait_for_nodes("n1", "n4")
    assert last[0]["restarts"] == 1 and job.worker_on(last[0]) and job.worker_on(last[1])
    job.finish("n1", "n2", "n4")


@pytest.mark.parametrize("nodes", [[], ["--nnodes", "1:2", "--rdzv-endpoint", "n1"]], ids=["fixed", "elastic"])
@pytest.mark.parametrize(
    ("options", "number", "code"),
    [
        ([], signal.SIGTERM, 143),
        ([], signal.SIGUSR1, 75),
        ([], signal.SIGKILL, -9),
        (["--time-limit", 0.3], None, 124),
        (["--health-check-timeout", 0.1], None, 125),
    ],
)
def test_a_check_that_hangs_does_not_outlast_the_job(cluster, nodes, options, number, code):
    check = ["--health-check", "touch checking; sleep 1000"]
    launcher = cluster.add_nodes("n1")[0].start(IDISTRUN, *nodes, *options, *check, "echo", "ran")
    if number:
        wait_until((cluster.folder / "checking").exists, "the check runs")
        launcher.signal(number)
    assert not launcher.wait(code).out
    cluster.wait_until_empty()
