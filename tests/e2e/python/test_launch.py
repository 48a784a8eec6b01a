"""idistrun.launch() and python -m idistrun."""

import signal
import textwrap
from pathlib import Path

import pytest
from harness import PYTHON
from harness.frameworks import frameworks_python
from harness.jobs import WORKERS
from harness.library import PACKAGE


def script(sandbox, definitions, main):
    text = "import os, sys, time, idistrun\n" + textwrap.dedent(definitions) + '\nif __name__ == "__main__":\n'
    return sandbox.write("main.py", text + textwrap.indent(textwrap.dedent(main), "    "))


def test_the_module_is_the_launcher_and_imports_no_torch(local):
    local.write("a.py", "import sys, idistrun; idistrun.launch; print(sys.executable, 'torch' in sys.modules)")
    env = PACKAGE | {"PATH": local.environment["PATH"].partition(":")[2]}
    assert local.run(PYTHON, "-m", "idistrun", "--nproc_per_node", 2, "a.py", env=env).out == f"{PYTHON} False\n" * 2


def test_results_come_in_the_order_of_the_ranks(local):
    definitions = """
        import dataclasses
        @dataclasses.dataclass
        class Share:
            value: int
        def work(share):
            print("rank", os.environ["RANK"], os.environ["WORD"])
            return Share(share.value * int(os.environ["RANK"]))
    """
    main = """
        options = dict(tag_output=True, env={"WORD": "a b"}, keep_descendants=False, hang_timeout=None)
        assert idistrun.launch(work, [Share(7)], 3, **options) == [Share(0), Share(7), Share(14)]
        offset = Share(5)
        shares = idistrun.launch(lambda: Share(offset.value + int(os.environ["RANK"])), nproc_per_node=2)
        assert shares == [Share(5), Share(6)]
        assert idistrun.launch(sys.exit, nproc_per_node=2) == [None, None]
    """
    job = local.run(PYTHON, script(local, definitions, main), env=PACKAGE)
    assert sorted(job.out.splitlines()) == [f"[{rank}] rank {rank} a b" for rank in range(3)] and not job.err


@pytest.mark.parametrize("options", ["nproc_per_node=2", "hosts='localhost:1,127.0.0.1:1'"])
def test_a_failure_raises_one_exception_with_the_root_cause(local, options):
    definitions = """
        def load():
            raise KeyError("no such batch")
        def work(how):
            if os.environ["RANK"] == "1":
                load() if how == "raise" else os.abort()
            time.sleep(1000)
    """
    main = f"""
        for how in "raise", "abort":
            try:
                idistrun.launch(work, [how], {options})
            except idistrun.JobError as error:
                print(error.rank, error.exit_code, repr(error.__cause__), "in load" in (error.traceback or ""))
                assert str(error).startswith("root cause: rank 1") and (error.traceback or "") in str(error) + "\\n"
    """
    job = local.run(PYTHON, script(local, definitions, main), env=PACKAGE)
    assert job.out == "1 1 KeyError('no such batch') True\n1 134 None False\n"


@pytest.mark.parametrize("program", [["main.py"], ["-m", "main"]])
def test_a_spawned_child_of_a_lambda_finds_the_scripts_definitions(local, program):
    definitions = """
        import concurrent.futures, multiprocessing
        class Data:
            def load(self): return 7
        def double(value): return 2 * value
        def work(data):
            with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                return pool.submit(double, pool.submit(data.load).result()).result()
    """
    script(local, definitions, "print(idistrun.launch(lambda data: work(data), [Data()], 2))")
    assert local.run(PYTHON, *program, env=PACKAGE).out == "[14, 14]\n"


def test_only_the_last_generations_results_count(local):
    definitions = """
        def work():
            if os.environ["IDIST_GENERATION"] == "0" and os.environ["RANK"] == "1":
                raise OSError("once")
            return os.environ["IDIST_GENERATION"]
    """
    main = "print(idistrun.launch(work, nproc_per_node=2, max_restarts=1, preload='json'))"
    assert local.run(PYTHON, script(local, definitions, main), env=PACKAGE).out == "['1', '1']\n"


def test_mistakes_are_named(local):
    job = local.run(PYTHON, script(local, "", "idistrun.launch(print, nproc_per_nod=2, hots=1)"), env=PACKAGE, code=1)
    assert job.err.endswith("ValueError: unknown option --hots; did you mean --hosts?\n")
    unguarded = local.write("bare.py", "import idistrun\ndef work(): pass\nidistrun.launch(work)")
    assert 'put that call under `if __name__ == "__main__":`' in local.run(PYTHON, unguarded, env=PACKAGE, code=1).err


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.parametrize("options", ["nproc_per_node=2", "hosts='localhost:1,127.0.0.1:1'"])
def test_nothing_outlives_a_caller_that_is_interrupted_or_killed(local, number, options):
    definitions = "def work():\n    os.system('sleep 1000 & echo ready')\n    time.sleep(1000)"
    caller = local.start(PYTHON, script(local, definitions, f"idistrun.launch(work, {options})"), env=PACKAGE)
    caller.wait_for("ready", 2)
    caller.signal(number)
    caller.wait(-number)
    assert number == signal.SIGKILL or not local.processes()
    local.wait_until_empty()


def test_large_values_travel_to_other_nodes_and_back_with_no_shared_file(cluster, launch):
    options = "hosts='n1,n2'" if "-H" in launch else "nnodes=2"
    main = f"""
        data = os.urandom(3_000_000)
        results = idistrun.launch(lambda: (os.uname().nodename, data[::-1]), {options})
        assert results == [("n1", data[::-1]), ("n2", data[::-1])]
    """
    for node in cluster.nodes[1:]:
        node.namespaces.configure(f"mount -t tmpfs own {cluster.folder / 'tmp'}")
    cluster.nodes[0].run(*([] if "-H" in launch else launch[:4]), PYTHON, script(cluster, "", main), env=PACKAGE)


@pytest.mark.peers
@pytest.mark.torch
def test_functions_of_a_notebook_run_fail_and_are_interrupted(local):
    python = frameworks_python()
    local.run(
        python, WORKERS / "notebook.py", env=PACKAGE | {"PATH": f"{Path(python).parent}:{local.environment['PATH']}"}
    )
