"""The backend xla-tpu on XLA's CPU device, in the build that `scripts/test-xla` makes.

torch_xla may ask a cloud's metadata server about its machine, so every test runs on nodes with no way out.
"""

import json
import os
import re
import signal

import pytest
from harness import IDISTRUN, PYTHON, TEST_BIN
from harness.jobs import start_job, wait_all
from harness.library import CONFORMANCE, SCENARIO, assert_conforms, column, reports
from harness.sandbox import BUILD
from training import FOLDER, TOOLS, TRAIN, fashion_mnist, lay_out_checkpoint_samples, result_of

pytestmark = [pytest.mark.peers, pytest.mark.torch]

SUITE = TEST_BIN / "training_test"
ON_XLA = {"PJRT_DEVICE": "CPU", "IDIST_BACKEND": "xla-tpu", "OMP_NUM_THREADS": 1}


@pytest.fixture(autouse=True)
def built():
    if not (BUILD / "lib" / "libidist_xla.so").exists():
        pytest.skip("run scripts/test-xla")


@pytest.fixture
def node(cluster):
    return cluster.add_nodes("n1")[0]


def test_two_nodes_have_ignites_names(cluster):
    nodes = cluster.add_nodes("n1", "n2")
    found = reports(*wait_all(start_job(nodes, SCENARIO, "report", env=ON_XLA)))
    assert column(found, "backend", "model", "device", "sum") == [("xla-tpu", "xla-dist", "xla:0", 3)] * 2
    assert "xla-tpu" in json.loads(nodes[0].run(SCENARIO, "backends").out)


def test_other_backends_load_no_python(node):
    loaded = node.run(SCENARIO, "report", "backend=shm", env={"LD_DEBUG": "files"}).err
    assert "libtorch_cpu" in loaded and not re.search("libpython|libidist_xla", loaded)


def test_without_the_package_the_error_says_what_to_install(node):
    (package,) = (TOOLS / "xla").resolve().glob("lib/python3.??/site-packages/torch_xla")
    node.run("mount", "-t", "tmpfs", "empty", package)
    error = node.run(SCENARIO, "report", "backend=xla-tpu", code=1).err
    assert re.search(r"cannot use backend 'xla-tpu': .*No module named .*python -m pip install torch_xla==2\.9", error)
    assert "xla-tpu" not in json.loads(node.run(SCENARIO, "backends").out)


def test_ctrl_c_still_ends_the_program(node):
    node.run("touch", "go")
    process = node.start(SCENARIO, "reduce_for_ever", env=ON_XLA)
    process.wait_for("reducing")
    process.signal(signal.SIGINT)
    process.wait(-signal.SIGINT)


@pytest.mark.parametrize("ranks", [1, 3])
def test_backend_conforms(node, ranks):
    job = node.run(IDISTRUN, "--nproc-per-node", ranks, CONFORMANCE, "xla-tpu", env=ON_XLA)
    assert_conforms(job.out, "xla-tpu", ranks, more_than=5000)


@pytest.mark.parametrize("tag", ["ddp", "data", "state", "commit", "join", "xla"])
def test_training_suite(cluster, node, tag):
    lay_out_checkpoint_samples(cluster.folder)
    job = node.run(IDISTRUN, "--nproc-per-node", 4, "--state-dir", "kept", SUITE, f"[{tag}]~[eager]", env=ON_XLA)
    assert job.out.count("All tests passed") == 4, job


def test_weights_come_from_python_and_go_back(node):
    node.run(PYTHON, FOLDER / "write_weights.py")
    node.run(IDISTRUN, "--nproc-per-node", 4, SUITE, "[weights]~[eager]", env=ON_XLA)
    node.run(PYTHON, FOLDER / "write_weights.py", "check")


def test_optimizers_and_loaders_mark_their_steps(node):
    for test, marks in [("three steps*", 3), ("four batches*", 5)]:
        assert node.run(SUITE, test, env=ON_XLA | {"XLA_EMIT_STEPLOG": 1}).err.count("::sync\n") == marks


def test_train_reaches_the_cpus_accuracy(cluster, node, record_property):
    train = [IDISTRUN, "--nproc-per-node", 2, TRAIN, "--data", fashion_mnist(), "--model", "cnn", "--epochs", 1]
    on_cpu = result_of(node.run(*train, "--output", "cpu"))
    job = node.run(*train, "--backend", "xla-tpu", env={"PJRT_DEVICE": "CPU", "XLA_METRICS_FILE": "metrics"})
    on_xla = result_of(job)
    record_property("accuracy", f"{on_xla.accuracy} on XLA, {on_cpu.accuracy} on the CPU")
    assert "backend xla-tpu, device xla:0" in job.err
    assert (on_xla.samples, on_xla.world_size) == (10_000, 2)
    assert on_xla.accuracy > 0.8 and on_xla.accuracy == pytest.approx(on_cpu.accuracy, abs=0.01)
    # Its 117 steps reuse a few graphs.
    compiled = re.findall(r"Counter: UncachedCompile\s+Value: (\d+)", (cluster.folder / "metrics").read_text())
    assert 0 < max(map(int, compiled)) < 30


def test_a_killed_run_restarts_to_the_same_result_and_goes_on_on_the_cpu(cluster, node):
    launcher = [IDISTRUN, "--nproc-per-node", 2, "--max-restarts", 1]
    train = [TRAIN, "--dataset", "synthetic", "--model", "mlp", "--batch_size", 64, "--with_amp", "--epochs", 3]
    unbroken = node.run(*launcher, *train, "--output", "unbroken", env=ON_XLA)
    broken = node.start(*launcher, *train, "--output", "broken", env=ON_XLA)
    broken.wait_for(r"^epoch 1/3 ")
    os.kill(max(pid for pid, words in cluster.processes().items() if words.startswith(str(TRAIN))), signal.SIGKILL)
    assert result_of(broken.wait()) == result_of(unbroken)
    assert re.search(r"resumed at step \d+ from memory", broken.err)

    on_cpu = node.run(*launcher, *train, "--resume_from", "broken/checkpoint_200.pt", "--output", "cpu")
    assert "resumed at step 200" in on_cpu.err
    assert result_of(on_cpu).accuracy == pytest.approx(result_of(unbroken).accuracy, abs=0.03)
