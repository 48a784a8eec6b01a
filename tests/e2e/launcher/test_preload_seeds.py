"""--preload: workers never share what an import drew from chance, the clock or its pid, and keep chosen seeds."""

import json
import os
import re
import tempfile

import pytest
from harness import IDISTRUN
from harness.jobs import WORKERS
from harness.preload import HELPER, PRELOAD, REFUSAL, kinds, write_job


def drawn(local, helper, expression):
    """What `expression` gives on two ranks in two generations, with the kind of those workers and the first message."""
    script = f"""
        open(f"drawn-{{generation}}-{{os.environ['RANK']}}", "w").write(str(eval({expression!r}, vars(helper))))
        open(f"done-{{generation}}-{{os.environ['RANK']}}", "w")
        wait_for(f"done-{{generation}}-0")
        exit(generation == 0 and os.environ["RANK"] == "1")
    """
    job = local.run(*PRELOAD, "--nproc-per-node", 2, "--max-restarts", 1, write_job(local, script, helper + "\n"))
    values = [path.read_text() for path in sorted(local.folder.glob("drawn-*"))]
    return values, {kind[:-1] for kind in kinds(job)}, job.err.splitlines()[0]


@pytest.mark.parametrize(
    ("helper", "expression", "reason"),
    [
        ("import random\nx = random.random()", "x", "uses random without a seed"),
        ("import random\nx = random.random()\nrandom.seed(1)", "x", "uses random without a seed"),
        ("import random\nx = random.random()\nimport psutil", "x", "uses random without a seed"),
        ("import random\nx = random.Random().random()", "x", "uses a random.Random() without"),
        ("import copy, random\nown = copy.copy(random.Random())", "own.random()", "uses a random.Random() without"),
        ("import random, time\nrandom.seed(time.time_ns())", "random.random()", "helper (line 4) reads the clock"),
        ("from datetime import datetime\nx = datetime.now()", "x", "helper (line 4) reads the clock"),
        ("import random\nrandom.seed(PID)", "random.random()", "helper (line 2) uses its pid"),
        ("import multiprocessing\nx = multiprocessing.current_process().pid", "x", "helper (line 4) uses its pid"),
        ("import subprocess\nx = subprocess.getoutput('mktemp -u')", "x", "runs a command in helper (line 4)"),
        ("import random\nx = random.getstate()", "hash(x)", "uses random without a seed"),
        ("import numpy\nx = numpy.random.get_state()", "x[1][1]", "uses numpy.random without"),
        ("x = f'log.{os.getpid()}'", "x", "helper (line 3) uses its pid"),
        ("import uuid\nx = uuid.uuid4()", "x", "helper (line 4) draws random bytes"),
        ("import uuid\nx = uuid.uuid1()", "x", "helper (line 4) makes a UUID"),
        ("x = open('/dev/urandom', 'rb').read(8)", "x", "helper (line 3) draws random bytes"),
        ("import tempfile\nx = tempfile.mktemp()", "x", "helper (line 4) chooses a temporary name"),
        ("import numpy\nx = numpy.random.rand()\nnumpy.random.seed(1)", "x", "uses numpy.random without"),
        ("import numpy\nx = numpy.random.default_rng().random()", "x", "uses a NumPy generator without"),
        ("import numpy\nown, = numpy.random.default_rng().spawn(1)", "own.random()", "uses a NumPy generator without"),
        ("import numpy\nx = numpy.random.SeedSequence()", "x.entropy", "helper (line 4) draws random bytes"),
    ],
    ids=lambda text: re.sub(r"\W+", "-", text)[-24:],
)
def test_what_an_import_takes_from_chance_the_clock_or_its_pid_is_each_workers_own(local, helper, expression, reason):
    values, workers, said = drawn(local, helper, expression)
    assert (len(set(values)), workers) == (4, {"fresh"}) and said.startswith(REFUSAL) and reason in said


def test_unseeded_generators_are_renewed_and_seeded_ones_stay(local):
    helper = """
import logging, multiprocessing, random, tempfile, numpy
from numpy.random import RandomState, default_rng
logging.warning("the clock is read for this")
with tempfile.NamedTemporaryFile(): pass
def is_forked(): return PID != os.getpid()
saved = random.getstate(); random.seed(1); random.random(); random.setstate(saved)
late = random.Random(); late.seed(3)
again = random.Random(1); again.seed()
saved = numpy.random.get_state(); numpy.random.seed(1); numpy.random.set_state(saved)
unseeded = [random, again, random.Random(), numpy.random, default_rng(), RandomState(), random.SystemRandom()]
seeded = [late, random.Random(3), default_rng(3), RandomState(3), default_rng(2**127)]
for each in seeded: each.random()
def draw(generators): return " ".join(str(each.random()) for each in generators)
"""
    own = "draw([*unseeded, *unseeded[4].spawn(1)]), tempfile.mktemp()"
    values, workers, _ = drawn(local, helper, f"'|'.join([draw(seeded), {own}])")
    fresh = local.run("python", "-c", "from helper import *; print(draw(seeded))").out.strip()
    assert workers == {"forked"} and {value.split("|")[0] for value in values} == {fresh}
    assert len({draw for value in values for draw in re.split("[| ]", value.partition("|")[2])}) == 4 * 9


