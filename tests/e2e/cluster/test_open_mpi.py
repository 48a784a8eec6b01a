"""Open MPI programs, which are served PMIx. CI has the system's, and `scripts/test-open-mpi` adds conda-forge's."""

import os
import re
import signal

import pytest
from harness import IDISTRUN, PYTHON, wait_until
from harness.jobs import UNTIL_GO, WORKERS, agent_of, lines_of, sh, start_job, verdict_of, wait_all
from harness.mpi import start_unequal, system_library
from harness.slurm import Slurm
from harness.sshd import Sshd
from training import TOOLS

ONE_NODE = [f"rank {rank} of 2, 2 on n1, has 3" for rank in range(2)]
TWO_NODES = ["rank 0 of 2, 1 on n1, has 3", "rank 1 of 2, 1 on n2, has 3"]
UNEQUAL_NODES = ["rank 0 of 3, 2 on n1, has 6", "rank 1 of 3, 2 on n1, has 6", "rank 2 of 3, 1 on n2, has 6"]
# An act for the program: its last rank waits in the middle of MPI.
PAUSE = f"echo paused >&2; {UNTIL_GO}"


def conda_prefix(release):
    prefix = TOOLS / f"open-mpi-{release}"
    return prefix if prefix.exists() else pytest.skip("run scripts/test-open-mpi")


@pytest.fixture(params=["system", *(pytest.param(release, marks=pytest.mark.peers) for release in "45")])
def library(request):
    if request.param == "system":
        return system_library("libmpi.so.40")
    return conda_prefix(request.param) / "lib" / "libmpi.so.40"


@pytest.fixture
def program(cluster, library):
    flags = ["-Wl,--allow-shlib-undefined", f"-Wl,-rpath,{os.path.dirname(library)}", "-fPIC", "-o", "program"]
    cluster.run(PYTHON.with_name("gcc"), WORKERS / "open_mpi.c", library, *flags)
    return "./program"


@pytest.fixture
def node(cluster):
    return cluster.add_nodes("n1")[0]


def assert_no_files_left(cluster):
    assert [node.run("ls", "-A", "/dev/shm", cluster.folder / "tmp").out.split() for node in cluster.nodes] == [
        ["/dev/shm:", f"{cluster.folder / 'tmp'}:"]
    ] * len(cluster.nodes)


def helpers(cluster):
    return [pid for pid, command in cluster.processes().items() if command.startswith("idistrun --serve-pmix")]


def test_a_program_spans_unequal_nodes_and_leaves_no_files(cluster, program):
    launchers = wait_all(start_unequal(cluster, program))
    assert lines_of(launchers) == UNEQUAL_NODES
    assert [launcher.err_without_reminders for launcher in launchers] == ["", ""]
    assert_no_files_left(cluster)


def test_a_single_worker_leaves_no_files(cluster, node, program):
    assert node.run(IDISTRUN, program).out == "rank 0 of 1, 1 on n1, has 1\n"
    assert_no_files_left(cluster)


def test_each_program_of_a_wrapper_is_one_job(cluster, program):
    wrapper = f"import subprocess\nfor _ in range(2): subprocess.run('{program}', check=True)"
    assert lines_of(wait_all(start_unequal(cluster, PYTHON, "-c", wrapper))) == sorted(2 * UNEQUAL_NODES)


def test_a_linked_program_gets_the_variables_of_mpirun(node, program):
    job = node.run(IDISTRUN, "-np", 2, program, "echo $OMPI_COMM_WORLD_LOCAL_RANK/$OMPI_COMM_WORLD_SIZE >&2")
    assert (lines_of([job]), job.err) == (ONE_NODE, "1/2\n")


def test_two_launchers_on_one_host_keep_their_memory_apart(node, program):
    lines = lines_of(wait_all(start_job([node, node], "--nproc-per-node", 2, program)))
    assert lines == [f"rank {rank} of 4, 2 on n1, has 10" for rank in range(4)]


@pytest.mark.parametrize(
    ("act", "code", "what"),
    [("abort", 7, "MPI_Abort.*code 7"), ("leave", 1, "without MPI_Finalize"), ("misaddress", 6, "MPI_ERR_RANK")],
)
def test_the_rank_that_quits_is_blamed(cluster, program, act, code, what):
    launchers = wait_all(start_unequal(cluster, *sh(f"{program} {act}; exit $?")), code)
    assert re.match(f"idistrun: root cause: rank 2 on n2 .*{what}", verdict_of(*launchers), re.DOTALL)
    assert_no_files_left(cluster)


