"""The training library: its C++ tests on four ranks, PyTorch as the reference, and checkpoints under abuse."""

import json
import random
import re
import shutil
import signal
import sys
import time
import zipfile

import pytest
from harness import IDISTRUN, TEST_BIN
from harness.devices import FOR_ANY_GPU, GPUS, backends, launcher
from harness.jobs import SAMPLES
from harness.library import column, reports
from training import FOLDER, lay_out_checkpoint_samples

pytestmark = pytest.mark.torch
SUITE = TEST_BIN / "training_test"


def run_suite(local, tags, backend, *options, named=None):
    """`named` is a name that stands for the backend."""
    job = local.run(*launcher(backend, 4, *options), SUITE, tags, env={"IDIST_BACKEND": named or backend})
    assert job.out.count("All tests passed") == 4, job
    return job


@pytest.mark.parametrize("backend", backends("shm"))
def test_models_and_loaders_match_one_process_and_pytorch(local, backend):
    job = run_suite(local, "[ddp],[data]", backend)
    assert job.err.count("batch_size 3 is less than the 4 ranks; each takes that many, which makes 12") == 1

    peer = local.run(IDISTRUN, "--nproc_per_node", 4, FOLDER / "compare_with_pytorch.py")
    compared = json.loads(peer.out)
    # PyTorch repeats the steps on the CPU, which rounds otherwise than a GPU.
    assert compared["end"] < (1e-4 if backend == "nccl" else 1e-5) < 0.1 < compared["start"]
    assert compared["sampler_cases"] == 78


@pytest.mark.asan
@pytest.mark.kit
def test_models_match_one_process_on_gloo_too(local):
    run_suite(local, "[ddp]", "gloo")


@pytest.mark.asan
@pytest.mark.parametrize("backend", backends("shm"))
def test_horovods_way_gives_the_same_parameters(local, backend):
    run_suite(local, "[horovod]", backend, named="horovod")


@pytest.mark.kit
@pytest.mark.gpu
def test_data_parallel_on_gpus(local):
    if GPUS < 2:
        pytest.skip("needs two GPUs")
    local.run(SUITE, "[gpu]", env=FOR_ANY_GPU)


@pytest.mark.asan
@pytest.mark.parametrize("backend", backends("shm"))
def test_checkpoints_schedules_and_loggers(local, backend):
    lay_out_checkpoint_samples(local.folder)
    job = run_suite(local, "[state]", backend, named="auto")
    assert "damage/checkpoint_2.pt is damaged, cut short or no checkpoint; using damage/checkpoint_1.pt" in job.err
    assert zipfile.ZipFile(local.folder / "resume/nested/checkpoint_3.pt").testzip() is None
    assert job.err.count("'number' differs between rank 0 and rank 1, so each rank's own is saved") == 1
    assert "'layer' differs" not in job.err


@pytest.mark.asan
@pytest.mark.parametrize("backend", backends("shm"))
def test_weights_come_from_python_and_go_back(local, backend):
    local.run(sys.executable, FOLDER / "write_weights.py")
    run_suite(local, "[weights]", backend)
    local.run(sys.executable, FOLDER / "write_weights.py", "check")


def test_each_of_four_sharded_ranks_needs_less_memory_than_one_alone(local):
    def measure(ranks, *how):
        job = local.run(IDISTRUN, "-np", ranks, SUITE, "scenario", "memory", *how)
        found = reports(job)
        return found[0]["resumed"], max(column(found, "peak_mib"))

    _, alone = measure(1, "whole", "never")
    for resumed, how in enumerate(["save", "save_async"]):
        step, peak = measure(4, "shard", how)
        assert step == resumed and peak < alone


@pytest.mark.asan
@pytest.mark.parametrize("backend", backends("shm"))
def test_commits_and_joins(local, backend):
    run_suite(local, "[commit],[join]", backend, "--state-dir", "kept")


def test_a_commit_of_version_1_opens(local):
    shutil.copytree(SAMPLES / "state-1" / "training_test", local.folder / "kept")
    job = local.run(IDISTRUN, "--nproc-per-node", 2, "--state-dir", "kept", SUITE, "[commit-sample]")
    assert job.out.count("All tests passed") == 2


def test_a_kill_at_any_moment_leaves_the_last_checkpoint_usable(local):
    moments, saved = random.Random(0), 0
    for _ in range(8):
        writer = local.start(SUITE, "[writer]")
        assert int(writer.wait_for(r"^resumed (\d+)$")[0]) in (saved, saved + 1)
        writer.wait_for(r"^saved \d+$", 2)
        # Picks the moment within a save; nothing is being waited for.
        time.sleep(moments.uniform(0, 0.02))
        writer.signal(signal.SIGKILL)
        writer.wait(-signal.SIGKILL)
        assert "damaged" not in writer.err
        saved = int(re.findall(r"^saved (\d+)$", writer.out, re.MULTILINE)[-1])
        assert len(list(local.folder.glob("writer/*"))) <= 2


def test_a_full_disk_is_an_error_that_leaves_the_last_checkpoint_usable(cluster):
    (node,) = cluster.add_nodes("n1")
    # The node's mounts are seen only by paths that start from its root.
    inside = ["env", "--chdir", cluster.folder]
    node.run(*inside, "sh", "-ec", "mkdir writer; mount -t tmpfs -o size=4m small writer")
    for resumed in [0, 2]:
        writer = node.run(*inside, SUITE, "[writer]", code=None)
        assert writer.code != 0 and f"resumed {resumed}\n" in writer.out, writer
        assert "cannot write writer/checkpoint_3.pt: No space left on device" in " ".join(writer.out.split())
        assert node.run(*inside, "ls", "writer").out == "checkpoint_2.pt\n"


def accuracy_of(process):
    return float(re.fullmatch(r"accuracy (\S+)\n", process.out)[1])


def test_the_tutorial_goes_from_one_process_to_two_nodes(cluster):
    first, second = cluster.add_nodes("n1", "n2")
    assert accuracy_of(first.run(TEST_BIN / "tutorial_single")) > 0.95
    assert accuracy_of(first.run(TEST_BIN / "tutorial_distributed")) > 0.95
    shutil.rmtree(cluster.folder / "checkpoints")

    command = [IDISTRUN, "--nnodes", 2, "--nproc_per_node", 2, "--master_addr", "n1", TEST_BIN / "tutorial_distributed"]
    jobs = [node.start(*command) for node in (first, second)]
    assert accuracy_of(jobs[0].wait()) > 0.95
    assert jobs[1].wait().out == ""
