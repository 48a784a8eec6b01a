"""Signals reach workers as promised, and nothing outlives the launcher."""

import os
import shutil
import signal
from pathlib import Path

import pytest
from harness import IDISTRUN, wait_until
from harness.jobs import (
    UNTIL_GO,
    agent_of,
    lines_of,
    pid_of,
    read_events,
    sh,
    start_job,
    status_of,
    verdict_of,
    wait_all,
)
from harness.stalls import held, stalled

# Two children that ignore TERM. One has a session of its own, and has lost its parent.
STUBBORN_CHILDREN = """
sh -c 'trap "" TERM; echo child $$; exec sleep 1000' &
(setsid sh -c 'trap "" TERM; echo child $$; exec sleep 1000' &)
"""
IDLE = "echo ready; while :; do sleep 0.05 & wait; done"


@pytest.mark.parametrize(
    ("target", "number", "code"),
    [
        ("guardian", signal.SIGTERM, 143),
        ("guardian", signal.SIGKILL, -9),
        ("group", signal.SIGKILL, -9),
        ("agent", signal.SIGKILL, 125),
    ],
)
def test_nothing_is_left_however_the_launcher_ends(local, target, number, code):
    launcher = local.start(IDISTRUN, "--nproc-per-node", 2, *sh(STUBBORN_CHILDREN + "exec sleep 1000"))
    launcher.wait_for("^child", 4)
    os.kill({"guardian": launcher.pid, "group": -launcher.pid, "agent": agent_of(launcher)}[target], number)
    launcher.wait(code)
    if code < 0:
        local.wait_until_empty()
    assert not local.processes()


def test_the_children_of_workers_end_when_both_halves_of_the_launcher_are_killed(local):
    launcher = local.start(IDISTRUN, "--nproc-per-node", 2, "--verbose", *sh("sleep 1000 & echo ready; wait"))
    launcher.wait_for("^ready|started as pid", 4)
    agent = agent_of(launcher)
    launcher.signal(signal.SIGSTOP)
    wait_until(lambda: status_of(launcher.pid, "State") == "T", "the guardian cannot clean up")
    os.kill(agent, signal.SIGKILL)
    launcher.signal(signal.SIGKILL)
    launcher.wait(-9)
    local.wait_until_empty()


def test_the_background_jobs_of_a_shell_that_became_the_launcher_are_spared(local):
    launcher = local.run(*sh(f"sleep 1000 >/dev/null 2>&1 & echo job $!; exec {IDISTRUN} false"), code=1)
    assert list(local.processes()) == [pid_of(launcher, "job")]
    os.kill(pid_of(launcher, "job"), signal.SIGKILL)
    local.wait_until_empty()


@pytest.mark.parametrize("name", ["INT", "TERM", "HUP", "QUIT"])
def test_a_stop_signal_to_one_node_reaches_every_worker_and_their_success_is_ours(cluster, name):
    script = sh(f"trap 'echo got$RANK; exit 0' {name}; {IDLE}")
    launchers = start_job(cluster.add_nodes("n1", "n2"), "--nproc-per-node", 2, "--max-restarts", 1, *script)
    for launcher in launchers:
        launcher.wait_for("^ready", 2)
    launchers[1].signal(signal.Signals[f"SIG{name}"])
    assert lines_of(wait_all(launchers)) == ["got0", "got1", "got2", "got3"] + ["ready"] * 4


def test_workers_that_die_of_a_forwarded_signal_are_not_restarted(local):
    launcher = local.start(IDISTRUN, "--max-restarts", 5, *sh("echo ready; exec sleep 1000"))
    launcher.wait_for("ready")
    launcher.signal(signal.SIGINT)
    assert verdict_of(launcher.wait(130)).endswith("received SIGINT, and passed it on\nidistrun: rank 0 was stopped\n")
    assert launcher.out == "ready\n"


def test_under_nohup_a_hangup_is_ignored_by_all(local):
    launcher = local.start("nohup", IDISTRUN, *sh(f"trap 'kill -HUP $$; echo alive; exit 0' USR1; {IDLE}"))
    launcher.wait_for("ready")
    for pid in launcher.pid, agent_of(launcher):
        os.kill(pid, signal.SIGHUP)
    launcher.signal(signal.SIGUSR1)
    assert launcher.wait().out == "ready\nalive\n"


