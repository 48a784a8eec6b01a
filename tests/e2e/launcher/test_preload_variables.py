"""--preload: a module sees the variables that the script sets before it imports that module, or the script fails."""

import pytest
from harness import IDISTRUN
from harness.preload import install

READER = "import os\nSEEN = os.environ.get('COLOUR')\n"
START = "import os, sys\nforked = 'reader' in sys.modules\n"
END = "\nimport reader\nprint(reader.SEEN, os.environ.get('COLOUR'), forked)\n"
ERROR = "PreloadError: the script changes COLOUR before it imports "


def run(local, script, modules="auto", code=0, **env):
    lazy = "def __getattr__(name):\n    if name != 'part': raise AttributeError(name)\n    import reader\n    return 1"
    env |= install(local, reader=READER, user="import reader", other="", **{"lazy/__init__": lazy})
    return local.run(IDISTRUN, "--preload", modules, local.write("train.py", START + script + END), env=env, code=code)


@pytest.mark.parametrize(
    ("script", "env", "printed"),
    [
        ("assert 'COLOUR' not in os.environ\nos.environ['COLOUR'] = 'red'", {}, "red red"),
        ("os.environ.setdefault('COLOUR', 'red')", {}, "red red"),
        ("os.environ.setdefault('COLOUR', 'red')", {"COLOUR": "blue"}, "blue blue"),
        ("os.environ.update({'COLOUR': 'blue'}, COLOUR='red')", {}, "red red"),
        ("os.environ.pop('COLOUR', None)", {"COLOUR": "blue"}, "None None"),
        ("from own import prepare\nprepare()", {}, "red red"),
        ("os.environ['COLOUR'] = 'red'\nimport user\ndel os.environ['COLOUR']", {}, "red None"),
        ("import user\nos.environ['COLOUR'] = 'RED'.lower()", {}, "None red"),
        ("from lazy import part\nos.environ['COLOUR'] = 'RED'.lower()", {}, "None red"),
        ("os.environ.update([('COLOUR', 'blue'), ('UNREAD', '1')])", {"COLOUR": "blue"}, "blue blue"),
    ],
    ids=["set", "default", "no default", "update", "pop", "own module", "between", "after", "after lazy", "same"],
)
def test_the_module_is_preloaded_and_sees_what_it_would_in_a_fresh_python(local, script, env, printed):
    local.write("own.py", "from os import environ\ndef prepare(): environ['COLOUR'] = 'red'")
    job = run(local, script, **env)
    assert (job.out, job.err) == (f"{printed} True\n", "")


@pytest.mark.parametrize(
    ("script", "printed"),
    [
        ("os.environ['COLOUR'] = 'RED'.lower()", "red red"),
        ("if len(sys.argv) > 1: os.environ['COLOUR'] = 'red'", "None None"),
        ("len(sys.argv) > 1 and os.environ.setdefault('COLOUR', 'red')", "None None"),
        ("import user; os.environ['COLOUR'] = 'red'", "None red"),
    ],
    ids=["computed", "conditional", "in an expression", "after a module that is not listed"],
)
def test_a_module_that_reads_a_variable_in_doubt_is_left_out(local, script, printed):
    job = run(local, script, "other,reader")
    assert job.out == f"{printed} False\n"
    assert job.err.startswith("idistrun: not preloading reader: importing reader reads COLOUR, which train.py (line 3)")


@pytest.mark.parametrize(
    "importing",
    ["", "try: import user\nexcept BaseException: pass", "__import__('importlib').import_module('user')"],
    ids=["directly", "in a try", "by name"],
)
def test_a_change_that_shows_only_at_run_time_is_an_error(local, importing):
    job = run(local, "os.environ.update([('COLOUR', 'secret')])\n" + importing, "user", code=1)
    assert job.out == "" and "secret" not in job.err.partition("root cause")[0]
    assert ERROR + ("user" if importing else "reader") in job.err.partition("root cause")[2]


def test_a_module_that_is_left_out_can_still_set_a_variable_for_another(local):
    local.write("site-packages/setter.py", "import os, time\ntime.time()\nos.environ['COLOUR'] = 'red'")
    job = run(local, "import setter, other")
    assert job.out == "red red False\n" and "not preloading reader: importing reader reads COLOUR" in job.err


def test_a_restart_after_an_edit_of_the_assignment_is_an_error(local):
    edit = "text = open('train.py').read().replace('red', 'blue'); open('train.py', 'w').write(text); exit(1)"
    local.write("train.py", f"import os\nos.environ['COLOUR'] = 'red'\nimport reader\n{edit}")
    options = ["--preload", "auto", "--max-restarts", 1, "train.py"]
    assert ERROR in local.run(IDISTRUN, *options, env=install(local, reader=READER), code=1).err


def test_what_a_module_writes_at_import_replaces_what_the_script_has_set(local):
    env = install(local, writer="import os\nos.environ['COLOUR'] = 'own'")
    script = "import os\nos.environ['COLOUR'] = 'red'\nimport writer\nprint(os.environ['COLOUR'])"
    assert local.run(IDISTRUN, "--preload", "auto", local.write("train.py", script), env=env).out == "own\n"


def test_a_modules_default_does_not_keep_the_script_from_setting_its_own(local):
    env = install(local, writer="import os\nos.environ.setdefault('COLOUR', 'own')")
    script = "import os, sys\nos.environ.setdefault(sys.argv[1], 'red')\nimport writer\nprint(os.environ['COLOUR'])"
    command = [IDISTRUN, "--preload", "auto", local.write("train.py", script)]
    assert local.run(*command, "OTHER", env=env).out == "own\n"
    assert ERROR + "writer" in local.run(*command, "COLOUR", env=env, code=1).err


def test_a_native_library_counts_as_reading_the_variables_that_it_names(local):
    source = '#include <cstdlib>\nint seen = std::getenv("COLOUR") != nullptr;\n'
    local.run("g++", "-shared", "-fPIC", "-o", "libnative.so", local.write("native.cpp", source))
    env = install(
        local, native="import ctypes\nSEEN = ctypes.c_int.in_dll(ctypes.CDLL('./libnative.so'), 'seen').value"
    )
    local.write("train.py", "import os, sys\nos.putenv(sys.argv[1], 'red')\nimport native\nprint(native.SEEN)")
    command = [IDISTRUN, "--preload", "auto", "train.py"]
    assert local.run(*command, "LOUR", env=env).out == "0\n"
    assert ERROR + "native" in local.run(*command, "COLOUR", env=env, code=1).err


def test_a_failed_import_has_the_traceback_of_a_fresh_python(local):
    local.write("train.py", "import importlib\ntry: import absent\nfinally: importlib.import_module('missing')")
    fresh, forked = (local.run(IDISTRUN, *more, "train.py", code=1).err for more in ([], ["--preload", "json"]))
    assert forked.partition("idistrun:")[0] == fresh.partition("idistrun:")[0]


@pytest.mark.torch
def test_openmp_gets_the_number_of_threads_that_the_script_sets(local):
    script = """
        import os, sys
        print("torch" in sys.modules)
        os.environ["OMP_NUM_THREADS"] = "2"
        os.environ["MKL_DYNAMIC"] = "false"
        os.environ.update([("CUDA_VISIBLE_DEVICES", "")])
        import torch
        os.environ["OMP_NUM_THREADS"] = str(3)
        import torch.nn
        print(torch.get_num_threads())
    """
    job = local.run(IDISTRUN, "--preload", "torch", local.write("train.py", script), env={"OMP_NUM_THREADS": 1})
    assert (job.out, job.err) == ("True\n2\n", "")
