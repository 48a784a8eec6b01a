"""Mistakes in a training program that only a whole run shows, and the compiler's answer to a wrong type."""

import json
import re
import shlex
import subprocess

import pytest
from harness import IDISTRUN, TEST_BIN
from harness.library import launcher
from harness.sandbox import BUILD

pytestmark = pytest.mark.torch
SCENARIO = [TEST_BIN / "training_test", "scenario"]


@pytest.mark.parametrize(("made", "call"), [("model", "auto_model"), ("loader", "auto_dataloader")])
def test_what_is_made_before_the_job_is_refused(local, made, call):
    launched = local.run(IDISTRUN, "-np", 2, *SCENARIO, "too_early", made, "launch", code=1)
    assert f"{call} was called by one of 2 ranks that have not joined their job" in launched.err
    spawned = local.run(*SCENARIO, "too_early", made, "spawn", code=1)
    assert f"{call} was called before this rank joined its job" in spawned.err
    local.run(*SCENARIO, "too_early", made, "alone")


@pytest.mark.parametrize("model", ["alive", "destroyed"])
def test_the_end_of_the_job_finds_replicas_that_differ(local, model):
    job = local.run(IDISTRUN, "-np", 2, *SCENARIO, "edit_at_end", 1, model, code=1)
    assert "drifted apart: rank 0 and rank 1 differ in 'head.bias'" in job.err


def test_rank_0_may_change_its_model_for_export(local):
    assert local.run(IDISTRUN, "-np", 3, *SCENARIO, "edit_at_end", 0, "destroyed").err_without_reminders == ""
    converted = local.run(IDISTRUN, "-np", 2, *SCENARIO, "edit_at_end", 0, "converted")
    assert "warning: rank 0 ends with another model than rank 1" in converted.err


def test_ranks_that_round_otherwise_have_not_drifted(local):
    job = local.run(IDISTRUN, "-np", 2, *SCENARIO, "round_otherwise")
    assert (sorted(job.out.splitlines()), job.err_without_reminders) == (["same 0", "same 1"], "")


@pytest.mark.parametrize("backend", ["shm", "gloo", "mpi"])
def test_a_mismatch_names_the_programs_calls(local, backend):
    job = local.run(*launcher(backend, 2), *SCENARIO, "save_on_one_rank", backend, code=None)
    assert job.code != 0
    first, second = (job.err.partition(f"rank {rank} called ")[2].partition("\n")[0] for rank in range(2))
    assert first.endswith("Checkpoint::save") and second.endswith("the backward pass"), job


@pytest.mark.parametrize("backend", ["shm", "mpi"])
def test_a_background_save_that_nobody_waits_for_fails_the_job(local, backend):
    job = local.run(*launcher(backend, 2), *SCENARIO, "fail_in_background", backend, code=None)
    assert job.code != 0 and "caught cannot write ./checkpoint_1.pt" in job.err


def test_a_signal_to_an_idle_rank_stops_the_busy_ones(local):
    job = local.run(IDISTRUN, "-np", 2, *SCENARIO, "stop_in_join", "return")
    assert sorted(job.out.splitlines()) == ["./checkpoint_1.pt", "stopped 1", "stopped 1"]
    assert local.run(IDISTRUN, "-np", 2, *SCENARIO, "stop_in_join", "exit", code=75).out == "./checkpoint_1.pt\n"


@pytest.mark.asan
@pytest.mark.parametrize("backend", ["shm", "gloo"])
def test_an_exit_finishes_the_librarys_work_before_any_handler_and_leaves_the_job_after_them(local, backend):
    job = local.run(IDISTRUN, "-np", 2, *SCENARIO, "exit_while_saving", env={"IDIST_BACKEND": backend})
    assert job.out == "saved 1, ranks 2\n" * 2


def test_a_process_with_no_job_finishes_its_background_save(local):
    local.run(*SCENARIO, "save_with_no_job")
    assert [path.name for path in local.folder.glob("checkpoint*")] == ["checkpoint_1.pt"]


@pytest.mark.parametrize("backend", ["shm", "gloo", "mpi"])
def test_a_group_has_its_own_backend(local, backend):
    job = local.run(*launcher(backend, 3), *SCENARIO, "group_backends", backend, code=None)
    # The Gloo of torch 2.8 prints amid these lines.
    assert sorted(re.findall(rb"(gloo|shm) 4\n", job.stdout)) == [b"gloo", b"gloo", b"shm", b"shm"], job
    assert "new_group cannot use backend 'pigeon'" in job.err


WRONG_TYPES = """
#include <idist/training/auto_model.hpp>
#include <idist/training/checkpoint.hpp>
#include <idist/training/weights.hpp>
struct Plain {};
void use(idist::Checkpoint& checkpoint, Plain plain, const int fixed, std::map<int, at::Tensor> tensors) {
  checkpoint.track("a", plain).track("b", fixed).track("c", tensors);
  auto model = idist::auto_model(plain);
  idist::load_weights(plain, "weights.pt");
}
"""


def test_a_wrong_type_gets_one_line_from_the_compiler(local):
    entries = json.loads((BUILD / "compile_commands.json").read_text())
    command = shlex.split(next(each["command"] for each in entries if "tutorial_distributed" in each["command"]))
    source = local.write("wrong.cpp", WRONG_TYPES)
    words = [*command[: command.index("-o")], "-w", "-fsyntax-only", source]
    said = subprocess.run(words, capture_output=True, text=True, check=False).stderr
    errors = [line.partition("static assertion failed: ")[2] for line in said.splitlines() if " error: " in line]
    assert sorted(error.split()[0] for error in errors) == [*["Checkpoint"] * 3, "auto_model", "load_weights"], said
