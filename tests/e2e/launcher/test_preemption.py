"""A signal asks the job to stop: the ranks save, every launcher returns 75, and the next run goes on."""

import json
import os
import re
import signal

import numpy as np
import pytest
from harness import IDISTRUN, ROOT, free_port, wait_until
from harness.jobs import UNTIL_GO, lines_of, read_events, sh, start_job, wait_all
from harness.library import SCENARIO, column, launcher, reports
from harness.slurm import Slurm
from training import TRAIN, result_of, write_idx

IDLE = "echo ready; while :; do sleep 0.05 & wait; done"
ONE_THREAD = {"OMP_NUM_THREADS": 1}


def stopped(name):
    return f"idistrun: stopped on request: ranks 0-1 exited with code 75 after {name}; start the job again to go on\n"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1], ids=lambda number: number.name)
def test_workers_that_exit_75_on_request_are_neither_blamed_nor_restarted_nor_hurried(cluster, number):
    script = f"trap 'trap \"echo hurried\" TERM; [ $RANK = 1 ] || {UNTIL_GO}; exit 75' {number.value}; {IDLE}"
    launchers = start_job(cluster.add_nodes("n1", "n2"), "--max-restarts", 1, "--events", "events", *sh(script))
    for each in launchers:
        each.wait_for("^ready")
    launchers[1].signal(number)
    wait_until(lambda: read_events(cluster.folder / "events", "exit"), "the faster rank has exited")
    cluster.write("go", "")
    assert lines_of(wait_all(launchers, 75)) == ["ready"] * 2
    assert all(stopped(number.name) in each.err and "root cause" not in each.err for each in launchers)
    assert column(read_events(cluster.folder / "events", "verdict"), "code", "rank") == [(75, None)] * 2


def test_75_with_no_signal_is_a_failure_like_any_other(local):
    job = local.run(IDISTRUN, "--max-restarts", 1, *sh("echo run; exit 75"), code=75)
    assert job.out == "run\n" * 2 and "root cause: rank 0" in job.err


# It stops on USR1. On TERM it waits for the test.
PATIENT = f"trap 'exit 75' USR1; trap 'echo stopping; {UNTIL_GO}; exit 0' TERM"
ELASTIC = ["--nnodes", "1:2", "--rdzv-endpoint", "n1:29400", "--rdzv-conf", "last_call_timeout=0.1", "--verbose"]


def test_usr1_while_the_options_are_read_starts_no_worker(local):
    os.mkfifo(local.folder / "variables")
    job = local.start(IDISTRUN, "--nnodes", 2, "--master-port", free_port(), "--env-file", "variables", "echo")
    with (local.folder / "variables").open("w"):
        job.signal(signal.SIGUSR1)
    assert job.wait(75).out == ""


@pytest.mark.parametrize("receiver", [0, 1])
def test_usr1_during_the_wait_for_nodes_ends_all_that_have_joined(cluster, receiver):
    common = [IDISTRUN, "--nnodes", 3, "--master-addr", "n1", "--verbose", "echo"]
    launchers = [node.start(*common) for node in cluster.add_nodes("n1", "n2")]
    launchers[1].wait_for("n2 joined")
    launchers[receiver].signal(signal.SIGUSR1)
    assert all(each.out == "" and "came before the job started" in each.err for each in wait_all(launchers, 75))


@pytest.mark.parametrize("receiver", [0, 1])
def test_usr1_during_a_restart_starts_no_worker(cluster, receiver):
    script = f"""
        if [ $RANK = 1 ]; then until [ -e up ]; do sleep 0.02; done; exit 1; fi
        trap 'echo stopping; {UNTIL_GO}; exit 0' TERM; trap 'echo told' USR1; touch up; {IDLE}"""
    launchers = start_job(cluster.add_nodes("n1", "n2"), "--max-restarts", 1, "--events", "events", *sh(script))
    launchers[0].wait_for("^stopping")
    launchers[receiver].signal(signal.SIGUSR1)
    launchers[0].wait_for("^told")
    cluster.write("go", "")
    assert all("came before a restart" in each.err and "rank 1 on n2" in each.err for each in wait_all(launchers, 75))
    assert len(read_events(cluster.folder / "events", "start")) == 2