def test_a_rank_that_aborts_for_a_lost_peer_is_not_blamed(cluster, program):
    script = f"{program} 'kill -9 $PPID'; sleep 1; exit 3"  # so rank 0 ends first
    launchers = wait_all(start_job(cluster.add_nodes("n1", "n2"), *sh(script)), 3)
    assert re.match("idistrun: root cause: rank 1 on n2 ", verdict_of(*launchers))


def test_a_restart_starts_afresh(cluster, program):
    assert lines_of(wait_all(start_unequal(cluster, "--max-restarts", 1, program, "abort"))) == UNEQUAL_NODES
    assert_no_files_left(cluster)


def test_over_ssh(cluster, program):
    login, *_ = cluster.add_nodes("login", "n1", "n2")
    with Sshd(cluster):
        assert lines_of([login.run(IDISTRUN, "-H", "n1:2,n2:1", program)]) == UNEQUAL_NODES


def test_under_slurm(cluster, program):
    cluster.add_nodes("n1", "n2")
    with Slurm(cluster) as slurm:
        for command in (["srun", "--mpi=pmi2", "--ntasks-per-node", 1], ["salloc", "--quiet"]):
            assert lines_of([slurm.head.run(*command, "--nodes", 2, IDISTRUN, "--nnodes", 2, program)]) == TWO_NODES


def test_a_wait_for_a_rank_that_has_ended_without_mpi_fails_the_job(cluster, program):
    launchers = wait_all(start_unequal(cluster, *sh(f"[ $RANK = 2 ] || exec {program}")), 1)
    assert "waits in MPI_Init for rank 2, which ended without calling it" in verdict_of(*launchers)
    assert_no_files_left(cluster)


def test_a_second_process_of_one_rank_is_refused(node, program):
    job = node.run(IDISTRUN, "-np", 2, program, program, code=1)
    assert re.search("rank 1 .* has a second process in MPI_Init", verdict_of(job))


def test_without_the_launchers_store_it_is_refused(node, program):
    assert "give --store launcher" in verdict_of(node.run(IDISTRUN, "-np", 2, "--store", "rank0", program, code=1))


def test_workers_that_cannot_reach_the_port_fail_the_job(node, program):
    job = node.run(IDISTRUN, "-np", 2, *sh(f"unshare --net {program} || exit 3"), code=3)
    assert "rank 1 of" not in job.out


def test_a_server_that_cannot_start_fails_the_job_with_the_reason(node, program):
    node.run("mount", "-o", "remount,ro", "/dev/shm")
    verdict = verdict_of(node.run(IDISTRUN, "-np", 2, program, code=1))
    assert re.search("could not be served: cannot make /dev/shm/.*: Read-only file system", verdict)


def test_no_pmi_lets_each_worker_be_a_job_of_its_own(node, program):
    env = {"OMPI_MCA_ess_singleton_isolated": 1, "OMPI_MCA_btl": "self"}
    assert node.run(IDISTRUN, "--no-pmi", "-np", 2, program, env=env).out == "rank 0 of 1, 1 on n1, has 1\n" * 2


def test_the_helper_outlasts_a_schedulers_signals_and_its_death_is_named(cluster, node, program):
    job = node.start(IDISTRUN, "-np", 2, program, PAUSE)
    job.wait_for("paused")
    os.kill(*helpers(cluster), signal.SIGKILL)
    assert "the helper process has ended" in verdict_of(job.wait(1))

    job = node.start(IDISTRUN, "-np", 2, program, PAUSE)
    job.wait_for("paused")
    for number in (signal.SIGTERM, signal.SIGUSR1):
        os.kill(*helpers(cluster), number)
    cluster.write("go", "")
    assert lines_of([job.wait()]) == ONE_NODE