@pytest.mark.parametrize("senders", ["one node", "all nodes", "all launcher processes"])
def test_usr1_reaches_each_worker_once_and_not_its_children(cluster, senders):
    script = sh("""
        sleep 1000 & child=$!
        trap 'echo usr1 $RANK' USR1; trap 'kill -0 $child && echo child lives; kill $child; exit 0' USR2
        echo ready; while :; do sleep 0.05 & wait $!; done""")
    launchers = start_job(cluster.add_nodes("n1", "n2"), "--nproc-per-node", 2, "--verbose", *script)
    for launcher in launchers:
        launcher.wait_for("^ready", 2)
    targets = launchers[1:] if senders == "one node" else launchers
    agents = [agent_of(launcher) for launcher in targets if senders == "all launcher processes"]
    for pid in [launcher.pid for launcher in targets] + agents:
        os.kill(pid, signal.SIGUSR1)
    for launcher in launchers:
        launcher.wait_for("^usr1", 2)
    for launcher in targets:
        launcher.wait_for("received SIGUSR1")
    # This takes the same road, so any second USR1 would arrive before it.
    launchers[1].signal(signal.SIGUSR2)
    assert lines_of(wait_all(launchers)) == ["child lives"] * 4 + ["ready"] * 4 + [f"usr1 {r}" for r in range(4)]


def test_a_worker_that_dies_of_usr2_is_told_why(local):
    launcher = local.start(IDISTRUN, *sh("echo ready; exec sleep 1000"))
    launcher.wait_for("ready")
    launcher.signal(signal.SIGUSR2)
    assert "SIGUSR2, which the launcher passed on and it has no handler for" in verdict_of(launcher.wait(140))


def test_a_second_usr1_is_a_second_signal(local):
    launcher = local.start(IDISTRUN, *sh(f"trap 'echo usr1' USR1; trap 'exit 0' TERM; {IDLE}"))
    launcher.wait_for("ready")
    for count in 1, 2, 3:
        launcher.signal(signal.SIGUSR1)
        launcher.wait_for("usr1", count)
    launcher.signal()
    launcher.wait()


SAVER = f"trap 'echo saving; {UNTIL_GO}; echo saved; exit 0' TERM; {IDLE}"


def test_workers_that_save_within_the_grace_time_succeed(local):
    launcher = local.start(IDISTRUN, "--nproc-per-node", 2, "--shutdown-timeout", "10m", *sh(SAVER))
    launcher.wait_for("ready", 2)
    launcher.signal()
    launcher.wait_for("saving", 2)
    launcher.wait_for(r"waiting up to \d+ s more for ranks 0-1 to exit after SIGTERM")
    local.write("go", "")
    assert launcher.wait().out.count("saved") == 2 and "root cause" not in launcher.err


def test_workers_that_miss_the_grace_time_are_killed_and_told_so(local):
    launcher = local.start(IDISTRUN, "--nproc-per-node", 2, "--shutdown-timeout", 1, *sh(SAVER))
    launcher.wait_for("ready", 2)
    launcher.signal()
    assert "killed by the launcher with SIGKILL, 1 s after SIGTERM; --shutdown-timeout" in verdict_of(
        launcher.wait(137)
    )


@pytest.mark.parametrize("wrapper", ["", "timeout 1h", "idistrun"])
def test_a_program_under_a_wrapper_script_gets_the_whole_grace_time(local, wrapper):
    # Saving takes longer than the second that other leftovers get.
    local.write("saver", f"trap 'trap : TERM; sleep 2; echo saved; exit 0' TERM; {IDLE}")
    launcher = local.start(IDISTRUN, "--shutdown-timeout", "10m", *sh(f"{wrapper} sh ./saver; echo unreachable"))
    launcher.wait_for("ready")
    launcher.signal()
    assert launcher.wait(143).out == "ready\nsaved\n"


def test_a_second_interrupt_kills_at_once_on_every_node(cluster):
    launchers = start_job(cluster.add_nodes("n1", "n2"), "--shutdown-timeout", "1h", *sh(f"trap 'echo no' INT; {IDLE}"))
    for launcher in launchers:
        launcher.wait_for("^ready")
    launchers[1].signal(signal.SIGINT)
    launchers[0].wait_for("^no$")
    launchers[1].signal(signal.SIGINT)
    assert "at the second Ctrl-C" in verdict_of(*wait_all(launchers, 137))


def test_a_stopped_worker_is_woken_to_take_its_term(local):
    launcher = local.start(
        IDISTRUN, "--shutdown-timeout", "1h", *sh("trap 'exit 0' TERM; echo worker $$; kill -STOP $$")
    )
    wait_until(lambda: status_of(pid_of(launcher, "worker"), "State") == "T", "the worker has stopped")
    launcher.signal()
    launcher.wait()