def test_usr1_during_a_regrouping_starts_no_worker(cluster):
    n1, n2 = cluster.add_nodes("n1", "n2")
    first = n1.start(IDISTRUN, *ELASTIC, *sh(f"{PATIENT}; {IDLE}"))
    first.wait_for("^ready")
    second = n2.start(IDISTRUN, *ELASTIC, *sh(f"{PATIENT}; {IDLE}"))
    first.wait_for("^stopping")
    second.signal(signal.SIGUSR1)
    assert lines_of(wait_all([first, second], 75)) == ["ready", "stopping"]


def test_workers_that_answer_usr1_while_a_node_is_lost_are_not_started_again(cluster):
    script = sh(f"trap 'echo saving; {UNTIL_GO}; exit 75' USR1; trap 'exit 75' TERM; {IDLE}")
    options = ["--nnodes", "1:2", "--rdzv-endpoint", "n1:29400"]
    first, second = (node.start(IDISTRUN, *options, *script) for node in cluster.add_nodes("n1", "n2"))
    for each in first, second:
        each.wait_for("^ready")
    first.signal(signal.SIGUSR1)
    first.wait_for("^saving")
    second.signal(signal.SIGKILL)
    assert first.wait(75).out == "ready\nsaving\n" and "n2 was lost" in first.err
    second.wait(None)


@pytest.mark.parametrize(
    "last", ["echo ready; exec sleep 1000", "trap 'exit 138' USR1; " + IDLE], ids=["signal", "shell's code"]
)
def test_usr1_before_a_worker_has_its_handler_stops_the_job_with_75(local, last):
    job = local.start(IDISTRUN, "--nproc-per-node", 2, "--max-restarts", 1, *sh(last))
    job.wait_for("^ready", 2)
    job.signal(signal.SIGUSR1)
    assert job.wait(75).out == "ready\n" * 2 and "had no handler for SIGUSR1" in job.err


@pytest.mark.parametrize("wrapper", ["sh ./saver", "(sh ./saver; echo unreachable)", "sh ./saver | cat"])
def test_a_program_saves_although_its_wrapper_script_dies_of_usr1(local, wrapper):
    local.write("saver", f"trap 'echo saving; {UNTIL_GO}; echo saved; exit 75' USR1; {IDLE}")
    job = local.start(IDISTRUN, "--nproc-per-node=2", "--shutdown-timeout=0", *sh(f"{wrapper}; echo unreachable"))
    job.wait_for("^ready", 2)
    job.signal(signal.SIGUSR1)
    job.wait_for("^saving", 2)
    local.write("go", "")
    assert job.wait(75).out.split() == ["ready"] * 2 + ["saving"] * 2 + ["saved"] * 2
    assert "ranks 0-1 exited with code 75 after SIGUSR1" in job.err


@pytest.mark.parametrize(("own", "jobs"), [(0, 75), (3, 3)])
def test_a_wrapped_program_that_ends_otherwise_after_usr1_is_no_success(local, own, jobs):
    local.write("saver", f"trap 'exit {own}' USR1; {IDLE}")
    job = local.start(IDISTRUN, *sh("sh ./saver; echo unreachable"))
    job.wait_for("^ready")
    job.signal(signal.SIGUSR1)
    job.wait(jobs)


def test_workers_that_fail_after_usr1_pass_it_on_to_their_successors(local):
    script = f"trap '[ $IDIST_GENERATION = 0 ] && exit 1; echo saved; exit 75' USR1; {IDLE}"
    job = local.start(IDISTRUN, "--max-restarts", 3, *sh(script))
    job.wait_for("^ready")
    job.signal(signal.SIGUSR1)
    assert job.wait(75).out == "ready\nready\nsaved\n"


@pytest.mark.torch
@pytest.mark.parametrize(("backend", "number"), [("gloo", signal.SIGUSR1), ("mpi", signal.SIGTERM)])
def test_a_signal_to_one_rank_stops_all_at_one_call_and_they_leave_together(local, backend, number):
    restarts = ["--max-restarts", 1] if backend == "gloo" else []
    command = [*launcher(backend, 2, *restarts), SCENARIO, "stop_together", f"backend={backend}"]
    job = local.run(*command, f"signal={number.value}", code=75)
    assert column(reports(job), "calls", "handled") == [(7, False), (7, number == signal.SIGUSR1)]
    assert "saved" in job.out and job.err == (stopped(number.name) if restarts else "")


@pytest.mark.torch
def test_an_mpi_rank_that_exits_75_alone_waits_for_nobody(local):
    assert local.run(*launcher("mpi", 2), SCENARIO, "give_up_alone", "backend=mpi", code=None).code != 0


