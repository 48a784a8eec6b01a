"""What scripts/package and cmake --install make. scripts/test-install runs these."""

import platform
import re
import shutil
import zipfile

import pytest
from harness import IDISTRUN, PYTHON, ROOT, wait_until
from harness.installs import (
    BARE,
    ENVIRONMENT,
    OUTSIDE,
    assert_main_job,
    assert_own_python,
    assert_spawns,
    call,
    install,
    make_venv,
    nodes_without,
)
from harness.library import mpiexec
from harness.sandbox import BUILD
from harness.terminal import Terminal
from training import result_of, write_idx

pytestmark = pytest.mark.peers

COMPILER = f"-DCMAKE_CXX_COMPILER={ENVIRONMENT}/bin/g++"


def package(pattern):
    version = call(IDISTRUN, "--version").split()[1]
    (found,) = (BUILD / "packages").glob(pattern.format(version))
    return found


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    return install(BUILD, tmp_path_factory.mktemp("installed"))


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tarball")
    call("tar", "-xf", package("idistrun-{}-linux-*.tar.gz"), "--strip-components=1", "-C", folder)
    return folder


def test_the_wheel_runs_the_main_job_and_its_own_python(cluster, prefix):
    wheel = package(f"idistrun-{{}}-py3-none-manylinux_2_28_{platform.machine()}.whl")
    venv = cluster.folder / "venv"
    call(*make_venv(venv), "--no-index", "--no-deps", wheel)
    nodes = nodes_without(cluster)
    assert_own_python(nodes[0], venv)
    assert_main_job(nodes, venv / "bin/idistrun", prefix / "bin/train")
    assert (venv / "share/man/man1/idistrun.1").exists()
    assert "Apache License" in (venv / "share/doc/idistrun/licenses/mbedtls/LICENSE").read_text()


def test_the_wheel_has_every_source_of_the_python_backend(local):
    with zipfile.ZipFile(package("idistrun-{}-*.whl")) as wheel:
        wheel.extractall(local.folder)
    script = "from idistrun import _native as n; print(*n._compile_options(), *sum(n._units(), []), sep='\\n')"
    # In a venv, which has none of the headers that conda keeps outside torch's own folder.
    call(PYTHON, "-m", "venv", "--without-pip", "--system-site-packages", local.folder / "venv")
    needs = call(ENVIRONMENT / "bin/g++", "-M", *local.run("venv/bin/python", "-c", script).out.splitlines())
    assert f"{ENVIRONMENT}/include/pybind11/chrono.h" in needs
    assert f"{local.folder}/idistrun/sources/runtime/backends/cpu/backend.cpp" in needs


def test_the_tarball_and_the_deb_hold_the_built_launcher(local, unpacked):
    deb = package("idistrun_{}_*.deb")
    assert call("dpkg-deb", "--field", deb, "Depends") == "libc6 (>= 2.28)\n"
    call("dpkg-deb", "--extract", deb, local.folder)
    for folder in [unpacked, local.folder / "usr"]:
        assert (folder / "bin/idistrun").read_bytes() == IDISTRUN.read_bytes()
        assert local.run(folder / "bin/idistrun", "echo", "ran", env=BARE).out == "ran\n"
        assert len(list(folder.glob("share/doc/idistrun/licenses/*/*"))) >= 8
    assert (local.folder / "usr/share/zsh/vendor-completions/_idistrun").exists()


def test_an_outside_project_finds_the_moved_library_and_spawns(cluster, prefix):
    for file in (prefix / "lib").rglob("*.cmake"):
        assert str(ROOT) not in file.read_text().replace(str(ENVIRONMENT), ""), file
    build = cluster.folder / "build"
    call("cmake", "-S", OUTSIDE, "-B", build, "-GNinja", COMPILER, f"-DCMAKE_PREFIX_PATH={prefix}")
    call("cmake", "--build", build)
    node, _ = nodes_without(cluster)
    assert_spawns(node, build / "outside")

    write_idx(cluster.folder / "data")
    options = ["--backend", "mpi", "--data", "data", "--model", "mlp", "--epochs", 1, "--batch_size", 16]
    assert result_of(node.run(*mpiexec(2), prefix / "bin/train", *options, env=BARE)).world_size == 2


def test_another_version_of_libtorch_is_refused(local, prefix):
    local.write("other/lib/libtorch_cpu.so", "")
    local.write("other/include/torch/csrc/distributed/c10d/Backend.hpp", "")
    local.write("other/include/torch/csrc/api/include/torch/version.h", '#define TORCH_VERSION "2.1.0"')
    search = f"-DCMAKE_PREFIX_PATH={prefix};{local.folder}/other"
    output = call("cmake", "-S", OUTSIDE, "-B", local.folder / "build", "-GNinja", COMPILER, search, succeeds=False)
    assert re.search(r"idist was built with LibTorch [\d.]+, but \S+ is 2\.1\.0", " ".join(output.split()))


