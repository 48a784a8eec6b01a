"""Every node names the same root cause, and returns its code."""

import json
import os
import re
import signal
import uuid
from pathlib import Path

import pytest
from harness import IDISTRUN, PYTHON, wait_until
from harness.jobs import agent_of, pid_of, sh, start_job, verdict_of, wait_all


@pytest.mark.parametrize(
    ("end", "code", "what"), [("exit 42", 42, "exited with code 42"), ("kill -SEGV $$", 139, "was killed by SIGSEGV")]
)
def test_a_failure_on_the_second_node_ends_the_job_everywhere_with_its_code(cluster, end, code, what):
    script = sh(f"ulimit -c 0; if [ $RANK = 3 ]; then echo last words >&2; {end}; fi; exec sleep 1000")
    launchers = wait_all(start_job(cluster.add_nodes("n1", "n2"), "--nproc-per-node", 2, *script), code)
    assert re.fullmatch(
        rf"idistrun: root cause: rank 3 on n2 \(pid \d+\) {what}\n    last words\n"
        r"idistrun: ranks 0-2 then lost their connection or were stopped\n",
        verdict_of(*launchers),
    )


def test_a_node_that_has_succeeded_waits_for_the_others_verdict(cluster):
    script = sh("[ $RANK = 0 ] || { until grep -qs '\"exit\"' events; do sleep 0.02; done; exit 9; }")
    launchers = wait_all(start_job(cluster.add_nodes("n1", "n2"), "--events", "events", *script), 9)
    assert "rank 1 on n2" in verdict_of(*launchers)


@pytest.mark.torch
def test_the_culprit_is_blamed_although_its_victim_exits_first(cluster):
    script = cluster.write(
        "train.py",
        """
        import pathlib, time, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier()
        try:
            if dist.get_rank() == 1:
                raise ValueError("loss is nan at step 310")
            dist.all_reduce(torch.ones(1))
        finally:
            rank = dist.get_rank()
            dist.destroy_process_group()
            while rank == 1 and '"exit"' not in pathlib.Path("events").read_text():
                time.sleep(0.02)
        """,
    )
    verdict = verdict_of(*wait_all(start_job(cluster.add_nodes("n1", "n2"), "--events", "events", script), 1))
    assert verdict.startswith("idistrun: root cause: rank 1 on n2")
    assert "\n    ValueError: loss is nan at step 310\n" in verdict
    assert verdict.endswith("idistrun: rank 0 then lost its connection or was stopped\n")


def test_a_culprit_that_hangs_on_its_way_out_is_still_blamed(local):
    script = local.write(
        "train.py",
        """
        import atexit, os, pathlib, sys, time
        if os.environ["RANK"] == "1":
            atexit.register(lambda: (pathlib.Path("raised").touch(), time.sleep(1000)))
            raise KeyError("label")
        while not os.path.exists("raised"):
            time.sleep(0.02)
        sys.exit("RuntimeError: Connection closed by peer [10.0.0.2]:5000")
        """,
    )
    verdict = verdict_of(local.run(IDISTRUN, "--nproc-per-node", 2, script, code=1))
    assert verdict.startswith("idistrun: root cause: rank 1 on") and "KeyError: 'label'" in verdict


def test_ctrl_c_during_the_stop_that_a_failure_began_does_not_move_the_blame(local):
    script = sh("""
        if [ $RANK = 0 ]; then trap 'echo term' TERM; touch ready; while :; do sleep 0.05; done; fi
        until [ -e ready ]; do sleep 0.02; done; echo 'Connection closed by peer' >&2; exit 7""")
    launcher = local.start(IDISTRUN, "--nproc-per-node", 2, "--max-restarts", 1, "--shutdown-timeout", "1h", *script)
    launcher.wait_for("^term")
    launcher.signal(signal.SIGINT)
    assert verdict_of(launcher.wait(7)).startswith("idistrun: root cause: rank 1 on")


def test_a_sigkill_from_outside_is_not_called_out_of_memory(local):
    launcher = local.start(IDISTRUN, "--nproc-per-node", 2, *sh("echo rank$RANK $$; exec sleep 1000"))
    os.kill(pid_of(launcher, "rank1"), signal.SIGKILL)
    verdict = verdict_of(launcher.wait(137))
    assert "rank 1 on" in verdict and "SIGKILL from outside: the launcher did not send it" in verdict
    assert "memory" not in verdict


