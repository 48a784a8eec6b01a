"""MPI programs under idistrun: MPICH's are served PMI-1, and Open MPI's are refused."""

import re
import subprocess

import pytest
from harness import IDISTRUN, PYTHON, TEST_BIN
from harness.jobs import lines_of, sh, start_job, verdict_of, wait_all
from harness.library import SCENARIO, assert_one_job, reports

PLAIN_MPI = TEST_BIN / "plain_mpi"

# Shell text that speaks PMI-1.
ASK = 'ask() { echo "$*" >&$PMI_FD; read -r answer <&$PMI_FD; }; ask cmd=init pmi_version=1 pmi_subversion=1'


def start_unequal(cluster, *arguments):
    meeting = [IDISTRUN, "--nnodes", 2, "--master-addr", "n1"]
    nodes = cluster.add_nodes("n1", "n2")
    return [node.start(*meeting, "--nproc-per-node", 2 - i, *arguments) for i, node in enumerate(nodes)]


def test_keys_cross_nodes_at_a_barrier(cluster):
    script = f"""{ASK}
        ask cmd=put kvsname=k key=of$PMI_RANK value=a=$PMI_RANK; ask cmd=barrier_in
        for key in of$(((PMI_RANK + 1) % PMI_SIZE)) absent PMI_process_mapping; do
            ask cmd=get kvsname=k key=$key; seen="$seen ${{answer##* }}"
        done
        ask cmd=finalize; echo $PMI_RANK $seen"""
    assert lines_of(wait_all(start_unequal(cluster, "--pmi", *sh(script)))) == [
        f"{rank} value=a={(rank + 1) % 3} msg=key_not_found value=(vector,(0,1,2),(1,1,1))" for rank in range(3)
    ]


@pytest.mark.parametrize("junk", ["echo nonsense", "echo cmd=put", "head -c 9000 /dev/zero"])
def test_junk_closes_only_that_workers_line(local, junk):
    script = (
        f'if [ $RANK = 0 ]; then {junk} >&3; read -r line <&3; else {ASK}; ask cmd=finalize; fi; echo "$RANK $answer"'
    )
    job = local.run(IDISTRUN, "--pmi", "--nproc-per-node", 2, *sh(script))
    assert lines_of([job]) == ["0 ", "1 cmd=finalize_ack rc=0"]


@pytest.mark.torch
@pytest.mark.parametrize("command", [[PLAIN_MPI], ["--pmi", "env", PLAIN_MPI]], ids=["detected", "wrapped"])
def test_an_mpich_program_spans_unequal_nodes(cluster, command):
    assert lines_of(wait_all(start_unequal(cluster, *command))) == [
        f"rank {rank} of 3, {neighbours} on its node, has 6" for rank, neighbours in enumerate([2, 2, 1])
    ]


@pytest.mark.torch
@pytest.mark.parametrize(
    ("how", "code", "what"), [("abort", 7, "MPI_Abort.*code 7"), ("leave", 1, "without MPI_Finalize")]
)
def test_the_rank_that_quits_is_blamed_and_a_restart_starts_afresh(cluster, how, code, what):
    nodes = cluster.add_nodes("n1", "n2")
    assert re.match(f".*rank 1 on n2 .*{what}", verdict_of(*wait_all(start_job(nodes, PLAIN_MPI, how), code)))
    launchers = wait_all(start_job(nodes, "--max-restarts", 1, PLAIN_MPI, how))
    assert lines_of(launchers) == [f"rank {rank} of 2, 1 on its node, has 3" for rank in range(2)]
    assert [node.run("ls", "/dev/shm").out for node in nodes] == ["", ""]


def test_an_abort_ends_a_worker_that_goes_on(local):
    job = local.run(IDISTRUN, "--pmi", *sh(f"{ASK}; echo cmd=abort exitcode=263 >&3; sleep 1000"), code=7)
    assert "called MPI_Abort" in verdict_of(job)


def test_all_nodes_have_one_name_for_a_generation_and_no_other_has_it(cluster):
    script = f"{ASK}; ask cmd=get_my_kvsname; echo $answer; ask cmd=barrier_in; ask cmd=finalize; exit 3"
    first, second = wait_all(start_job(cluster.add_nodes("n1", "n2"), "--pmi", "--max-restarts", 1, *sh(script)), 3)
    assert first.out == second.out and len(set(first.out.splitlines())) == 2


@pytest.mark.torch
def test_our_mpi_backend_spans_nodes(cluster):
    assert_one_job(reports(*wait_all(start_unequal(cluster, "--pmi", SCENARIO, "join", "backend=mpi"))), 3, "mpi")


@pytest.mark.torch
def test_our_mpi_backend_asks_for_the_option(cluster):
    (node,) = cluster.add_nodes("n1")
    assert "--pmi" in verdict_of(node.run(IDISTRUN, "-np", 2, SCENARIO, "join", "backend=mpi", code=1))


@pytest.fixture
def open_mpi():
    """The system's library."""
    found = re.search(r"libmpi\.so\.40 .*=> (.*)", subprocess.check_output(["/sbin/ldconfig", "-p"], text=True))
    return found[1] if found else pytest.skip("needs Open MPI's libmpi.so.40")


def test_an_open_mpi_program_is_refused(local, open_mpi):
    source = local.write("p.c", "int MPI_Init(int*, char***); int main() { return MPI_Init(0, 0); }")
    local.run(PYTHON.with_name("gcc"), source, open_mpi, "-Wl,--allow-shlib-undefined", "-o", "program")
    assert "start it with mpirun or srun" in local.run(IDISTRUN, "-np", 2, "./program", code=126).err


def test_open_mpi_that_a_script_loads_does_not_run_as_jobs_of_one(cluster, open_mpi):
    (node,) = cluster.add_nodes("n1")
    script = cluster.write(
        "script.py",
        f"""
        import ctypes
        mpi = ctypes.CDLL("{open_mpi}", ctypes.RTLD_GLOBAL)
        mpi.MPI_Init(None, None)
        mpi.MPI_Finalize()
        """,
    )
    env = {"OMPI_MCA_ess_singleton_isolated": 1, "OMPI_MCA_btl": "self"}
    node.run(IDISTRUN, "--pmi", script, env=env)
    assert "use mpirun or srun" in verdict_of(node.run(IDISTRUN, "--pmi", "-np", 2, script, env=env, code=1))


@pytest.mark.parametrize(("line", "advice"), [("from mpi4py import MPI", "--pmi"), ("import horovod", "--horovod")])
def test_a_script_that_would_be_jobs_of_one_gets_a_notice(local, line, advice):
    script = local.write("script.py", f"raise SystemExit\n{line}\n")
    assert advice in local.run(IDISTRUN, "-np", 2, script).err
    assert local.run(IDISTRUN, "-np", 2, advice, script).err == ""