def test_an_including_project_keeps_the_name_train(local):
    settings = [
        "-DIDIST_URL=unused",
        "-DIDIST_TAG=unused",
        f"-DFETCHCONTENT_SOURCE_DIR_IDIST={ROOT}",
        "-DIDIST_MPI=OFF",
    ]
    settings += [COMPILER, f"-DCMAKE_PREFIX_PATH={ENVIRONMENT}"]
    assert "idist backends: gloo" in call("cmake", "-S", OUTSIDE, "-B", local.folder / "build", "-GNinja", *settings)


def test_every_missing_library_is_named_with_its_package(local):
    local.write("old/include/boost/asio.hpp", "")
    local.write("old/include/boost/version.hpp", "#define BOOST_VERSION 107400\n")
    nothing_else = [f"-DCMAKE_FIND_ROOT_PATH={local.folder}/old", "-DCMAKE_PREFIX_PATH=/"]
    nothing_else += [f"-DCMAKE_FIND_ROOT_PATH_MODE_{kind}=ONLY" for kind in ["INCLUDE", "LIBRARY", "PACKAGE"]]
    output = call("cmake", "-S", ROOT, "-B", local.folder / "build", "-GNinja", COMPILER, *nothing_else, succeeds=False)
    boost, *others = re.search(r"apt install (.*)", output)[1].split()
    documented = " ".join(re.findall(r"apt install (.*)", (ROOT / "docs/reference/building.md").read_text())).split()
    assert boost.startswith("libboost")
    assert set(others) == {name for name in documented if name.endswith("-dev") and "boost" not in name}
    assert "pip install torch" in output and "-DIDIST_BUILD_TESTS=OFF" in output


def test_man_shows_every_option_without_a_warning(local, unpacked):
    page = local.run("man", "--warnings=w", "idistrun", env={"PATH": f"{unpacked}/bin:/usr/bin:/bin", "MANWIDTH": 200})
    options = set(re.findall(r"--[a-z\[][\w\]-]+", local.run(IDISTRUN, "--help").out))
    assert page.err == "" and len(options) > 90 and options <= set(re.findall(r"--[a-z\[][\w\]-]+", page.out))


# What is typed before the tab key, and the words that the line then ends with.
COMPLETIONS = {
    "--max-r": "--max-restarts",
    "--nproc_per_node 2 --standalone --max-r": "--max-restarts",
    "-H n1:2,n2:2 --nnodes=2 --tag-o": "--tag-output",
    "-t3 --max-r": "--max-restarts",
    "--max_r": "--max[-_]restarts",
    "--no-autot": "--no-autotune",
    "--bind nu": "--bind numa",
    "--bind=nu": "--bind=numa",
    "--numa_binding so": "--numa_binding socket",
    "--config tr": "--config train.py",
    "--log-dir lo": "--log-dir logs/?",
    "--nnodes 2 tr": "2 train.py",
    "train.py tr": "train.py train.py",
    "train.py --max-r": "train.py --max-r",
}


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
def test_the_tab_key_completes_in(shell, local, unpacked):
    if not shutil.which(shell):
        pytest.skip(f"needs {shell}")
    for name in ["train.py", "logs/keep", "lost.txt"]:
        local.write(name, "")
    local.write("bin/idistrun", '#!/bin/sh\necho "<$*>"\n', mode=0o755)
    local.write(".bashrc", "source /usr/share/bash-completion/bash_completion")
    local.write(".zshrc", f"fpath=({unpacked}/share/zsh/site-functions $fpath); autoload compinit; compinit -u")
    # Its presence keeps fish from indexing every man page in the background.
    (local.folder / ".local/share/fish/generated_completions").mkdir(parents=True)
    variables = {"PATH": f"{local.folder}/bin:/usr/bin:/bin", "XDG_DATA_DIRS": unpacked / "share", "TERM": "vt100"}
    terminal = Terminal(local, shell, "-i", env=variables)
    for count, (typed, expected) in enumerate(COMPLETIONS.items(), 1):
        # The terminal's own line editing would take keys that arrive before the shell's editor runs.
        wait_until(lambda: not terminal.echoes, "the shell reads a line")
        terminal.type(f"idistrun {typed}\t\n")
        line = terminal.wait_for(r"<([^<>\r\n]*)>\r\n", count)[-1]
        assert re.search(f"(^| ){expected}$", line), typed
    terminal.type("exit\n")
    terminal.wait()
    local.wait_until_empty()
