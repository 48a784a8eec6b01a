"""--preload: which modules the server imports, for `auto` and after one of them has ruled out forking."""

import pytest
from harness import IDISTRUN
from harness.preload import REFUSAL, install

# Prints those of the installed modules that were there before the first line.
REPORT = "import sys\nprint(*sorted(name for name in sys.modules if name.startswith('lib_')))\n"
LAZY = """
    import importlib
    def __getattr__(name):
        if name.startswith("_"): raise AttributeError(name)
        return importlib.import_module(f"{__name__}.of_{name}")
"""


@pytest.mark.parametrize(
    "program",
    [["train.py"], ["-m", "train"], ["python", "-umown"], ["python", "-c", REPORT + "import own.data, lib_a"]],
    ids=["script", "module", "package", "code"],
)
def test_auto_finds_the_imports_of_the_program_and_of_its_own_modules(local, program):
    env = install(local, lib_a="", lib_b="", lib_c="")
    local.write("train.py", REPORT + "import lib_a\nfrom own import data\n")
    local.write("own/__init__.py", "")
    local.write("own/__main__.py", REPORT + "import lib_a\nfrom . import data\n")
    local.write("own/data.py", "from .more import x")
    local.write("own/more.py", "import lib_b as x")
    job = local.run(IDISTRUN, "--preload", "auto", *program, env=env)
    assert (job.out, job.err) == ("lib_a lib_b\n", "")


def test_auto_takes_only_what_the_script_always_imports(local):
    env = install(
        local, **{f"lib_{name}": "" for name in ["tried", "main", "after", "maybe", "never", "typed", "late"]}
    )
    script = """
try:
    import lib_tried, absent, lib_after
except ImportError:
    pass
from typing import TYPE_CHECKING
if TYPE_CHECKING: import lib_typed
if len(sys.argv) > 1: import lib_maybe
def unused(): import lib_never
def main():
    import lib_main
    if len(sys.argv) == 1: return
    import lib_late
if __name__ == "__main__": main()
"""
    job = local.run(IDISTRUN, "--preload", "auto", local.write("train.py", REPORT + script), env=env)
    assert (job.out, job.err) == ("lib_main lib_tried\n", "")


@pytest.mark.parametrize("modules", ["auto", "lib_lazy"])
def test_the_names_that_the_script_takes_from_a_lazy_package_are_loaded(local, modules):
    env = install(local, **{"lib_lazy/__init__": LAZY, "lib_lazy/of_Used": "", "lib_lazy/of_Other": ""})
    script = local.write("train.py", REPORT + "from lib_lazy import Used")
    assert local.run(IDISTRUN, "--preload", modules, script, env=env).out == "lib_lazy lib_lazy.of_Used\n"


def test_under_auto_a_restart_sees_edits_to_the_scripts_own_modules(local):
    local.write("own.py", "import lib_a\nprint('old')")
    script = REPORT + "import own\nif not hasattr(own, 'x'): open('own.py', 'w').write('x = print(1)'); exit(1)"
    options = ["--preload", "auto", "--max-restarts", 1, local.write("train.py", script)]
    assert local.run(IDISTRUN, *options, env=install(local, lib_a="")).out == "lib_a\nold\nlib_a\n1\n"


@pytest.mark.parametrize(("script", "code"), [("import os; '\\d' is 1", 0), ("import (", 1)])
def test_auto_says_when_it_finds_nothing_and_leaves_the_scripts_faults_to_python(local, script, code):
    fresh = local.run(IDISTRUN, local.write("train.py", script), code=code)
    job = local.run(IDISTRUN, "--preload", "auto", "train.py", code=code)
    assert job.err.startswith(REFUSAL + "auto finds no installed module")
    assert job.err.count("Syntax") == fresh.err.count("Syntax") > 0


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import threading\nthreading.Timer(1000, print).start()", "importing lib_bad leaves a thread running"),
        ("import lib_rank", "lib_rank uses RANK when it is imported"),
        ("raise OSError('no')", "cannot import lib_bad: OSError: no"),
        ("import os\nos.abort()", "was killed by SIGABRT during the import of lib_bad"),
        ("print('x' * 70000)", "print more than 64 KiB"),
    ],
    ids=["thread", "rank", "error", "crash", "output"],
)
def test_one_module_that_cannot_be_preloaded_is_named_and_the_others_are_preloaded(local, source, cause):
    env = install(local, lib_a="print('a')", lib_bad=source, lib_rank="import os\nos.getenv('RANK')", lib_z="")
    job = local.run(IDISTRUN, "--preload", "lib_a,lib_bad,lib_z", "-np", 2, local.write("train.py", REPORT), env=env)
    assert sorted(job.out.splitlines()) == ["a", "a", "lib_a lib_z", "lib_a lib_z"]
    [line] = job.err.splitlines()
    assert line.startswith("idistrun: not preloading lib_bad: ") and cause in line


def test_each_refused_module_has_its_line_also_when_none_is_left(local):
    job = local.run(IDISTRUN, "--preload", "absent,missing.part", local.write("train.py", ""))
    first, second = job.err.splitlines()
    assert first.startswith("idistrun: not preloading absent: cannot import absent")
    assert second.startswith(REFUSAL + "cannot import missing")


def test_a_script_whose_path_leads_to_another_copy_of_a_preloaded_module_fails(local):
    env = install(local, lib_a="")
    local.write("vendor/lib_a.py", "")
    script = "import sys\nsys.path.insert(0, sys.argv[1])\nimport lib_a"
    command = [IDISTRUN, "--preload", "auto", local.write("train.py", script)]
    assert local.run(*command, ".", env=env).err == ""
    assert "vendor/lib_a.py, but --preload has imported another" in local.run(*command, "vendor", env=env, code=1).err
