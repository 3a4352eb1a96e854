"""Indexing a DeviceTensor, and exporting it through DLPack."""

import gc

import numpy as np
import pytest

from csaport.runtime import DeviceTensor
from csaport.runtime.backends.gpu.device import Device

from ..helpers import TENSOR_INDICES, sample_normal
from .control import counting, create_host_view

VALUES = sample_normal(3, 5, 4)


@pytest.fixture(scope="module")
def gpu():
    return Device("cuda")


@pytest.fixture
def tensor(gpu):
    return DeviceTensor.from_array(gpu, VALUES)


def import_dlpack(gpu, producer):
    """Return a host array that aliases the memory that `producer` exports, and the view that keeps it alive."""
    with gpu:
        view = gpu.core.utils.StridedMemoryView.from_dlpack(producer, int(gpu.stream.handle))
    gpu.synchronize_stream()
    start = create_host_view(view.ptr, (1,), view.dtype)
    strides = view.strides and [stride * start.itemsize for stride in view.strides]
    return np.lib.stride_tricks.as_strided(start, view.shape, strides), view


class ProducerWithOptions:
    def __init__(self, tensor, **options):
        self.__dlpack_device__ = tensor.__dlpack_device__
        self.__dlpack__ = lambda **consumer_options: tensor.__dlpack__(**consumer_options | options)


@pytest.mark.parametrize("index", TENSOR_INDICES, ids=str)
def test_indexing_matches_numpy(gpu, tensor, index):
    selected, expected = tensor[index], VALUES[index]
    imported, _view = import_dlpack(gpu, selected)
    for actual in (selected.numpy(), selected.copy().numpy(), imported):
        np.testing.assert_array_equal(actual, expected, strict=True)


def test_indices_compose(tensor):
    np.testing.assert_array_equal(tensor[1:, 2:][:, -1][::-1, 1:3].numpy(), VALUES[1:, 2:][:, -1][::-1, 1:3])
    assert tensor[2, 1][3].numpy() == VALUES[2, 1, 3]


@pytest.mark.parametrize("index", [3, (0, -6), (0, 0, 0), (..., 0), None, [0, 1], True], ids=str)
def test_an_unsupported_index_raises(tensor, index):
    with pytest.raises(IndexError):
        tensor[index]


def test_an_exported_slice_keeps_its_allocation_alive(gpu):
    with counting() as export_counts:
        imported, _view = import_dlpack(gpu, DeviceTensor.from_array(gpu, VALUES)[:, -1:])
        gc.collect()
    assert export_counts.bytes_on_0 == VALUES.nbytes
    np.testing.assert_array_equal(imported, VALUES[:, -1:])


@pytest.mark.parametrize("copy", [None, False, True])
def test_dlpack_copies_only_on_request(gpu, tensor, copy):
    imported, _view = import_dlpack(gpu, ProducerWithOptions(tensor[1:, 3:], copy=copy, dl_device=(2, 0)))
    np.testing.assert_array_equal(imported, VALUES[1:, 3:])
    imported[:] = 0
    assert np.array_equal(tensor.numpy(), VALUES) == bool(copy)


def test_dlpack_copies_to_the_cpu_and_rejects_other_devices(tensor):
    np.testing.assert_array_equal(np.from_dlpack(tensor[:, -1:], device="cpu"), VALUES[:, -1:])
    for options in ({"dl_device": (1, 0), "copy": False}, {"dl_device": (2, 1)}):
        with pytest.raises(BufferError, match="dl_device"):
            tensor.__dlpack__(**options)


def test_free_memory_includes_the_blocks_that_the_pool_has_cached(gpu):
    free_bytes, buffer = gpu.get_free_bytes(), gpu.allocate(2**35)
    assert gpu.get_free_bytes() == free_bytes - 2**35
    buffer.close()
    assert gpu.get_free_bytes() == free_bytes