def test_a_state_that_a_module_or_a_sitecustomize_chose_stays(local):
    local.write("helper.py", "import random\nrandom.setstate(random.Random(5).getstate())")
    local.write("site/sitecustomize.py", "import random\nrandom.seed(5)")
    script = local.write("train.py", "import random\nprint(random.random() == random.Random(5).random())")
    for module, env in ("helper", {}), ("json", {"PYTHONPATH": "site"}):
        job = local.run(IDISTRUN, "--preload", module, script, env=env)
        assert (job.out, job.err) == ("True\n", "")


@pytest.mark.parametrize(
    "make", ["NamedTemporaryFile().name", "TemporaryDirectory().name", "mkdtemp()", "mkstemp()[1]"]
)
def test_each_worker_has_its_own_temporary_file_and_the_server_leaves_none(local, make):
    (local.folder / "scratch").mkdir()
    call, _, part = make.partition(")")
    helper = f"import tempfile\nmade = tempfile.{call}dir='scratch')\npath = made{part}"
    values, workers, said = drawn(local, helper, "os.path.exists(path) and os.path.basename(path)")
    assert (len(set(values) - {"False"}), workers) == (4, {"fresh"}) and "has made the temporary" in said
    assert set(os.listdir(local.folder / "scratch")) <= set(values)


@pytest.mark.torch
def test_pytorch_works_in_forked_workers_and_each_has_its_own_seeds(local):
    options = ["--preload", "torch,torch._dynamo,numpy.random", "--nproc-per-node", 2, "--max-restarts", 1]
    # The test's own folder can be too long a path for the DataLoader's Unix sockets.
    with tempfile.TemporaryDirectory(dir="/tmp") as short:
        job = local.run(IDISTRUN, *options, WORKERS / "preloaded_torch.py", env={"TMPDIR": short})
    assert REFUSAL not in job.err and "restart 1 of 1: rank 1" in job.err
    seen = [json.loads(line) for line in job.out.splitlines()]
    assert len({draw for each in seen for draw in each["draws"]}) == 4 * 3
    for each in seen:
        rank = each["rank"]
        assert (each["total"], each["threads"][0], each["product"], each["pool"]) == (2, 1, 300**3, str(rank))
        assert each["fork"] == each.get("spawn", each["fork"]) == [10 * rank, 10 * rank + 1]
    assert sum("spawn" in each for each in seen) == 1


@pytest.mark.torch
def test_a_hang_is_reported_and_seeds_and_threads_that_were_chosen_stay(local):
    helper = "import numpy, torch\ntorch.manual_seed(2**40)\nnumpy.random.seed(5)\n"
    script = """
        from helper import numpy, torch
        print("drew", torch.rand(1).item() == torch.rand(1, generator=torch.Generator().manual_seed(2**40)).item(),
              numpy.random.rand() == numpy.random.RandomState(5).rand(), torch.get_num_threads())
        torch.distributed.init_process_group("gloo")
        torch.distributed.barrier()
        torch.distributed.barrier() if os.environ["RANK"] == "0" else wait_for("never")
    """
    options = ["--nproc-per-node", 2, "--hang-timeout", 2, "-x", "OMP_NUM_THREADS=2", "-x", "MKL_DYNAMIC=false"]
    job = local.run(*PRELOAD, *options, write_job(local, script, helper), code=124)
    assert kinds(job) == ["drew", "drew", "forked0", "forked1"] and job.out.count("drew True True 2") == 2
    assert re.search(r"rank 1 on .* has not entered .*\n    rank 1 is in wait_for \(train.py", job.err)


@pytest.mark.torch
@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("model = torch.nn.Linear(2, 2); torch.manual_seed(0)", "importing helper uses PyTorch's generator without"),
        ("own = torch.Generator(); own.seed()", "helper (line 4) draws a seed"),
        ("seed = torch.initial_seed()", "helper (line 4) reads the seed of PyTorch's generator"),
    ],
    ids=["model", "seed", "initial_seed"],
)
def test_an_import_that_draws_from_pytorch_without_a_seed_is_not_forked(local, line, reason):
    local.write("helper.py", f"{HELPER}import torch\n{line}\n")
    assert local.run(*PRELOAD, local.write("train.py", "")).err.startswith(REFUSAL + reason)
