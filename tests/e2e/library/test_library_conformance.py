import re
from pathlib import Path

import pytest
from harness import BIN, IDISTRUN
from harness.devices import backends
from harness.library import CONFORMANCE, SCENARIO, assert_conforms, launcher, mpiexec
from harness.sandbox import BUILD

pytestmark = pytest.mark.torch


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
@pytest.mark.parametrize("backend", ["shm", "mpi", *backends()])
def test_backend_conforms(local, backend, ranks):
    process = local.run(*launcher(backend, ranks), CONFORMANCE, backend, env={"OMP_NUM_THREADS": 1})
    assert_conforms(process.out, backend, ranks)


@pytest.mark.asan
def test_a_process_alone_conforms(local):
    assert_conforms(local.run(CONFORMANCE).out, "serial", 1)


@pytest.mark.parametrize("backend", ["gloo", "horovod"])
@pytest.mark.asan
def test_conforms_with_each_call_checked(local, backend):
    process = local.run(*launcher(backend, 2), CONFORMANCE, backend, env={"IDIST_CHECK": 1})
    assert_conforms(process.out, backend, 2)


def test_mpi_counts_beyond_an_int(local):
    available_kib = int(re.search(r"MemAvailable: *(\d+)", Path("/proc/meminfo").read_text())[1])
    if available_kib < 11 << 20:
        pytest.skip("needs 11 GiB of free memory")
    job = local.run(*mpiexec(2), SCENARIO, "large", "backend=mpi", env={"OMP_NUM_THREADS": 1})
    assert job.out.count("large done") == 2


def test_the_tour_on_three_ranks(local):
    lines = local.run(IDISTRUN, "--nproc_per_node", 3, BIN / "tour").out.splitlines()
    for rank in range(3):
        assert f"rank {rank}: all_reduce [9,12]" in lines
        assert f"rank {rank}: all_gather [0.0,2.0,4.0]" in lines
        assert f'rank {rank}: broadcast "hello from rank 0"' in lines
        assert f'rank {rank}: one_rank_first "prepared by rank 0"' in lines
        assert f"rank {rank}: recv [{(rank - 1) % 3}]" in lines
    assert "rank 2: highest even rank 2" in lines


def test_the_library_uses_no_gloo_type_whose_layout_it_only_pretends_to_know(local):
    symbols = local.run("nm", "--demangle", BUILD / "lib" / "libidist.so").out
    assert "ProcessGroupGloo::ProcessGroupGloo" in symbols
    assert not re.findall(
        r"^\w* +\w (?:\w+ for )?(?:gloo::|c10d::ProcessGroupGloo::GlooStore).*", symbols, re.MULTILINE
    )


def test_the_libraries_have_a_version_and_export_none_of_their_insides(local):
    for name, public, private in [
        ("libidist.so", "idist::get_rank(", "idist::detail::shm::"),
        ("libidist_training.so", "idist::Checkpoint::resume(", "idist::detail::Reducer::"),
    ]:
        assert re.search(rf"soname: \[{name}\.\d+\.\d+\]", local.run("readelf", "-d", BUILD / "lib" / name).out)
        exported = local.run("nm", "--dynamic", "--defined-only", "--demangle", BUILD / "lib" / name).out
        assert f" T {public}" in exported and f" T {private}" not in exported
