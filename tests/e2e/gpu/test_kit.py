"""scripts/test-gpu itself. The tests that it selects also run in CI by themselves."""

import json
import runpy
import tarfile

import pytest
from harness import PYTHON, ROOT
from harness.sandbox import BUILD

pytestmark = pytest.mark.torch
KIT = [ROOT / "scripts/test-gpu", "--built", BUILD, "--output", "out"]


def test_it_writes_a_report_and_keeps_what_the_processes_printed(local):
    local.run(*KIT, "--cpu", "-k", "in_all_reduce", "launcher")
    report = (local.folder / "out/report.txt").read_text()
    assert report.startswith("idistrun's GPU kit, on the CPU: passed\n") and "1 passed, 0 failed" in report
    with tarfile.open(local.folder / "out/fixtures.tar.gz") as archive:
        saved = {file.name.rpartition("/")[2]: archive.extractfile(file).read() for file in archive if file.isfile()}
    assert b"rank 1 is in load_batch" in saved["1.stderr"]
    assert json.loads(saved["recorder-gloo-rank0.json"])["entries"][-1]["profiling_name"] == "gloo:all_reduce"


def test_a_failure_and_the_time_limit_are_in_the_report(local):
    local.write(
        "empty/bin/idistrun",
        "#!/bin/sh\nprintf 'idistrun: root cause: rank 1\\n    no GPU\\n' >&2\nexit 9\n",
        mode=0o755,
    )
    failed = local.run(*KIT, "--built", "empty", "--cpu", "-k", "each_device", "launcher", code=1)
    assert "FAILED test_each_device_gets_a_worker[gloo]: root cause: rank 1 no GPU\n" in failed.out
    cut = local.run(*KIT, "--cpu", "--time-limit", 0.001, "launcher", "train", code=1)
    assert "FAILED interrupted" in cut.out and "FAILED not started" in cut.out


def test_without_a_gpu_it_says_so(local):
    assert "sees no GPU" in local.run(*KIT, env={"CUDA_VISIBLE_DEVICES": ""}, code=1).err


def test_its_parts_have_every_gpu_test_once(local):
    def collect(*arguments):
        command = [PYTHON, "-m", "pytest", "--collect-only", "-q", "-p", "no:cacheprovider", *arguments]
        return [line for line in local.run(*command, cwd=ROOT).out.splitlines() if "::" in line]

    parts = runpy.run_path(str(ROOT / "scripts/gpu_kit/parts.py"))["PARTS"].values()
    selected = [collect(f"tests/e2e/{part.file}", "-m", "kit and gpu", "-k", part.selection) for part in parts]
    assert sorted(test for tests in selected for test in tests) == sorted(collect("-m", "gpu"))
