"""Operations on a tensor's memory, which is a NumPy array on the host or a `DeviceTensor` on a GPU."""

import ctypes
import math
import mmap
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from ..format.stages import Array
from .gpu.tensors import DeviceTensor, Tensor

_CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))
_MIN_RELEASED_BYTES = 16 * mmap.PAGESIZE  # a smaller range is faster to fill than to fault in again


def allocate_on_host(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Return zeros. The system commits a page when it is first written, so a cache uses only its filled part."""
    size = math.prod(shape) * dtype.itemsize
    if sys.platform != "linux" or size < mmap.PAGESIZE:
        return np.zeros(shape, dtype)
    return np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), dtype).reshape(shape)


def clear_tensor(tensor: Tensor) -> None:
    """Zero a contiguous part of an allocated tensor. On Linux, its whole pages return to the system."""
    if isinstance(tensor, DeviceTensor):
        tensor.gpu.clear(tensor.pointer, tensor.nbytes)
        return
    if sys.platform == "linux" and tensor.nbytes >= _MIN_RELEASED_BYTES:
        data, start = tensor.reshape(-1).view(np.uint8), -tensor.ctypes.data % mmap.PAGESIZE
        size = (data.size - start) // mmap.PAGESIZE * mmap.PAGESIZE
        address = ctypes.c_void_p(tensor.ctypes.data + start)
        if ctypes.CDLL(None).madvise(address, ctypes.c_size_t(size), mmap.MADV_DONTNEED) == 0:
            data[:start] = data[start + size :] = 0
            return
    tensor[...] = 0


def copy_tensor(destination: Tensor, source: Tensor) -> None:
    """Copy between tensors of one shape. A copy from a GPU to the host completes in `Backend.synchronize`."""
    if isinstance(destination, DeviceTensor):
        destination.copy_from(source)
    elif isinstance(source, DeviceTensor):
        source.queue_download(destination)
    else:
        destination[...] = source


def get_available_memory() -> int:
    limits = [psutil.virtual_memory().available]
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # absent, or "max"
            limits.append(int(path.read_text()))
    return min(limits)