def test_a_silent_caller_at_the_helpers_port_stalls_nobody(cluster, node, program):
    job = node.start(IDISTRUN, "-np", 2, *sh(f"[ $RANK = 0 ] || {{ {UNTIL_GO}; }}; exec {program}"))
    connected = r":(\d+) +\S+ +users:\(\(.idistrun-pmix"
    port = wait_until(lambda: re.search(connected, node.run("ss", "-Htnp").out), "rank 0 has reached the helper")[1]
    call = f"""
        import signal, socket
        callers = [socket.socket() for _ in range(2)]
        for number, caller in enumerate(callers, 1):
            caller.bind((f"127.0.0.{{number}}", 0))
            caller.setblocking(False)
            caller.connect_ex(("127.0.0.1", {port}))
        print("called", flush=True)
        signal.pause()
    """
    caller = node.start(PYTHON, cluster.write("call.py", call))
    caller.wait_for("called")
    assert node.run("ss", "-Htn", "state", "syn-sent", f"dport = {port}").out.count("\n") == 2
    cluster.write("go", "")
    assert lines_of([job.wait()]) == ONE_NODE
    caller.signal()
    caller.wait(-signal.SIGTERM)


@pytest.mark.parametrize("half", ["guardian", "agent"])
def test_a_killed_launcher_leaves_no_shared_memory(cluster, node, program, half):
    job = node.start(IDISTRUN, "-np", 2, program, PAUSE)
    job.wait_for("paused")
    assert "idistrun-mpi-" in node.run("ls", "/dev/shm").out
    os.kill(job.pid if half == "guardian" else agent_of(job), signal.SIGKILL)
    wait_until(lambda: not any("program" in line for line in cluster.processes().values()), "the job has ended")
    assert (helpers(cluster), node.run("ls", "/dev/shm").out) == ([], "")


def test_a_job_without_mpi_gets_no_helper(cluster, node):
    job = node.start(IDISTRUN, "-np", 2, *sh(PAUSE))
    job.wait_for("paused")
    assert (helpers(cluster), node.run("ls", "/dev/shm").out) == ([], "")
    cluster.write("go", "")
    job.wait()


def test_a_preloaded_module_that_starts_mpi_makes_no_jobs_of_one(cluster, node, library):
    module = f"""
        import ctypes
        mpi = ctypes.CDLL("{library}", ctypes.RTLD_GLOBAL)
        mpi.MPI_Init(None, None)
        size = ctypes.c_int()
        mpi.MPI_Comm_size(mpi.ompi_mpi_comm_world, ctypes.byref(size))
        mpi.MPI_Finalize()
    """
    cluster.write("starts_mpi.py", module)
    script = cluster.write("script.py", "import starts_mpi\nprint(starts_mpi.size.value)\n")
    job = node.run(IDISTRUN, "-np", 2, "--preload", "starts_mpi", script)
    assert job.out == "2\n2\n" and "without --preload" in job.err
    assert node.run(IDISTRUN, "-np", 2, "--preload", "json", script).out == "2\n2\n"


@pytest.mark.peers
@pytest.mark.parametrize("release", "45")
def test_mpi4py_also_when_mpirun_has_started_the_launcher(cluster, release):
    programs = conda_prefix(release) / "bin"
    script = "from mpi4py.MPI import COMM_WORLD as world; print(f'{world.rank} {world.allgather(world.rank)}')"
    command = [programs / "python", "-c", script]
    assert lines_of(wait_all(start_unequal(cluster, *command))) == [f"{rank} [0, 1, 2]" for rank in range(3)]
    mpirun = [programs / "mpirun", "--allow-run-as-root", "-n", 1]
    assert lines_of([cluster.nodes[0].run(*mpirun, IDISTRUN, "-np", 2, *command)]) == ["0 [0, 1]", "1 [0, 1]"]


@pytest.mark.peers
@pytest.mark.parametrize("options", [[], ["--mpi"]], ids=str)
def test_horovod(cluster, options):
    command = [*options, conda_prefix(4) / "bin" / "python", WORKERS / "with_horovod.py", 1]
    assert lines_of(wait_all(start_unequal(cluster, *command))) == [
        "turn 0 over mpi on n1: rank 0/3 local 0/2 cross 0/2 sum 6",
        "turn 0 over mpi on n1: rank 1/3 local 1/2 cross 0/1 sum 6",
        "turn 0 over mpi on n2: rank 2/3 local 0/1 cross 1/2 sum 6",
    ]