@pytest.fixture
def small_cgroup():
    """The cgroup.procs of a new cgroup with 300 MB of memory."""
    own = dict(line.split(":")[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    if "memory" in own:
        parent, limits = Path("/sys/fs/cgroup/memory" + own["memory"]), {"limit_in_bytes": "300M", "swappiness": "0"}
    else:
        parent, limits = Path("/sys/fs/cgroup" + own[""]).parent, {"max": "300M", "swap.max": "0"}
    group = parent / f"idistrun-test-{uuid.uuid4().hex}"
    try:
        group.mkdir()
    except OSError as error:
        pytest.skip(f"cannot make a cgroup: {error}")
    for name, value in limits.items():
        if (group / f"memory.{name}").exists():
            (group / f"memory.{name}").write_text(value)
    yield group / "cgroup.procs"
    wait_until(lambda: not (group / "cgroup.procs").read_text(), "the cgroup is empty")
    group.rmdir()


@pytest.mark.parametrize("confined", ["job", "forked", "worker"])
def test_a_worker_over_its_cgroups_limit_is_called_out_of_memory(local, small_cgroup, confined):
    enter = [*sh('echo $$ > "$0"; exec "$@"'), small_cgroup]
    glutton = [PYTHON, "-c", "b'x' * (2 << 30)"]
    launcher = [IDISTRUN, "--preload", "json"] if confined == "forked" else [IDISTRUN]
    command = [IDISTRUN, *enter, *glutton] if confined == "worker" else [*enter, *launcher, *glutton]
    assert "SIGKILL: the kernel counted an out-of-memory kill" in verdict_of(local.run(*command, code=137))


@pytest.mark.parametrize("hiding", [["--local-ranks-filter", 0], ["--redirects", 3, "--log-dir", "logs"]])
def test_a_hidden_ranks_error_is_still_shown(local, hiding):
    script = sh("echo noise$RANK; [ $RANK != 5 ] || { echo 'disk on fire' >&2; exit 3; }; exec sleep 1000")
    launcher = local.run(IDISTRUN, "--nproc-per-node", 8, *hiding, *script, code=3)
    assert "noise5" not in launcher.out and launcher.err == verdict_of(launcher)
    assert "rank 5 on" in launcher.err and "\n    disk on fire\n" in launcher.err


def test_a_workers_text_stays_text_in_the_report(local):
    script = sh(r"printf 'idistrun: fake\n\033]0;title\007 \377\376 bytes\n' >&2; exit 1")
    launcher = local.run(IDISTRUN, "--redirects", 2, "--log-dir", "logs", "--events", "events", *script, code=1)
    assert "\n    idistrun: fake\n    \\x1b]0;title\\x07 \ufffd\ufffd bytes\n" in launcher.err
    assert json.loads((local.folder / "events").read_text().splitlines()[-1])["code"] == 1


@pytest.mark.parametrize(
    ("program", "content", "mode", "code", "remedy"),
    [
        ("trian.py", None, 0, 127, "cannot run 'trian.py': no such file in the working directory"),
        ("./trian", None, 0, 127, "no such file in the working directory"),
        ("job", "#!/bin/sh\n", 0o755, 127, "not found on PATH; for the file here, write ./job"),
        ("./train", "#!/bin/sh\n", 0o644, 126, "try: chmod +x ./train"),
        ("./train", "#!/bin/sh\r\n", 0o755, 126, "ends as on Windows"),
        ("./train", "#!/no/shell\n", 0o755, 126, "the interpreter in its first line is missing: #!/no/shell"),
        ("./train", "echo\n", 0o755, 126, "a script needs a first line such as #!/bin/sh"),
        ("./tmp", None, 0, 126, "it is a folder"),
    ],
)
def test_a_program_that_cannot_run_is_explained_and_not_restarted(local, program, content, mode, code, remedy):
    if content:
        (local.folder / program).write_bytes(content.encode())
        (local.folder / program).chmod(mode)
    launcher = local.run(IDISTRUN, "--nproc-per-node", 2, "--max-restarts", 3, program, code=code)
    assert remedy in launcher.err and launcher.err.count("\n") == 1


def test_a_program_missing_on_one_node_gives_127_on_all(cluster):
    n1, n2 = cluster.add_nodes("n1", "n2")
    cluster.write("only/train", "#!/bin/sh\nexec sleep 1000\n", 0o755)
    common = [IDISTRUN, "--nnodes", 2, "--master-addr", "n1", "--quiet"]
    launchers = wait_all([n1.start(*common, "only/train"), n2.start(*common, "./train")], 127)
    assert "rank 1 on n2 did not start" in verdict_of(*launchers)


@pytest.mark.parametrize("lost", [0, 1])
def test_a_killed_launcher_is_a_lost_node_to_the_others(cluster, lost):
    launchers = start_job(cluster.add_nodes("n1", "n2", "n3"), *sh("echo up; exec sleep 1000"))
    for launcher in launchers:
        launcher.wait_for("^up")
    victim = launchers.pop(lost)
    os.kill(agent_of(victim), signal.SIGKILL)
    assert f"agent on n{lost + 1}" in victim.wait(125).err
    for launcher in wait_all(launchers, 125):
        assert verdict_of(launcher).startswith(
            f"idistrun: root cause: node {lost} on n{lost + 1} (rank {lost}) was lost"
        )


def test_a_node_that_is_cut_off_is_given_up_and_stops_its_own_workers(cluster):
    n1, n2 = cluster.add_nodes("n1", "n2")
    launchers = start_job([n1, n2], "--node-timeout", 3, *sh("echo up; exec sleep 1000"))
    for launcher in launchers:
        launcher.wait_for("^up")
    n2.cut_off()
    wait_all(launchers, 125)
    assert "node 1 on n2 (rank 1) was lost: it was silent for 3 s" in verdict_of(launchers[0])
    assert "node 0 on n1 (rank 0) was lost" in verdict_of(launchers[1])
