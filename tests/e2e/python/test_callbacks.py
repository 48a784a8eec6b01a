"""The callbacks and the shm backend under the real frameworks. `scripts/test-frameworks` installs what CI lacks."""

import re
import shutil

import pytest
from harness import IDISTRUN, PYTHON
from harness.frameworks import frameworks_python
from harness.jobs import WORKERS, read_events
from harness.library import PACKAGE
from harness.terminal import Terminal

pytestmark = pytest.mark.torch
extra = pytest.mark.peers

# Preloaded, since they take most of a run's time.
IMPORTS = {
    "accelerate": "accelerate",
    "ignite": "torch._dynamo,ignite.handlers",
    "lightning": "torch._dynamo,lightning",
    "transformers": "transformers.trainer",
}


def run(local, framework, *arguments, ranks=2, env=None, code=0, options=()):
    python = PYTHON if framework == "ignite" else frameworks_python()
    variables = PACKAGE | {"PYTHON_EXEC": python, "HF_HUB_OFFLINE": 1, "OMP_NUM_THREADS": 1} | (env or {})
    options = ["--nproc-per-node", ranks, "--events", "log", "--preload", IMPORTS[framework], *options]
    return local.run(IDISTRUN, *options, WORKERS / "preempted.py", framework, *arguments, env=variables, code=code)


def results_of(job):
    """Each rank's weights, its number of batches, and the backend that the profiler saw."""
    return set(re.findall(r"(?m)^result (\w+) (\d+) (\w*)$", job.out))


def said_by(job):
    """The callback's lines, without the launcher's indented quotes of them."""
    return re.findall(r"(?m)^(?! {4}).*idistrun: ((?:resumed|the commit|cannot keep|warning: the training).*)", job.err)


def train(local, *arguments, **options):
    return results_of(run(local, *arguments, **options))


def unbroken(local, framework, **options):
    [(weights, batches, _)] = train(local, framework, "plain", **options)
    shutil.rmtree(local.folder / "out", ignore_errors=True)
    return weights, int(batches)


def restarted(local, framework, kills, env, **options):
    """Returns the weights, the last generation's batches, and what the callback said."""
    launcher = ["--max-restarts", len(kills.split())]
    job = run(local, framework, env=env | {"KILLS": kills}, options=launcher, **options)
    [(weights, batches, _)] = results_of(job)
    return weights, int(batches), said_by(job)


def case(*values, marks=extra):
    return pytest.param(*values, marks=marks, id="-".join(map(str, values[:3])).replace(" ", "+"))


# The signals come after so many batches of each run: within a step, before a validation, and at an epoch's last.
@pytest.mark.parametrize(
    ("framework", "ranks", "setup", "signals"),
    [
        case("ignite", 2, "", [11], marks=()),
        case("ignite", 1, "generator persistent", [8, 3]),
        case("lightning", 2, "workers", [3, 9]),
        case("lightning", 1, "generator persistent", [7, 1]),
        case("lightning", 1, "one-step", [3]),
        case("transformers", 2, "", [3, 7]),
        case("transformers", 1, "persistent only-model", [7, 3]),
    ],
)
def test_a_run_that_is_preempted_and_resumed_ends_in_the_unbroken_runs_weights(local, framework, ranks, setup, signals):
    options = {"ranks": ranks, "env": {"SETUP": setup}}
    weights, batches = unbroken(local, framework, **options)
    for batch in signals:
        assert not train(local, framework, batch, code=75, **options)
    # As a kill leaves it in the middle of saving.
    local.write("out/checkpoint-999/trainer_state.json", '{"best')
    [(resumed, rest, _)] = train(local, framework, **options)
    assert resumed == weights and 0 < int(rest) <= batches - sum(signals)
    last = read_events(local.folder / "log", "progress")[-1]
    assert last["step"] == (24 if framework == "ignite" else 3 if setup == "one-step" else 12)
    assert framework == "ignite" or last["numbers"]["loss"] > 0


# From three ranks on, the last bits depend on the order of DDP's buckets.
@pytest.mark.parametrize(
    ("framework", "ranks", "setup"),
    [
        case("ignite", 3, "workers"),
        case("ignite", 2, "fsdp"),
        case("ignite", 1, "generator persistent"),
        case("lightning", 3, ""),
        case("lightning", 2, "fsdp"),
        case("lightning", 1, "generator persistent"),
        case("transformers", 3, ""),
        case("transformers", 1, "persistent"),
    ],
)
def test_a_run_whose_worker_is_killed_goes_on_from_memory(local, framework, ranks, setup):
    options = {"ranks": ranks, "env": {"SETUP": setup}}
    weights, _ = unbroken(local, framework, **options)
    # After a validation, after an epoch, and within a later one.
    steps = [4, 8, 14] if framework == "ignite" else [2, 4, 7]
    said = [f"resumed at step {step} from memory" for step in steps]
    assert restarted(local, framework, "5 5 7", **options) == (weights, 10, said)
    assert not [*local.folder.glob("preempted.*"), *local.folder.glob("out/checkpoint-*")]


