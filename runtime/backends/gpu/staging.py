"""Page-locked host memory, through which copies to and from a GPU are queued without blocking the host."""

import ctypes
from collections import deque
from typing import Any

import numpy as np

from ...format.stages import Array
from ..casts import cast

STAGING_BYTES = 2**24
_ALIGNMENT = 256


class StagingBuffer:
    """Each copy takes the next free range. All ranges are free again once the stream has been synchronized."""

    def __init__(self, allocation: Any) -> None:
        self._allocation, self._pointer, self._used_bytes = allocation, int(allocation.handle), 0
        self._data = memoryview((ctypes.c_byte * STAGING_BYTES).from_address(self._pointer))
        self.downloads = deque[tuple[Array, Array]]()  # each queued copy's destination and reserved range

    def has_capacity(self, size: int) -> bool:
        return self._used_bytes + size <= STAGING_BYTES

    def reserve(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[Array, int]:
        """Return a free range as an array, and its address."""
        reserved, pointer = np.ndarray(shape, dtype, self._data, self._used_bytes), self._pointer + self._used_bytes
        self._used_bytes += reserved.nbytes + -reserved.nbytes % _ALIGNMENT
        return reserved, pointer

    def complete_copies(self) -> None:
        """Call this after synchronizing the stream."""
        while self.downloads:
            destination, reserved = self.downloads.popleft()
            destination[...] = cast(reserved, destination.dtype)
        self._used_bytes = 0
