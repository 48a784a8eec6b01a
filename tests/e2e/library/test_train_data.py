"""The data: train's readers, scripts/fetch-data and scripts/demo."""

import gzip
import shutil

import numpy as np
import pytest
from harness import BIN, PYTHON, ROOT
from training import DEBIAN_DATA, TRAIN, fashion_mnist, idx_bytes, result_of, write_cifar, write_idx

pytestmark = pytest.mark.torch
IMAGES, LABELS = "train-images-idx3-ubyte", "t10k-labels-idx1-ubyte"


def train(local, dataset, data, code=0):
    options = ["--dataset", dataset, "--data", data, "--model", "mlp", "--epochs", 1, "--output", f"{data}-out"]
    return local.run(TRAIN, *options, code=code)


def test_idx_files_are_read_gzipped_or_not(local):
    write_idx(local.folder / "plain")
    write_idx(local.folder / "packed/FashionMNIST/raw", gzipped=True)
    plain, packed = (result_of(train(local, "fashion-mnist", folder)) for folder in ["plain", "packed"])
    assert plain == packed
    assert plain.samples == 10


def flip_a_bit(data):
    return data[:-20] + bytes([data[-20] ^ 1]) + data[-19:]


FAULTS = {
    "missing": (IMAGES, None, "is missing"),
    "empty": (IMAGES, lambda _: b"", "is short: it ends within its header"),
    "short": (IMAGES, lambda data: data[:-1], "is short: its header promises 4096 bytes of data, and 4095 follow"),
    "long": (LABELS, lambda data: data + b"\0", "is corrupt: its header promises 10 bytes"),
    "huge count": (IMAGES, lambda data: data[:4] + b"\xff" * 4 + data[8:], "is short"),
    "huge side": (IMAGES, lambda data: data[:4] + b"\xff" * 12 + data[16:], "is corrupt: its images have a side"),
    "web page": (IMAGES, lambda _: b"<html>Not Found</html>", "is corrupt: it does not start like an IDX file"),
    "short gzip": (IMAGES, lambda data: gzip.compress(data)[:-4], "is short: its gzip stream breaks off"),
    "damaged gzip": (IMAGES, lambda data: flip_a_bit(gzip.compress(data, 0)), "is corrupt: its gzip stream"),
    "bad label": (LABELS, lambda data: data[:-1] + b"\x0a", "is corrupt: image 10 has the label 10"),
    "few labels": (LABELS, lambda _: idx_bytes(np.zeros(9, np.uint8)), "has 9 labels, but"),
    "other size": ("t10k-images-idx3-ubyte", lambda _: idx_bytes(np.zeros((10, 9, 9), np.uint8)), "has images of"),
    "cifar missing": ("test_batch.bin", None, "is missing"),
    "cifar short": ("data_batch_3.bin", lambda data: data[:-1], "is short or corrupt: its 12291 bytes"),
    "cifar label": ("data_batch_5.bin", lambda data: data + b"\x63" * 3073, "is corrupt: image 5 has the label 99"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_file_is_named(local, fault):
    name, spoil, message = FAULTS[fault]
    cifar = fault.startswith("cifar")
    (write_cifar if cifar else write_idx)(local.folder / "data")
    path = local.folder / "data" / name
    if spoil:
        path.write_bytes(spoil(path.read_bytes()))
    else:
        path.unlink()
    assert f"train: data/{name} {message}" in train(local, "cifar10" if cifar else "fashion-mnist", "data", code=1).err


def test_a_cifar_file_cut_between_records_is_named(local):
    write_cifar(local.folder / "data")
    (local.folder / "data/data_batch_1.bin").write_bytes(bytes(3073 * 10_000))
    assert "data/data_batch_2.bin is short: it has 4 of 10000 images" in train(local, "cifar10", "data", code=1).err


class Newcomer:
    """A checkout on a node that has no network and no Debian data set, with an apt and a publisher of its own."""

    def __init__(self, cluster):
        self.folder = cluster.folder
        (self.node,) = cluster.add_nodes("n1")
        shutil.copytree(fashion_mnist(), self.folder / "original")
        if DEBIAN_DATA.exists():
            self.node.run("mount", "-t", "tmpfs", "empty", DEBIAN_DATA.parent)
        shutil.copytree(ROOT / "scripts", self.folder / "scripts")
        # The programs are built already.
        cluster.write("scripts/build", '#!/bin/sh\nmkdir -p build && ln -sfn "$BUILT" build/bin', 0o755)
        for name in ["apt/etc/apt/apt.conf.d", "apt/etc/apt/preferences.d", "apt/var/lib/apt/lists/partial"]:
            (self.folder / name).mkdir(parents=True)
        settings = cluster.write("apt/conf", f'Dir "{self.folder}/apt"; APT::Sandbox::User "root";')
        self.env = {"APT_CONFIG": settings, "IDIST_FASHION_MNIST_URL": "http://127.0.0.1:8000", "BUILT": BIN}

    def run(self, *argv, **options):
        return self.node.run(*argv, env=self.env, **options)


@pytest.fixture
def newcomer(cluster):
    return Newcomer(cluster)


def test_the_installed_package_comes_first(newcomer):
    if not DEBIAN_DATA.exists():
        pytest.skip("needs Debian's dataset-fashion-mnist")
    newcomer.run("cp", "-r", "original", DEBIAN_DATA)
    fetched = newcomer.run("scripts/fetch-data")
    assert (fetched.out, fetched.err) == (f"{DEBIAN_DATA}\n", "")


def test_the_demo_unpacks_debians_package_without_installing_it(newcomer, cluster):
    if not shutil.which("apt-get"):
        pytest.skip("needs apt")
    control = "Package: dataset-fashion-mnist\nVersion: 1\nArchitecture: all\nMaintainer: none\nDescription: data\n"
    cluster.write("package/DEBIAN/control", control)
    shutil.copytree(cluster.folder / "original", f"{cluster.folder}/package{DEBIAN_DATA}")
    cluster.write("apt/etc/apt/sources.list", f"deb [trusted=yes] copy:{cluster.folder}/archive ./\n")
    cluster.write("archive/Packages", control + "Filename: ./data.deb\n")
    publish = """
        dpkg-deb -Znone --build package archive/data.deb
        echo "Size: $(stat -c %s archive/data.deb)" >> archive/Packages
        echo "SHA256: $(sha256sum < archive/data.deb | cut -c1-64)" >> archive/Packages
        apt-get update
    """
    newcomer.run("sh", "-ec", publish)

    demo = newcomer.run("scripts/demo", "--model", "mlp", "--epochs", 1)
    assert "Zalando" in demo.err and ".tools/data/fashion-mnist" in demo.err
    assert result_of(demo).accuracy > 0.75
    assert result_of(demo)[2:] == (10_000, 2)


def test_the_publishers_files_must_match_their_checksums(newcomer):
    server = newcomer.node.start(PYTHON, "-um", "http.server", "--bind", "127.0.0.1", "--directory", "original", 8000)
    server.wait_for("Serving HTTP")
    labels = newcomer.folder / f"original/{LABELS}.gz"
    whole = labels.read_bytes()
    labels.write_bytes(gzip.compress(flip_a_bit(gzip.decompress(whole))))
    assert f"{LABELS}.gz is missing or does not match its checksum" in newcomer.run("scripts/fetch-data", code=1).err
    assert list(newcomer.folder.glob(".tools/data/*")) == []

    labels.write_bytes(whole)
    copy = newcomer.folder / ".tools/data/fashion-mnist"
    assert newcomer.run("scripts/fetch-data").out == f"{copy}\n"
    assert (copy / labels.name).read_bytes() == whole
    server.signal()
    server.wait(None)
    assert newcomer.run("scripts/fetch-data").out == f"{copy}\n"


def test_the_demo_says_when_it_uses_synthetic_data(newcomer):
    demo = newcomer.run("scripts/demo")
    assert "using synthetic data" in demo.err and "cnn on synthetic" in demo.err
    assert result_of(demo).accuracy > 0.5
