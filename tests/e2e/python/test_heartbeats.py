"""heartbeat() and section(), in Python and in C++."""

import json
import re

import pytest
from harness import IDISTRUN, PYTHON, wait_until
from harness.jobs import read_events, start_job, verdict_of, wait_all
from harness.library import PACKAGE, SCENARIO

LIMITS = ["--hang-warn", 0.5, "--hang-timeout", 1]
PRELUDE = """
import math, os, time, idistrun
rank = int(os.environ.get("RANK", 0))
def spin():
    while True: pass
def wait_for(name):
    while not os.path.exists(name): time.sleep(0.02)
"""


def write(sandbox, text):
    return sandbox.write("a.py", PRELUDE + sandbox.write("rest", text).read_text())


@pytest.mark.parametrize("options", [[], ["--no-inspect"]])
def test_a_busy_rank_that_falls_silent_hangs_although_nobody_waits_for_it(cluster, options):
    script = write(
        cluster,
        """
        for step in range(10**9):
            idistrun.heartbeat(step)
            if rank == 1 and step == 30: spin()
            time.sleep(0.05)
        """,
    )
    verdict = verdict_of(
        *wait_all(start_job(cluster.add_nodes("n1", "n2"), *LIMITS, *options, script, env=PACKAGE), 124)
    )
    assert re.search(r"rank 1 on n2 .* has sent no heartbeat for \S+ s, since step 30\n", verdict)
    assert options or "rank 1 is in spin" in verdict


@pytest.mark.parametrize(
    "slow", ["atexit.register(time.sleep, 3)", "concurrent.futures.ThreadPoolExecutor().submit(time.sleep, 3)"]
)
def test_the_watch_ends_with_the_script(local, slow):
    script = f"""
        with idistrun.section("start", timeout=math.inf):
            idistrun.heartbeat(1)
            import atexit, concurrent.futures
            {slow}
    """
    local.run(IDISTRUN, "--hang-timeout", 1.5, write(local, script), env=PACKAGE)


def test_a_section_has_its_own_limit_and_its_name_in_the_report(local):
    script = write(
        local,
        """
        idistrun.heartbeat()
        with idistrun.section("download", timeout=math.inf):
            time.sleep(2)  # twice the job's limit
        with idistrun.section("checkpoint", timeout=0.5), idistrun.section("upload"):
            while True: idistrun.heartbeat()
        """,
    )
    verdict = verdict_of(local.run(IDISTRUN, *LIMITS, script, env=PACKAGE, code=124))
    assert 'section "checkpoint" for longer than its timeout of 0.5 s' in verdict and 'in section "upload"' in verdict


@pytest.mark.torch
def test_ranks_that_wait_for_one_in_a_section_are_not_blamed(local):
    script = write(
        local,
        """
        import torch.distributed as dist
        dist.init_process_group("gloo")
        idistrun.heartbeat(1)
        if rank == 0:
            with idistrun.section("save", timeout=1000): time.sleep(6)  # longer than the job's limit
        dist.barrier()
        print("saved")
        with idistrun.section("evaluate", timeout=3 if rank == 0 else 1000):
            spin() if rank == 1 else dist.barrier()
        """,
    )
    options = ["--nproc-per-node", 2, "--hang-timeout", 4, "--preload", "torch"]
    job = local.run(IDISTRUN, *options, script, env=PACKAGE, code=124)
    assert job.out.count("saved") == 2
    assert re.search(r'rank 1 .* has kept rank 0 in section "evaluate".*\n +rank 1 is in spin', verdict_of(job))


def test_status_and_report_show_the_step_its_rate_and_the_numbers(local):
    script = write(
        local,
        """
        for step in range(1, 11):
            idistrun.heartbeat(step * 100, loss=1 / step, norm=math.nan, note="text", **{"<b>": rank})
            time.sleep(0.01)
        with idistrun.section("eval\\x1b[2J"):
            print("ready")
            wait_for("go")
        idistrun.heartbeat(1001)
        """,
    )
    job = local.start(IDISTRUN, "--nproc-per-node", 2, "--events", "log", script, env=PACKAGE)
    job.wait_for("ready", 2)
    text = local.run(IDISTRUN, "--status", job.pid).out
    assert re.search(r"\n +1 +1000 +[\d.]+/s  loss=0.1  norm=nan  <b>=1\n", text) and "\x1b" not in text
    rank = json.loads(local.run(IDISTRUN, "--status", job.pid, "--json").out)["ranks"][1]
    assert (rank["step"], rank["numbers"]) == (1000, {"loss": 0.1, "norm": None, "<b>": 1})
    assert 0 < rank["steps_per_second"] <= 10_000 and rank["section"].startswith("eval")
    local.write("go", "")
    job.wait()
    assert read_events(local.folder / "log", "progress")[-1]["step"] == 1001
    page = local.run(IDISTRUN, "--report", "log").out
    assert re.search(r'"Step">1001<td data-name="Rate">[^<]+<.*&lt;b&gt;=0 loss=0.1 norm=nan', page)


def test_a_suspended_job_does_not_hang(local):
    script = write(local, 'print("ready")\nwhile not os.path.exists("go"): idistrun.heartbeat(); time.sleep(0.02)')
    job = local.start(IDISTRUN, *LIMITS, script, env=PACKAGE)
    job.wait_for("ready")
    local.run("kill", "-TSTP", job.pid)
    age = lambda: json.loads(local.run(IDISTRUN, "--status", job.pid, "--json").out)["job"]["seconds"]  # noqa: E731
    suspended = age()
    wait_until(lambda: age() > suspended + 2, "the limit has passed")
    local.write("go", "")
    local.run("kill", "-CONT", job.pid)
    assert not job.wait().err


@pytest.mark.parametrize("env", [{}, {"IDIST_GENERATION": 0, "WORLD_SIZE": 2, "TORCHELASTIC_USE_AGENT_STORE": True}])
def test_without_the_launcher_nothing_fails(local, env):
    script = write(
        local,
        """
        with idistrun.section("all", timeout=0.001):
            idistrun.heartbeat("any", loss=object())
            before = idistrun.stop_requested()
            os.kill(os.getpid(), 15)
            print(before, idistrun.stop_requested())
        """,
    )
    job = local.run(PYTHON, script, env=PACKAGE | env)
    assert (job.out, job.err) == ("False True\n", "")


@pytest.mark.torch
@pytest.mark.asan
@pytest.mark.parametrize(
    ("scenario", "words"),
    [("fall_silent", "no heartbeat for"), ("overrun_section", 'section "checkpoint" for longer than its timeout')],
)
def test_cpp_has_both(local, scenario, words):
    job = local.run(
        IDISTRUN, "--nproc-per-node", 2, "--hang-timeout", 4, "--events", "log", SCENARIO, scenario, code=124
    )
    assert "rank 1" in verdict_of(job).splitlines()[0] and words in verdict_of(job)
    assert read_events(local.folder / "log", "progress")[-1]["numbers"] == {"loss": 0.25}


@pytest.mark.torch
def test_in_cpp_the_watch_ends_with_main(local):
    local.run(IDISTRUN, "--hang-timeout", 2, SCENARIO, "exit_slowly")
