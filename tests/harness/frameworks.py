"""The Python that has the heavy frameworks."""

import os

import pytest


def frameworks_python():
    return os.environ.get("IDIST_FRAMEWORKS_PYTHON") or pytest.skip("run scripts/test-frameworks")
