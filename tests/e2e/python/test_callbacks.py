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


def train(local, framework, *arguments, ranks=2, env=None, code=0):
    """Returns each rank's weights, its number of batches, and the backend that the profiler saw."""
    python = PYTHON if framework == "ignite" else frameworks_python()
    variables = PACKAGE | {"PYTHON_EXEC": python, "HF_HUB_OFFLINE": 1, "OMP_NUM_THREADS": 1} | (env or {})
    options = ["--nproc-per-node", ranks, "--events", "log"]
    job = local.run(IDISTRUN, *options, WORKERS / "preempted.py", framework, *arguments, env=variables, code=code)
    return set(re.findall(r"(?m)^result (\w+) (\d+) (\w*)$", job.out))


# After so many batches of each run. Among them are one within a step, one before a validation, and an epoch's last.
CASES = [
    pytest.param(framework, ranks, loaders, [3, 1, 3, 2, 6], marks=extra)
    for framework in ("transformers", "lightning", "ignite")
    for ranks, loaders in ((2, 0), (2, 1), (1, 0), (1, 1))
]


@pytest.mark.parametrize(("framework", "ranks", "loaders", "signals"), [("ignite", 2, 0, [11]), *CASES])
def test_a_run_that_is_preempted_and_resumed_ends_in_the_unbroken_runs_weights(
    local, framework, ranks, loaders, signals
):
    options = {"ranks": ranks, "env": {"LOADERS": loaders}}
    [(weights, batches, _)] = train(local, framework, "plain", **options)
    shutil.rmtree(local.folder / "out", ignore_errors=True)
    for batch in signals:
        assert not train(local, framework, batch, code=75, **options)
    # As a kill leaves it in the middle of saving.
    local.write("out/checkpoint-999/trainer_state.json", '{"best')
    [(resumed, rest, _)] = train(local, framework, **options)
    assert resumed == weights and 0 < int(rest) <= int(batches) - sum(signals)
    last = read_events(local.folder / "log", "progress")[-1]
    assert last["step"] == (24 if framework == "ignite" else 12)
    assert framework == "ignite" or last["numbers"]["loss"] > 0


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
