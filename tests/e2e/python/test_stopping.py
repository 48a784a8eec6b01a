"""stop_requested(), and saving on a stop signal."""

import os
import re
import signal

import pytest
from harness import IDISTRUN, PYTHON, TORCHRUN, wait_until
from harness.jobs import pid_of, sh, start_job, wait_all
from harness.library import PACKAGE

LOOP = """
    import os, random, sys, time, idistrun
    if len(sys.argv) > 1:
        import torch.distributed as dist
        dist.init_process_group("gloo")
    rank = os.environ["RANK"]
    for step in range(10**9):
        if idistrun.stop_requested():
            time.sleep(0.5 * (rank == "0"))  # as if it saved
            print(f"stop at {step}\\n", end="", flush=True)
            sys.exit(int(os.environ.get("CODE", 75)))
        if step == 3: print(f"rank{rank} {os.getpid()}\\n", end="", flush=True)
        time.sleep(random.random() / 200)
"""


@pytest.mark.parametrize("group", [[], pytest.param(["gloo"], marks=pytest.mark.torch)])
def test_a_signal_to_one_rank_stops_all_at_the_same_step(cluster, group):
    script = cluster.write("a.py", LOOP)
    launchers = start_job(
        cluster.add_nodes("n1", "n2"), "--nproc-per-node", 1 if group else 2, script, *group, env=PACKAGE
    )
    launchers[0].wait_for("rank0")
    os.kill(pid_of(launchers[1], "rank1" if group else "rank3"), signal.SIGTERM)
    stops = re.findall(r"stop at \d+", "".join(each.out for each in wait_all(launchers, 75)))
    assert stops == stops[:1] * (2 if group else 4)


def test_a_failure_while_saving_is_not_called_a_stop(local):
    job = local.start(IDISTRUN, local.write("a.py", LOOP), env=PACKAGE | {"CODE": 3})
    os.kill(pid_of(job, "rank0"), signal.SIGUSR1)
    assert "on request" not in job.wait(3).err


@pytest.mark.torch
def test_torchrun_ends_no_rank_that_is_still_saving(local):
    options = ["--standalone", "--nproc-per-node", 2, "--monitor-interval", 0.01]
    job = local.start(TORCHRUN, *options, local.write("a.py", LOOP), "gloo", env=PACKAGE)
    job.wait_for("rank0")
    os.kill(pid_of(job, "rank1"), signal.SIGUSR1)
    assert job.wait(1).out.count("stop at") == 2


def test_a_forked_child_still_dies_of_term(local):
    code = """if 1:
        import multiprocessing, idistrun
        idistrun.stop_requested()
        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.apply(int)
            pool.apply_async(__import__("time").sleep, [1000])
    """
    local.run(IDISTRUN, PYTHON, "-c", code, env=PACKAGE)


SAVING = """
    import signal, subprocess, sys, time
    helper = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
    asked = []
    signal.signal(signal.SIGTERM, lambda *_: asked.append(1))
    subprocess.Popen(["sleep", "1000"])
    print("ready")
    while not asked: time.sleep(0.01)
    time.sleep(0.5)  # longer than what is left behind gets
    helper.stdin.write(b"saved\\n")
    print(helper.stdout.readline().decode(), end="")
    sys.exit(75)
"""


@pytest.mark.parametrize(
    "wrapper",
    ["exec python a.py", "python a.py; echo next", "trap : TERM; python a.py", "sh -c 'python a.py; :' & wait"],
)
def test_term_reaches_the_program_that_saves_and_not_its_helpers(local, wrapper):
    local.write("a.py", SAVING)
    job = local.start(IDISTRUN, "--nproc-per-node", 2, *sh(wrapper), env={"PYTHONUNBUFFERED": 1})
    job.wait_for("ready", 2)
    job.signal()
    assert job.wait(75).out.count("saved") == 2 and "next" not in job.out


@pytest.mark.parametrize(
    ("wrapper", "number"),
    [
        ("python a.py 2>&1 | tee log", signal.SIGTERM),
        ("python a.py | cat | while read -r line; do echo $line; done > log", signal.SIGTERM),
        ("mkfifo out; tee log < out & python a.py > out; echo next", signal.SIGTERM),
        ("trap 'exit 75' TERM; python a.py | tee log & wait", signal.SIGTERM),
        ("exec bash -c 'exec python a.py > >(tee log)'", signal.SIGINT),
    ],
)
def test_what_reads_a_programs_output_lives_until_that_has_saved(local, wrapper, number):
    script = f"""
        import signal, sys, time
        asked = []
        signal.signal({int(number)}, lambda *_: asked.append(1))
        print("ready")
        while not asked: time.sleep(0.01)
        time.sleep(0.5)  # longer than what is left behind gets
        print("saved")
        sys.exit(75)
    """
    local.write("a.py", script)
    log = local.write("log", "")
    job = local.start(IDISTRUN, *sh(wrapper), env={"PYTHONUNBUFFERED": 1})
    wait_until(log.read_text, "it is ready")
    job.signal(number)
    assert "next" not in job.wait(75).out and log.read_text() == "ready\nsaved\n"


@pytest.mark.torch
@pytest.mark.parametrize(("number", "context"), [(signal.SIGTERM, "fork"), (signal.SIGINT, "forkserver")])
def test_a_dataloader_lives_until_its_rank_has_saved(local, number, context):
    script = local.write(
        "a.py",
        f"""
        import signal, sys, torch
        if __name__ == "__main__":
            options = dict(num_workers=1, multiprocessing_context="{context}")
            batches = iter(torch.utils.data.DataLoader(range(10**9), **options))
            next(batches)
            asked = []
            signal.signal({int(number)}, lambda *_: asked.append(1))
            print("ready")
            while not asked: next(batches)
            for _ in range(200): next(batches)
            sys.exit(75)
        """,
    )
    job = local.start(IDISTRUN, script)
    job.wait_for("ready")
    job.signal(number)
    job.wait(75)


@pytest.mark.torch
def test_a_rank_that_puts_off_term_and_waits_for_a_dead_one_is_not_waited_for(local):
    script = local.write(
        "a.py",
        """
        import os, idistrun, torch.distributed as dist
        dist.init_process_group("gloo")
        idistrun.stop_requested()
        if dist.get_rank() == 1:
            os._exit(9)
        # Like a call on NCCL, this wait does not notice that its peer is gone.
        store = dist.distributed_c10d._get_default_store()
        store.wait(["never"])
        """,
    )
    options = ["--nproc-per-node", 2, "--shutdown-timeout", "1h", "--hang-warn", 10]
    assert "root cause: rank 1" in local.run(IDISTRUN, *options, script, env=PACKAGE, code=9).err