def test_term_reaches_the_workers_of_a_stopped_agent(local):
    launcher = local.start(IDISTRUN, *sh(f"trap 'echo saved; exit 0' TERM; {IDLE}"))
    launcher.wait_for("ready")
    os.kill(agent_of(launcher), signal.SIGSTOP)
    launcher.signal()
    assert launcher.wait().out == "ready\nsaved\n"


def test_term_reaches_the_workers_of_an_agent_that_a_debugger_holds(local):
    launcher = local.start(IDISTRUN, "--shutdown-timeout", "1h", *sh(f"trap 'touch saved; exit 0' TERM; {IDLE}"))
    launcher.wait_for("ready")
    with held(agent_of(launcher)):
        launcher.signal()
        wait_until((local.folder / "saved").exists, "the worker has had the signal")
    launcher.wait()


@pytest.mark.parametrize(("number", "code"), [(signal.SIGTERM, 143), (signal.SIGUSR1, 75)], ids=["TERM", "USR1"])
def test_a_signal_ends_a_job_whose_program_is_slow_to_load(local, number, code):
    shell = Path(shutil.copy("/bin/sh", local.folder))
    program = local.write("program", f"#!{shell}\necho started\n", mode=0o755)
    with stalled(shell) as is_awaited:
        launcher = local.start(IDISTRUN, "--nproc-per-node", 20, "--no-python", program)
        wait_until(is_awaited, "the first worker is stuck in exec")
        launcher.signal(number)
        assert launcher.wait(code).out == ""


def test_a_node_whose_program_is_slow_to_load_is_not_lost(cluster):
    n1, n2 = cluster.add_nodes("n1", "n2")
    common = [IDISTRUN, "--nnodes", 2, "--master-addr", "n1", "--node-timeout", 2, "--no-python"]
    shell = Path(shutil.copy("/bin/sh", cluster.folder))
    quick = cluster.write("a/program", "#!/bin/sh\nsleep 4; touch done\n", mode=0o755)
    slow = cluster.write("b/program", f"#!{shell}\n", mode=0o755)
    with stalled(shell):
        # The one worker outlasts the timeout, and the other cannot start before it has ended.
        launchers = [n1.start(*common, quick), n2.start(*common, slow)]
        wait_until((cluster.folder / "done").exists, "the timeout has passed")
    wait_all(launchers)


def test_signals_to_handle_makes_usr1_end_the_job(local):
    launcher = local.start(
        IDISTRUN, "--signals-to-handle", "SIGUSR1,SIGNOPE", "--shutdown-timeout", 0.1, *sh(f"trap '' USR1; {IDLE}")
    )
    launcher.wait_for("ready")
    launcher.signal(signal.SIGUSR1)
    assert "ignoring 'SIGNOPE'" in launcher.wait(137).err


def test_the_time_limit_lets_workers_save_and_gives_124_everywhere(cluster):
    n1, n2 = cluster.add_nodes("n1", "n2")
    common = [IDISTRUN, "--nnodes", 2, "--master-addr", "n1", "--max-restarts", 1, "--events", "events"]
    script = sh(f"trap 'exit 0' TERM; {IDLE}")
    first = n1.start(*common, *script)
    wait_until(lambda: read_events(cluster.folder / "events", "join"), "n1 listens")
    launchers = wait_all([first, n2.start(*common, "--time-limit", "3s", *script)], 124)
    assert "the time limit ran out (--time-limit on n2)" in verdict_of(*launchers)


def test_the_time_limit_also_ends_a_wait_for_other_nodes(cluster):
    (node,) = cluster.add_nodes("n1")
    assert "before the job started" in node.run(IDISTRUN, "--nnodes", 2, "--time-limit", 0.2, "true", code=124).err


def test_workers_start_clean_whatever_the_launcher_inherited(local):
    # SIGCHLD ignored, an extra descriptor, stdin closed, and a low soft limit that the launcher raises for itself.
    setup = sh('exec 7</dev/null <&-; ulimit -Sn 300; exec env --ignore-signal=CHLD "$@"')
    report = "ls /proc/$$/fd; ulimit -Sn; exec grep -E '^Sig(Blk|Ign)' /proc/self/status"
    launcher = local.run(*setup, "sh", IDISTRUN, *sh(report))
    assert launcher.out.split() == ["0", "1", "2", "300", "SigBlk:", "0" * 16, "SigIgn:", "0" * 16]


def test_workers_get_the_time_slice_that_the_launcher_was_given(local):
    show = ["sh", "-c", "grep -h '^se.slice\\|^prio' /proc/self/sched"]
    assert local.run("nice", IDISTRUN, *show).out == local.run("nice", *show).out != ""
