"""The train example, from the main job on two nodes to restarts."""

import contextlib
import json
import os
import pty
import re
import signal

import numpy as np
import pytest
from harness import IDISTRUN, PYTHON
from training import FOLDER, TRAIN, fashion_mnist, result_of, write_cifar, write_idx

pytestmark = pytest.mark.torch
SMALL = [TRAIN, "--dataset", "synthetic", "--model", "mlp"]


def test_the_main_job_trains_on_two_nodes(cluster):
    command = [IDISTRUN, "--nnodes", 2, "--nproc_per_node", 8, "--master_addr", "n1", TRAIN]
    command += ["--dataset", "fashion-mnist", "--data", fashion_mnist(), "--model", "mlp", "--epochs", 1]
    first, second = [node.start(*command, "--output", "out") for node in cluster.add_nodes("n1", "n2")]
    result = result_of(first.wait())
    assert result.accuracy >= 0.75
    assert (result.samples, result.world_size) == (10_000, 16)
    assert second.wait().out == ""


def test_a_killed_run_restarts_to_the_same_result_and_goes_on_with_fewer_ranks(local):
    # Dropout, batch norm and three ranks, for which the order of a sum matters.
    write_idx(local.folder / "data", train=600, test=50)
    train = [TRAIN, "--data", "data", "--model", "cnn", "--batch_size", 12, "--lr", 0.02, "--num_workers", 2]
    train += ["--epochs", 6, "--checkpoint_every", 35, "--log_every", 10, "--validate_every", 1]
    launcher = [IDISTRUN, "--nproc_per_node", 3, "--max-restarts", 1]
    unbroken = local.run(*launcher, *train, "--output", "unbroken")

    broken = local.start(*launcher, *train, "--output", "broken")
    broken.wait_for(r"^epoch 1/6 ")
    workers = [pid for pid, command in local.processes().items() if command.startswith(str(TRAIN))]
    broken.wait_for(r"^epoch 2/6 ")
    os.kill(workers[-1], signal.SIGKILL)
    assert result_of(broken.wait()) == result_of(unbroken)
    assert int(re.search(r"resumed at step (\d+) from memory", broken.err)[1]) in range(58, 300)

    runs = [json.loads((local.folder / name / "run.json").read_text()) for name in ["unbroken", "broken"]]
    assert runs[0]["result"] == runs[1]["result"]
    assert runs[0]["history"].keys() == runs[1]["history"].keys()
    for tag, points in runs[0]["history"].items():
        np.testing.assert_allclose(runs[1]["history"][tag], points, rtol=1e-12)
    best = sorted(runs[0]["history"]["validation/accuracy"], key=lambda point: -point[1])[:2]
    kept = {path.name.split("_score=")[0] for path in local.folder.glob("broken/*.pt")}
    assert kept == {"checkpoint_280.pt", "checkpoint_300.pt", *(f"best_{step}" for step, _ in best)}

    fewer = local.run(*train, "--nproc_per_node", 2, "--resume_from", "broken/checkpoint_280.pt", "--output", "fewer")
    assert "resumed at step 280" in fewer.err
    assert (local.folder / "fewer/checkpoint_300.pt").exists()
    assert result_of(fewer)[2:] == (50, 2)
    assert result_of(fewer).loss == pytest.approx(result_of(unbroken).loss, abs=0.1)


def test_an_output_folder_belongs_to_one_run(local):
    command = [*SMALL, "--epochs", 2, "--checkpoint_every", 10, "--output", "out"]
    first = local.run(*command)
    assert re.search(r"^epoch 1/2  step 15/16  loss \d\.\d+  \d+ images/s  0:\d\d left$", first.err, re.MULTILINE)
    assert "\r" not in first.err and "\033" not in first.err

    (local.folder / "out/checkpoint_32.pt").write_bytes(b"damaged")
    again = local.run(*command)
    assert again.err.count("out/checkpoint_32.pt is damaged") == 1 and "resumed at step 30" in again.err
    assert result_of(again) == result_of(first)

    assert "out holds a run with --lr 0.1, not 0.05" in local.run(*command, "--lr", 0.05, code=1).err
    longer = [*command, "--lr", 0.05, "--epochs", 3, "--resume_from", "out/checkpoint_30.pt", "--with_amp"]
    assert "resumed at step 30 from out/checkpoint_30.pt" in local.run(*longer).err
    assert "resumed at step 48 from out/checkpoint_48.pt\n" in local.run(*longer).err
    assert "reached epoch 3, past --epochs 2" in local.run(*command, "--lr", 0.05, code=1).err


def test_resuming_with_another_batch_size_keeps_the_schedule_and_spares_other_runs(local):
    local.run(*SMALL, "--epochs", 1, "--batch_size", 64, "--checkpoint_every", 100, "--output", "small")
    larger = [*SMALL, "--epochs", 2, "--log_every", 1, "--output", "large", "--resume_from"]
    local.run(*larger, "small/checkpoint_100.pt")
    rates = json.loads((local.folder / "large/run.json").read_text())["history"]["train/lr"]
    # 6,400 samples are 12 steps of the 32 that the new batch size gives.
    assert dict(rates)[101] == pytest.approx(0.1 * (1 - 13 / 32))

    assert "from large/checkpoint_" in local.run(*larger, "./small//checkpoint_100.pt").err
    assert "large holds a run that did not start from small" in local.run(*larger, "small", code=1).err


def test_resnet18_follows_the_recipe_and_python_can_use_its_weights(local):
    images, labels = write_cifar(local.folder / "data/cifar-10-batches-bin", per_file=5)
    np.savez(local.folder / "test.npz", images=images, labels=labels)
    options = ["--dataset", "cifar10", "--data", "data", "--batch_size", 12, "--lr", 0.004, "--epochs", 3]
    job = local.run(TRAIN, *options, "--log_every", 1, "--sync_bn", "--nproc_per_node", 2, "--backend", "horovod")
    assert "resnet18 on cifar10: 25 training and 5 test images; world size 2, backend horovod" in job.err

    run = json.loads((local.folder / "output/run.json").read_text())
    assert [rate for _, rate in run["history"]["train/lr"]] == pytest.approx([0.002, 0.004, 0.003, 0.002, 0.001, 0])
    (best,) = local.folder.glob("output/best_*.pt")
    python = json.loads(local.run(PYTHON, FOLDER / "evaluate_resnet.py", best, "test.npz").out)
    assert python["parameters"] == 11_181_642
    assert python["loss"] == pytest.approx(run["result"]["loss"], rel=1e-4)


def test_a_terminal_gets_a_progress_bar(local):
    reader, terminal = pty.openpty()
    job = local.start(*SMALL, "--epochs", 2, stderr=terminal)
    os.close(terminal)
    shown = b""
    with contextlib.suppress(OSError), open(reader, "rb", buffering=0) as screen:
        while chunk := screen.read(4096):
            shown += chunk
    assert result_of(job.wait()).samples == 1000
    assert re.search(rb"\repoch 2/2 \[#*\.+\] 1/16  \d+ images/s  \d+:\d\d left", shown), shown
    assert b"  step " not in shown


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "needs --data"),
        (["--dataset", "mnist"], "fashion-mnist"),
        (["--dataset", "synthetic", "--lr", "nan"], "--lr: 'nan' is no number"),
        (["--dataset", "synthetic", "--batch-size", "0"], "'0' is no number from 1"),
        (["--dataset", "synthetic", "--nnodes", "2"], "--nproc_per_node"),
    ],
)
def test_a_bad_option_is_named(local, arguments, message):
    assert message in local.run(TRAIN, *arguments, code=2).err
