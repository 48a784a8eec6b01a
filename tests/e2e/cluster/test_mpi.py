"""MPICH programs, which are served PMI-1."""

import os
import re

import pytest
from harness import IDISTRUN, PYTHON, TEST_BIN
from harness.jobs import UNTIL_GO, lines_of, sh, start_job, verdict_of, wait_all
from harness.library import SCENARIO, assert_one_job, reports
from harness.mpi import start_unequal, system_library

PLAIN_MPI = TEST_BIN / "plain_mpi"

# Shell text that speaks PMI-1.
ASK = 'ask() { echo "$*" >&$PMI_FD; read -r answer <&$PMI_FD; }; ask cmd=init pmi_version=1 pmi_subversion=1'
# The same for bash, through the port.
GREET = """exec 7<>/dev/tcp/${PMI_PORT/:/\\/}; echo cmd=initack pmiid=$PMI_ID >&7
    for line in 1 2 3 4; do read -r answer <&7; done"""
CALL = f"{GREET}; PMI_FD=7; {ASK}"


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
@pytest.mark.parametrize(
    "command",
    [
        [PLAIN_MPI],
        ["--pmi", "env", PLAIN_MPI],
        ["-x", "PMI_FD=9", "env", PLAIN_MPI],
        [PYTHON, "-c", f"import subprocess; subprocess.run('{PLAIN_MPI}', close_fds=True, check=True)"],
    ],
    ids=["detected", "asked for", "wrapped", "with closed descriptors"],
)
def test_an_mpich_program_spans_unequal_nodes(cluster, command):
    assert lines_of(wait_all(start_unequal(cluster, *command))) == [
        f"rank {rank} of 3, {neighbours} on its node, has 6" for rank, neighbours in enumerate([2, 2, 1])
    ]


@pytest.mark.torch
def test_each_mpi_program_of_a_wrapper_is_one_job(cluster):
    lines = lines_of(wait_all(start_job(cluster.add_nodes("n1", "n2"), *sh(f"{PLAIN_MPI} && {PLAIN_MPI}"))))
    assert lines == [f"rank {rank} of 2, 1 on its node, has 3" for rank in (0, 0, 1, 1)]


@pytest.mark.torch
def test_no_pmi_lets_each_worker_be_a_job_of_its_own(cluster):
    (node,) = cluster.add_nodes("n1")
    assert node.run(IDISTRUN, "--no-pmi", "-np", 2, PLAIN_MPI).out == "rank 0 of 1, 1 on its node, has 1\n" * 2


def test_workers_that_use_no_mpi_see_no_sign_of_mpiexec(local):
    job = local.run(
        IDISTRUN, "-np", 2, *sh("env | grep -E '^(PMI|MPI|OMPI_COMM|HOROVOD)_' | cut -d= -f1; [ ! -e /dev/fd/3 ]")
    )
    assert (set(job.out.split()), job.err) == ({"PMI_ID", "PMI_PORT"}, "")


def test_a_wait_for_a_rank_that_has_ended_without_mpi_fails_the_job(cluster):
    script = f"[ $RANK = 2 ] && exit; {CALL}; ask cmd=barrier_in"
    verdict = verdict_of(*wait_all(start_unequal(cluster, "bash", "-c", script), 1))
    assert re.search("waits in MPI_Init for rank 2, which ended without calling it.*--no-pmi", verdict)


def test_a_long_wait_in_mpi_init_is_named_and_goes_on(local):
    script = f"[ $RANK = 0 ] || {UNTIL_GO}; {CALL}; ask cmd=barrier_in; ask cmd=finalize"
    job = local.start(IDISTRUN, "-np", 2, "bash", "-c", script)
    job.wait_for(r"rank 0 has waited \d+ s in MPI_Init")
    local.write("go", "")
    job.wait()


def test_mpi_without_the_launchers_store_is_refused(local):
    job = local.run(IDISTRUN, "-np", 2, "--store", "rank0", "bash", "-c", CALL, code=1)
    assert "give --store launcher" in verdict_of(job)


@pytest.mark.parametrize("caller", ["PMI_ID=2 ", "setpriv --reuid=65534 "], ids=["another rank", "another user"])
def test_the_port_serves_only_the_owners_ranks(local, caller):
    if "setpriv" in caller and os.geteuid() != 0:
        pytest.skip("needs root, to be another user")
    local.write("greet", f'{GREET}; echo "<$answer>"')
    job = local.run(IDISTRUN, "-np", 2, *sh(f'[ $RANK = 1 ] || {{ {caller}bash -c "$(cat greet)"; bash greet; }}'))
    assert job.out.splitlines() == ["<>", "<cmd=set debug=0>"]


@pytest.mark.torch
@pytest.mark.parametrize("wrapper", [[], sh('"$0" "$@"; exit $?')], ids=["alone", "wrapped"])
@pytest.mark.parametrize(
    ("how", "code", "what"), [("abort", 7, "MPI_Abort.*code 7"), ("leave", 1, "without MPI_Finalize")]
)
def test_the_rank_that_quits_is_blamed_and_a_restart_starts_afresh(cluster, wrapper, how, code, what):
    nodes = cluster.add_nodes("n1", "n2")
    assert re.match(f".*rank 1 on n2 .*{what}", verdict_of(*wait_all(start_job(nodes, *wrapper, PLAIN_MPI, how), code)))
    launchers = wait_all(start_job(nodes, "--max-restarts", 1, *wrapper, PLAIN_MPI, how))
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
    assert_one_job(reports(*wait_all(start_unequal(cluster, SCENARIO, "join", "backend=mpi"))), 3, "mpi")


@pytest.mark.torch
def test_our_mpi_backend_refuses_to_be_jobs_of_one(cluster):
    (node,) = cluster.add_nodes("n1")
    assert "to MPI it is rank 0 of 1" in verdict_of(
        node.run(IDISTRUN, "--no-pmi", "-np", 2, SCENARIO, "join", "backend=mpi", code=1)
    )


def test_a_script_that_imports_horovod_gets_its_place_and_keeps_the_choice_of_controller(local):
    script = local.write(
        "script.py",
        """
        import os
        def train():
            import horovod.torch
        print(*(os.environ.get("HOROVOD_" + name) for name in ["RANK", "SIZE", "CONTROLLER"]))
        """,
    )
    job = local.run(IDISTRUN, "-np", 2, script)
    assert (lines_of([job]), job.err) == (["0 2 None", "1 2 None"], "")


def test_a_preloaded_module_that_starts_mpi_makes_no_jobs_of_one(cluster):
    (node,) = cluster.add_nodes("n1")
    cluster.write(
        "starts_mpi.py",
        f"""
        import ctypes
        mpi = ctypes.CDLL("{system_library("libmpich.so.12")}", ctypes.RTLD_GLOBAL)
        mpi.MPI_Init(None, None)
        size = ctypes.c_int()
        mpi.MPI_Comm_size(0x44000000, ctypes.byref(size))  # MPICH's MPI_COMM_WORLD
        mpi.MPI_Finalize()
        """,
    )
    script = cluster.write("script.py", "import starts_mpi\nprint(starts_mpi.size.value)\n")
    job = node.run(IDISTRUN, "-np", 2, "--preload", "starts_mpi", script)
    assert job.out == "2\n2\n" and "without --preload" in job.err
