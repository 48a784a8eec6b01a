"""The launcher, with Python workers on NCCL."""

import json
import os
import re
import time
from pathlib import Path

import pytest
from harness import IDISTRUN, wait_until
from harness.devices import GPUS, backends, python_launcher
from harness.jobs import sh, verdict_of
from harness.library import PACKAGE

pytestmark = [pytest.mark.torch, pytest.mark.parametrize("backend", backends())]
WORKER = Path(__file__).with_name("worker.py")


def start(local, backend, act, *options):
    return local.start(*python_launcher(backend, 2, *options), WORKER, backend, act, env=PACKAGE)


def assert_both_have_the_sum(job, backend):
    device = "cuda" if backend == "nccl" else "cpu"
    assert re.findall("rank . has .*", job.wait().out).count(f"rank 0 has 3 on {device}") == 1, job
    assert f"rank 1 has 3 on {device}" in job.out


def test_two_checked_and_bound_ranks_reduce(local, backend):
    job = start(local, backend, "total", "--check", "--bind", "numa")
    assert_both_have_the_sum(job, backend)
    assert backend != "nccl" or f"GPUs: {GPUS if GPUS >= 2 else 1}, workers: 2" in job.err


def test_each_device_gets_a_worker(local, backend):
    job = local.run(IDISTRUN, "--nproc-per-node", "gpu" if backend == "nccl" else "cpu", *sh("echo $LOCAL_RANK"))
    devices = GPUS if backend == "nccl" else len(os.sched_getaffinity(0))
    assert sorted(map(int, job.out.split())) == list(range(devices))


@pytest.mark.parametrize(
    "place", ["in_all_reduce", "in_constructor", "in_backward", "in_batch_isend_irecv", "after_batch_isend_irecv"]
)
def test_a_hang_is_blamed_on_the_late_rank(local, backend, place):
    job = start(local, backend, f"hang_{place}", "--hang-warn", 1)
    try:
        job.wait_for(r"hang: rank 1 on \S+ has not (?:entered|answered) .*\n    rank 1 is in load_batch \(worker.py:")
    finally:
        # Above all when the hang was missed, these show what the hook had to go by.
        local.write("dump", "")
        wait_until(
            lambda: len(list(local.folder.glob("dumped?"))) == 2 or job.code is not None, "the recorders are saved"
        )
    status = json.loads(local.run(IDISTRUN, "--status", "--json", job.pid).out)
    assert [rank["state"] for rank in status["ranks"]] == ["waiting", "running"]
    local.write("go", "")
    assert_both_have_the_sum(job, backend)


def test_a_rank_that_only_waited_until_the_timeout_is_not_blamed(local, backend):
    verdict = verdict_of(start(local, backend, "outlast_the_timeout").wait(None))
    assert verdict.startswith("idistrun: root cause: rank 1 ") and "kept the others waiting" in verdict


def test_an_exception_is_the_root_cause(local, backend):
    verdict = verdict_of(start(local, backend, "raise_an_error").wait(1))
    assert verdict.startswith("idistrun: root cause: rank 1 ") and "ValueError: loss is nan" in verdict


@pytest.mark.parametrize("options", [[], ["--preload", "torch"]], ids=["fresh", "preloaded"])
def test_a_killed_job_restarts(local, backend, options, record_property, request):
    job = start(local, backend, "die_once", "--max-restarts", 1, "--shutdown-timeout", "1h", *options)
    job.wait_for("^dying")
    killed = time.monotonic()
    job.wait_for("rank . has", 2)
    record_property(f"restart of {request.node.callspec.id}", f"{time.monotonic() - killed:.1f} s")
    assert_both_have_the_sum(job, backend)
    assert re.search("rank 1 .*SIGKILL", job.err) and "without --preload" not in job.err


def test_state_on_the_device_outlives_a_killed_worker(local, backend):
    job = start(local, backend, "lose_no_step", "--max-restarts", 1)
    assert_both_have_the_sum(job, backend)
    assert job.out.count("restored from memory") == 2