def small_run(folder):
    """A command with 100 steps to an epoch, and no checkpoint but those on request and the last."""
    write_idx(folder / "data", train=1200, test=50)
    options = ["--data", "data", "--model", "cnn", "--batch_size", 12, "--lr", 0.02, "--epochs", 3]
    return [*options, "--checkpoint_every", 0, "--log_every", 7]


def step_in(text, words):
    (step,) = re.findall(rf"{words} at step (\d+)", text)
    return int(step)


@pytest.mark.torch
def test_train_stops_on_request_and_goes_on_exactly(cluster):
    nodes = cluster.add_nodes("n1", "n2")
    train = [TRAIN, *small_run(cluster.folder)]
    unbroken = nodes[0].run(*train, "--nproc_per_node", 2, "--output", "unbroken", env=ONE_THREAD)

    launchers = start_job(nodes, "--max-restarts", 1, *train, env=ONE_THREAD)
    launchers[0].wait_for("^epoch 1/3  step")
    launchers[1].signal(signal.SIGTERM)
    assert all(stopped("SIGTERM") in each.err and each.out == "" for each in wait_all(launchers, 75))
    first = step_in(launchers[0].err, "stopping on request")

    spawned = nodes[0].start(*train, "--nproc_per_node", 2, env=ONE_THREAD)
    spawned.wait_for(r"^epoch \d/3  step")
    spawned.signal(signal.SIGUSR1)
    assert spawned.wait(75).err.endswith(stopped("SIGUSR1"))
    second = step_in(spawned.err, "stopping on request")
    assert step_in(spawned.err, "resumed") == first < second

    alone = nodes[0].run(*train, "--resume_from", "output", "--output", "alone", env=ONE_THREAD)
    assert step_in(alone.err, "resumed") == second and (cluster.folder / "alone/checkpoint_300.pt").exists()
    assert result_of(alone).world_size == 1

    last = nodes[0].run(*train, "--nproc_per_node", 2, env=ONE_THREAD)
    assert result_of(last) == result_of(unbroken)
    whole, pieced = (json.loads((cluster.folder / name / "run.json").read_text()) for name in ["unbroken", "output"])
    assert whole["result"] == pieced["result"]
    for tag, points in whole["history"].items():
        np.testing.assert_allclose(pieced["history"][tag], points, rtol=1e-12)


@pytest.mark.torch
def test_slurm_warns_of_the_time_limit_and_the_example_script_requeues_itself(cluster):
    head, _ = cluster.add_nodes("n1", "n2")
    script = (ROOT / "docs" / "examples" / "requeue.sbatch").read_text()
    (cluster.folder / "train").symlink_to(TRAIN)
    # These nodes have no GPUs.
    script = re.sub(r"#SBATCH --gpus.*\n", "", script).replace("node gpu", "node 1 --events events")
    output, events = cluster.write("out", ""), cluster.folder / "events"
    submit = ["sbatch", "--parsable", "--cpus-per-task=4", f"--output={output}", cluster.write("job.sbatch", script)]

    def has(job, fact):
        return fact in head.run("scontrol", "show", "job", job).out.split()

    with Slurm(cluster):
        job = head.run(*submit, *small_run(cluster.folder), env=ONE_THREAD).out.strip()
        wait_until(lambda: "epoch 1/3  step" in output.read_text(), "training has begun")
        # SLURM looks at time limits every 30 s, so the job is held still until then.
        worker = read_events(events, "start")[0]["pid"]
        os.kill(worker, signal.SIGSTOP)
        head.run("scontrol", "update", f"JobId={job}", "TimeLimit=5")
        wait_until(lambda: read_events(events, "signal"), "SLURM has sent its warning")
        head.run("scontrol", "update", f"JobId={job}", "TimeLimit=240")
        os.kill(worker, signal.SIGCONT)
        wait_until(lambda: has(job, "JobState=PENDING"), "the job is back in the queue")
        # It would wait there for two minutes. Nodes refuse it within the second in which it ended.
        head.run("scontrol", "update", f"JobId={job}", "StartTime=now+2")
        wait_until(lambda: has(job, "JobState=COMPLETED"), "the second run has ended")
        assert has(job, "Restarts=1")

    text = output.read_text()
    assert stopped("SIGUSR1") in text and "root cause" not in text
    assert step_in(text, "stopping on request") == step_in(text, "resumed") > 0
    assert text.count("result accuracy=") == 1 and (cluster.folder / "output/checkpoint_300.pt").exists()
    assert column(read_events(events, "verdict"), "code") == [75, 75, 0, 0]
