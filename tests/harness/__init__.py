"""Real processes and real nodes for the end-to-end tests."""

from .cluster import Cluster, Node
from .process import Process, wait_until
from .sandbox import BIN, IDISTRUN, PYTHON, ROOT, TEST_BIN, TORCHRUN, Sandbox, free_port

__all__ = [
    "BIN",
    "IDISTRUN",
    "PYTHON",
    "ROOT",
    "TEST_BIN",
    "TORCHRUN",
    "Cluster",
    "Node",
    "Process",
    "Sandbox",
    "free_port",
    "wait_until",
]
