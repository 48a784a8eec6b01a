"""distilgpt2 from Hugging Face, fine-tuned in C++ and in Transformers. It downloads the model."""

import json
import os
import subprocess

import pytest
from harness import IDISTRUN, TEST_BIN
from training import FOLDER

pytestmark = [pytest.mark.torch, pytest.mark.peers]


def transformers(local, step):
    """Outside the sandbox, which has no network."""
    python = os.environ.get("IDIST_FRAMEWORKS_PYTHON") or pytest.skip("runs through scripts/test-frameworks")
    command = [python, FOLDER / "fine_tune_gpt2.py", step]
    return subprocess.run(command, cwd=local.folder, stdout=subprocess.PIPE, text=True, check=True).stdout


def test_two_ranks_fine_tune_it_as_transformers_does_alone(local):
    transformers(local, "prepare")
    losses = []
    for source in ["published.safetensors", "state.pt", "sharded"]:
        job = local.run(IDISTRUN, "-np", 2, TEST_BIN / "training_test", "scenario", "fine_tune", source)
        losses.append([float(line.removeprefix("loss ")) for line in job.out.splitlines()])
    expected = json.loads(transformers(local, "compare"))
    print(losses, expected)
    assert losses == [pytest.approx(expected["losses"], abs=1e-3)] * 3
    assert expected["final"][1] == pytest.approx(expected["final"][0], abs=1e-3)
    assert expected["final"][1] < expected["losses"][0] - 0.5
