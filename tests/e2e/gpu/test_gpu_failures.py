"""Ranks of the library that stall, die or throw while the others wait for their device."""

import re
import signal

import pytest
from harness import IDISTRUN
from harness.devices import FOR_ONE_GPU, backends, launcher
from harness.jobs import verdict_of
from harness.library import SCENARIO

pytestmark = pytest.mark.torch
on_each_device = pytest.mark.parametrize("backend", backends())


@on_each_device
@pytest.mark.parametrize(
    ("by", "code", "told"),
    [("exception", 1, "std::domain_error: loss is nan"), ("death", 128 + signal.SIGKILL, "SIGKILL")],
    ids=["throws", "dies"],
)
def test_the_rank_that_fails_is_the_root_cause(local, backend, by, code, told):
    command = [*launcher(backend, 3, "--shutdown-timeout", "1h"), SCENARIO, "fail", f"backend={backend}", f"by={by}"]
    verdict = verdict_of(local.run(*command, code=code))
    assert verdict.startswith("idistrun: root cause: rank 2 ") and told in verdict


@on_each_device
def test_a_rank_that_only_waited_until_the_timeout_is_not_blamed(local, backend):
    # The timeout also covers joining, for which a loaded machine needs seconds.
    timeout = f"timeout={20_000 if backend == 'nccl' else 10_000}"
    job = local.run(*launcher(backend, 2), SCENARIO, "fail", f"backend={backend}", "by=stall", timeout, code=None)
    assert re.search("timed out|timing out", job.err)
    assert re.match(r"idistrun: root cause: rank 1 .* kept the others waiting", verdict_of(job))


@on_each_device
def test_a_hang_is_blamed_on_the_late_rank(local, backend):
    job = local.start(*launcher(backend, 3, "--hang-warn", 1), SCENARIO, "hang", f"backend={backend}")
    job.wait_for(r"hang: rank 2 on \S+ has not entered all_reduce #5 .*\n    rank 2 is in load_batch ")
    local.write("go", "")
    job.wait()


@pytest.mark.kit
@pytest.mark.gpu
def test_ranks_that_have_the_same_gpu_are_told_so(local):
    one_gpu = {"CUDA_VISIBLE_DEVICES": FOR_ONE_GPU["CUDA_VISIBLE_DEVICES"]}
    job = local.run(IDISTRUN, "--nproc-per-node", 2, SCENARIO, "report", "backend=nccl", env=one_gpu, code=1)
    assert "ranks 0-1 have the same GPU" in verdict_of(job)
