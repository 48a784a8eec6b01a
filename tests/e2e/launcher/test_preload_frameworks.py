"""--preload with Hugging Face's packages. `scripts/test-frameworks` installs them."""

import os

import pytest
from harness import IDISTRUN
from harness.jobs import WORKERS, lines_of

pytestmark = [pytest.mark.peers, pytest.mark.torch]
PACKAGES = "torch,transformers,datasets,pandas,pyarrow"


@pytest.fixture
def env(local):
    python = os.environ.get("IDIST_FRAMEWORKS_PYTHON")
    if not python:
        pytest.skip("run scripts/test-frameworks")
    return {"PYTHON_EXEC": python, "HF_HUB_OFFLINE": 1}


def test_a_trainer_that_is_restarted_ends_with_the_model_of_fresh_workers(local, env):
    def results(*options):
        job = local.run(IDISTRUN, *options, "-np", 2, "--max-restarts", 1, WORKERS / "with_trainer.py", env=env)
        assert "preload" not in job.err and "restart 1 of 1" in job.err
        return [line.split()[1:] for line in lines_of([job]) if line.startswith("result")]

    (_, *first), (_, *second) = results()
    assert first == second and first[0] == "cache/datasets"
    for modules in "auto", PACKAGES:
        assert results("--preload", modules) == [["True", *first]] * 2


def test_a_variable_from_a_file_is_an_error_only_if_an_import_has_read_it(local, env):
    script = """
        import os
        for line in open("settings"):
            name, value = line.split()
            os.environ.setdefault(name, value)
        import datasets
        from transformers import Trainer
    """
    command = [IDISTRUN, "--preload", "auto", local.write("train.py", script)]
    local.write("settings", "TOKENIZERS_PARALLELISM false\nWANDB_PROJECT mine\nCUDA_VISIBLE_DEVICES 0\nMASTER_PORT 1\n")
    assert local.run(*command, env=env).err == ""
    for name in "HF_HOME", "ARROW_DEFAULT_MEMORY_POOL", "TORCHINDUCTOR_CACHE_DIR":
        local.write("settings", f"{name} system\n")
        assert f"PreloadError: the script changes {name} before" in local.run(*command, env=env, code=1).err
