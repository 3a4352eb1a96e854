"""The GPU kernels on a GPU, with the library's matmuls. Run them with `make test-gpu`."""

import pytest

from ..kernel_cases import *  # noqa: F403
from .test_gpu import pytestmark  # noqa: F401


@pytest.fixture
def open_on_gpu():
    return lambda interface, directory, **options: interface(directory, "cuda", **options)
