"""The short form of scripts/chaos, and proof that its checker sees what it looks for."""

import importlib.util
import json
import os

import pytest
from harness import PYTHON, ROOT, Cluster
from harness.process import TIMEOUT
from harness.sandbox import BUILD
from training import fashion_mnist

SCRIPTS = ROOT / "scripts" / "faults"
pytestmark = pytest.mark.torch


@pytest.mark.parametrize(
    ("faults", "more"),
    [
        (3, ["--kinds", "kill_agent", "cut_off"]),
        (9, ["--no-disk", "--kinds", "kill_restoring", "kill_newcomer", "leave"]),
    ],
    ids=["train", "no-disk"],
)
def test_training_survives_a_few_faults(local, faults, more):
    if reason := Cluster.why_unavailable():
        pytest.skip(reason)
    options = ["--data", fashion_mnist(), "--faults", faults, *more]
    variables = {"PYTHONPATH": ROOT / "tests", "IDIST_BUILD_DIR": BUILD, "IDIST_TEST_TIMEOUT": TIMEOUT / 2}
    run = local.run(PYTHON, SCRIPTS / "run.py", *options, env=variables)
    assert "(coordinator)" in run.out and f"\npassed: faults={faults} " in run.out


def load_checker():
    source = importlib.util.spec_from_file_location("checker", SCRIPTS / "checker.py")
    module = importlib.util.module_from_spec(source)
    source.loader.exec_module(module)
    return module


@pytest.mark.parametrize(
    ("harm", "complaint"),
    [("overlap", "generation 0 lives beside generation 1"), ("loss", "is gone"), ("rewind", "step 20 was saved")],
)
def test_the_checker_objects(local, harm, complaint):
    chaos = load_checker()

    def begin(number, pid):
        facts = {"generation": number, "nodes": 1, "coordinator": "n1", "restarts": 0, "host": "n1", "time": number}
        lines = [json.dumps(facts | {"event": name, "rank": 0, "pid": pid}) for name in ["generation", "start"]]
        local.write(f"{number}.events", "\n".join(lines) + "\n")

    checker = chaos.Checker(local.folder)
    checkpoint = local.write("output/checkpoint_20.pt", "")
    begin(0, os.getpid() if harm == "overlap" else local.run("true").pid)
    checker.look()
    begin(1, os.getpid())
    local.write("n1.log", f"starting generation 1\ninfo: resumed at step {10 if harm == 'rewind' else 20}\n")
    if harm == "loss":
        checkpoint.unlink()
    with pytest.raises(chaos.BrokenPromiseError, match=complaint):
        checker.conclude()


@pytest.mark.parametrize(
    ("line", "complaint"), [("19", "step 20 was saved"), ("20, which is torn", "different commits")]
)
def test_the_checker_objects_to_a_lost_or_torn_commit(local, line, complaint):
    chaos = load_checker()
    for number in (0, 1):
        facts = {"generation": number, "nodes": 1, "coordinator": "n1", "restarts": 0, "event": "generation"}
        local.write(f"{number}.events", json.dumps(facts) + "\n")
    (local.folder / "returned.0.0").write_bytes(bytes([20]))
    local.write("n1.log", f"starting generation 1\nrank 0 resumed at step {line}\n")
    with pytest.raises(chaos.BrokenPromiseError, match=complaint):
        chaos.CommitChecker(local.folder).conclude()
