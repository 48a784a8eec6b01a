"""What the end-to-end tests of training share."""

import gzip
import os
import re
import struct
import zlib
from pathlib import Path
from typing import NamedTuple

import pytest
from harness import BIN, ROOT

FOLDER = Path(__file__).parent
TRAIN = BIN / "train"
TOOLS = Path(os.environ.get("IDIST_TOOLS", ROOT / ".tools"))
DEBIAN_DATA = Path("/usr/share/datasets/fashion-mnist")


class Result(NamedTuple):
    accuracy: float
    loss: float
    samples: int
    world_size: int


def result_of(process):
    """Parses the last line on stdout."""
    last = process.out.rstrip("\n").rpartition("\n")[2]
    match = re.fullmatch(r"result accuracy=(\d\.\d{4}) loss=(\d+\.\d{4}) samples=(\d+) world_size=(\d+)", last)
    assert match, process
    return Result(float(match[1]), float(match[2]), int(match[3]), int(match[4]))


def fashion_mnist():
    for folder in [DEBIAN_DATA, TOOLS / "data/fashion-mnist"]:
        if folder.is_dir():
            return folder
    pytest.skip("needs Fashion-MNIST: run scripts/fetch-data")


def lay_out_checkpoint_samples(folder):
    """The files that the tests tagged [state] read."""
    for version in (1, 2):
        sample = (FOLDER / f"samples/checkpoint-v{version}.pt").read_bytes()
        (folder / f"version{version}").mkdir()
        (folder / f"version{version}/checkpoint_3.pt").write_bytes(sample)
    body, changes = re.subn(rb"(version..K)[\x01\x02]", b"\\1\x03", sample[:-22], flags=re.DOTALL)
    assert changes == 1
    (folder / "version3.pt").write_bytes(body + b"\x14\0idist crc32=%08x" % zlib.crc32(body))


def random_images(count, *shape, seed=0):
    """Noise that is brighter for higher labels."""
    import numpy as np  # which the machine of scripts/test-gpu need not have

    random = np.random.default_rng(seed)
    labels = random.integers(10, size=count, dtype=np.uint8)
    noise = random.integers(70, size=(count, *shape), dtype=np.uint8)
    return noise + 20 * labels.reshape(count, *[1] * len(shape)), labels


def idx_bytes(array):
    return struct.pack(f">xxBB{array.ndim}I", 8, array.ndim, *array.shape) + array.tobytes()


def write_idx(folder, train=64, test=10, side=8, gzipped=False):
    """Writes a small data set under Fashion-MNIST's names, and returns the test images and labels."""
    folder.mkdir(parents=True)
    for split, count in [("train", train), ("t10k", test)]:
        images, labels = random_images(count, side, side, seed=count)
        for name, array in [(f"{split}-images-idx3-ubyte", images), (f"{split}-labels-idx1-ubyte", labels)]:
            data = idx_bytes(array)
            (folder / (name + ".gz" * gzipped)).write_bytes(gzip.compress(data) if gzipped else data)
    return images, labels


def write_cifar(folder, per_file=4):
    """Writes CIFAR-10's six files, and returns the test images and labels."""
    folder.mkdir(parents=True)
    for seed, stem in enumerate([*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]):
        images, labels = random_images(per_file, 3, 32, 32, seed=seed)
        records = [bytes([label]) + image.tobytes() for image, label in zip(images, labels, strict=True)]
        (folder / f"{stem}.bin").write_bytes(b"".join(records))
    return images, labels
