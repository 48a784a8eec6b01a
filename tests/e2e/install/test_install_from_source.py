"""Builds from a git URL, which take minutes each. scripts/test-install --all runs these, on Debian 12."""

import os
import shutil
from pathlib import Path

import pytest
from harness import ROOT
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
from harness.jobs import WORKERS
from harness.sandbox import BUILD

pytestmark = pytest.mark.peers

CCACHE = {"CMAKE_CXX_COMPILER_LAUNCHER": ENVIRONMENT / "bin/ccache", "CCACHE_BASEDIR": "/"}
# Whatever else this machine has, CMake then sees only the compiler.
NO_LIBRARIES = {"CMAKE_ARGS": "-DCMAKE_IGNORE_PREFIX_PATH=/usr;/usr/local;/ -DCMAKE_IGNORE_PATH=/usr/include"}


def pips_torch():
    """The folder of the package, and the Python that it is for."""
    venv = Path(os.environ.get("IDIST_PIP_TORCH") or pytest.skip("runs through scripts/test-install --all"))
    return next(venv.glob("lib/python*/site-packages/torch")), venv / "bin/python"


def head():
    return call("git", "-C", ROOT, "rev-parse", "HEAD").strip()


def pip_install(venv, env, **options):
    """With the system's programs and an installer for conda-forge, and without this project's tools."""
    installers = [os.path.dirname(path) for path in map(shutil.which, ["micromamba", "mamba", "conda"]) if path]
    env = CCACHE | NO_LIBRARIES | {"PATH": ":".join([BARE["PATH"], *installers]), "CXX": "g++"} | env
    return call(*make_venv(venv), "--verbose", "--no-cache-dir", f"git+file://{ROOT}@{head()}", env=env, **options)


def test_pip_names_the_packages_if_it_may_not_fetch(local):
    output = pip_install(local.folder / "venv", {"IDIST_FETCH_LIBRARIES": "OFF"}, succeeds=False)
    assert "apt install libboost1.81-dev libcli11-dev libfmt-dev libmbedtls-dev" in output


def test_pip_builds_with_only_a_compiler(cluster):
    venv = cluster.folder / "venv"
    assert "Installing scripts/env/launcher.yml" in pip_install(venv, {})
    train = install(BUILD, cluster.folder) / "bin/train"
    nodes = nodes_without(cluster)
    assert_own_python(nodes[0], venv)
    assert_main_job(nodes, venv / "bin/idistrun", train)


def toolchain(torch):
    """The variables and the CMake settings of a user who has this torch."""
    if torch == "conda":
        return {"PATH": f"{ENVIRONMENT}/bin:{BARE['PATH']}", "CXX": "g++"}, [f"-DCMAKE_PREFIX_PATH={ENVIRONMENT}"]
    # Everything but torch is Debian's.
    return BARE | {"CXX": "g++"}, [f"-DCMAKE_PREFIX_PATH={pips_torch()[0]}/share/cmake"]


@pytest.mark.parametrize("torch", ["conda", "pip"])
def test_fetch_content_then_install_then_find_package(cluster, torch):
    env, search = toolchain(torch)
    env |= CCACHE

    def build(name, *settings):
        folder = cluster.folder / name
        call("cmake", "-S", OUTSIDE, "-B", folder, *settings, env=env)
        call("cmake", "--build", folder, "--parallel", os.environ.get("IDIST_JOBS", 2), env=env)
        return folder

    fetch = [f"-DIDIST_URL=file://{ROOT}", f"-DIDIST_TAG={head()}", "-DIDIST_BUILD_EXAMPLES=ON", "-DIDIST_INSTALL=ON"]
    launcher = cluster.folder / "prefix/bin/idistrun"
    if torch == "conda":  # this user has the launcher already
        fetch.append("-DIDIST_BUILD_LAUNCHER=OFF")
        call("cmake", "--install", BUILD, "--component", "launcher", "--prefix", cluster.folder / "apart")
        launcher = cluster.folder / "apart/bin/idistrun"
    path = {"PATH": f"{cluster.folder}/apart/bin:{BARE['PATH']}"}
    fetched = build("fetched", *fetch, *search)
    assert_spawns(cluster, fetched / "outside", path)

    prefix = install(fetched, cluster.folder, cmake=shutil.which("cmake", path=env["PATH"]))
    shutil.rmtree(fetched)
    found = build("found", f"-DCMAKE_PREFIX_PATH={prefix}")
    nodes = nodes_without(cluster)
    assert_spawns(nodes[0], found / "outside", path)
    assert_main_job(nodes, launcher, prefix / "bin/train")
    assert "--help" in nodes[0].run(prefix / "bin/idist-bench", "--help", env=BARE).out


@pytest.mark.parametrize("kind", ["tarball", "deb"])
def test_a_package_runs_the_main_job(cluster, kind):
    train = install(BUILD, cluster.folder) / "bin/train"
    target = cluster.folder / "root"
    target.mkdir()
    if kind == "tarball":
        call("tar", "-xf", max(BUILD.glob("packages/*.tar.gz")), "--strip-components=1", "-C", target)
    else:
        # A root of its own, which has no libc6 on record.
        options = [f"--root={target}", f"--log={target}/log", "--force-depends", "--force-not-root", "--force-bad-path"]
        call("dpkg", *options, "--install", max(BUILD.glob("packages/*.deb")))
        target /= "usr"
    assert_main_job(nodes_without(cluster), target / "bin/idistrun", train)


def test_the_wheel_builds_the_python_backend_for_pips_torch(cluster):
    venv = cluster.folder / "venv"
    package, python = pips_torch()
    call(python, "-m", "venv", venv)
    (next(venv.glob("lib/python*/site-packages")) / "torch.pth").write_text(f"{package.parent}\n")
    call(venv / "bin/pip", "install", "numpy", max(BUILD.glob("packages/*.whl")))
    node, _ = nodes_without(cluster)
    job = node.run(venv / "bin/idistrun", "-np", 3, WORKERS / "on_shm.py", env=BARE)
    assert job.out.count("matches gloo on shm") == 3
