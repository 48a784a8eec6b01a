"""The kit's parts. Each is a selection among the tests that are marked `kit`, and can run by itself."""

from typing import NamedTuple


class Part(NamedTuple):
    targets: list[str]
    file: str
    # As for pytest's -k.
    selection: str = ""
    # How long a test waits for any one event. Ranks that share a GPU take turns, which makes each collective slow.
    patience_s: int = 120


PARTS = {
    "launcher": Part([], "gpu/test_gpu_python.py"),
    "conformance": Part(["conformance"], "library/test_library_conformance.py", "not 4", 420),
    "conformance4": Part(["conformance"], "library/test_library_conformance.py", "4", 420),
    "failures": Part(["scenario"], "gpu/test_gpu_failures.py"),
    "training": Part(["training_test"], "library/test_training_library.py", patience_s=240),
    "train": Part(["train"], "gpu/test_gpu_train.py"),
}