@pytest.mark.parametrize(
    ("framework", "setup", "kills"),
    [
        case("ignite", "unfreeze", "19"),
        case("lightning", "unfreeze", "19"),
        case("lightning", "best", "19"),
        case("lightning", "reload", "11"),
        case("transformers", "early", "19"),
        case("transformers", "stream", "8"),
    ],
)
def test_a_commit_holds_what_the_frameworks_own_resume_would_lose(local, framework, setup, kills):
    options = {"ranks": 1, "env": {"SETUP": setup}}
    weights, _ = unbroken(local, framework, **options)
    resumed, _, [said] = restarted(local, framework, kills, **options)
    assert resumed == weights and said.endswith("from memory")


@extra
def test_a_trainer_that_has_stopped_early_trains_no_further_from_its_checkpoint(local):
    options = {"ranks": 1, "env": {"SETUP": "early"}}
    [(weights, batches, _)] = train(local, "transformers", **options)
    assert int(batches) < 6 * 8
    assert train(local, "transformers", **options) == {(weights, "0", "")}


@extra
@pytest.mark.parametrize("framework", ["ignite", "lightning", "transformers"])
def test_a_second_run_in_one_process_gets_its_own_commit(local, framework):
    options = {"ranks": 1, "env": {"SETUP": "twice"}}
    weights, _ = unbroken(local, framework, **options)
    resumed, batches, said = restarted(local, framework, "35", **options)
    step = {"ignite": 10, "lightning": 17, "transformers": 5}[framework]
    assert (resumed, batches, said[1:]) == (weights, 24 + 14, [f"resumed at step {step} from memory"])
    assert "is of a finished or another run; going on from step 0" in said[0]


@extra
@pytest.mark.parametrize("framework", ["ignite", "lightning", "transformers"])
def test_a_run_takes_the_newer_of_a_commit_and_a_checkpoint(local, framework):
    weights, _ = unbroken(local, framework, ranks=1)
    # The stop's checkpoint is one step ahead of the last commit, which --state-dir keeps.
    options = {"ranks": 1, "options": ["--state-dir", "state", "--max-restarts", 1]}
    run(local, framework, 4, code=75, **options)
    job = run(local, framework, env={"KILLS": 7}, **options)
    first, second = (4, 10) if framework == "ignite" else (2, 5)
    assert said_by(job) == [f"resumed at step {first} from the checkpoint", f"resumed at step {second} from memory"]
    assert results_of(job) == {(weights, "14", "")}


def test_commits_are_paced_by_default_and_all_ranks_agree_on_the_steps(local):
    options = {"ranks": 2, "env": {"SETUP": "paced"}}
    weights, batches, [said] = restarted(local, "ignite", "13", **options)
    assert said == f"resumed at step {24 - batches} from memory" and 1 <= 24 - batches <= 12
    assert weights == unbroken(local, "ignite", **options)[0]


@extra
def test_a_setup_that_cannot_be_committed_says_so_and_starts_over(local):
    _, batches, said = restarted(local, "ignite", "5", {"SETUP": "zero"})
    line = "cannot keep the training state in memory with a sharded optimizer; restarts need a checkpoint"
    assert (batches, said) == (24, [line] * 2)


@extra
def test_a_run_whose_commit_is_lost_needs_a_checkpoint(local):
    options = {"ranks": 1, "options": ["--state-dir", "state", "--max-restarts", 1]}
    run(local, "ignite", 4, code=75, **options)
    [part] = local.folder.glob("state/*/rank-0.*")
    part.unlink()
    checkpoint = (local.folder / "preempted.pt").rename(local.folder / "hidden")
    assert "StateLost" in run(local, "ignite", code=1, **options).err
    checkpoint.rename(local.folder / "preempted.pt")
    assert said_by(run(local, "ignite", env={"KILLS": 3}, **options)) == [
        "warning: the training state in memory is lost; resumed at step 4 from the checkpoint",
        "resumed at step 6 from memory",
    ]


@extra
@pytest.mark.parametrize("framework", ["transformers", "accelerate", "lightning"])
def test_shm_trains_as_gloo_does_and_shows_in_the_profiler(local, framework, tmp_path_factory):
    cache = {"IDIST_CACHE_DIR": tmp_path_factory.getbasetemp() / "shm"}
    [(weights, _, seen)] = train(local, framework, "plain", env=cache | {"BACKEND": "shm"})
    [(expected, _, _)] = train(local, framework, "plain")
    assert (weights, seen) == (expected, "shm")


@extra
def test_trainers_screen_keeps_every_line_that_it_has_alone(local):
    def screen(*launcher):
        env = PACKAGE | {"RANK": 0, "WORLD_SIZE": 1, "OMP_NUM_THREADS": 1, "HF_HUB_OFFLINE": 1}
        command = [*launcher, frameworks_python(), WORKERS / "preempted.py", "transformers", "plain"]
        lines = Terminal(local, *command, env=env, columns=160).wait().screen()
        return [re.sub(r"[\d.]+(e[-+]\d+)?|\|.*\|", "", line).replace("s/it", "it/s").split() for line in lines]

    alone = screen()
    assert sum("{'eval_loss':" in line for line in alone) == 3 and screen(IDISTRUN) == alone
    assert [line for line in screen(IDISTRUN, "--nproc-per-node", 2) if "{'" in "".join(line[:1])] == [
        line for line in alone if "{'" in "".join(line[:1])
    ]
