"""A tensor on a GPU: a buffer of the runtime, or the caller's input or output, which is exchanged through DLPack."""

import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, SupportsIndex

import numpy as np

from ...errors import InputError
from ...format.stages import Array, get_host_dtype
from .device import Device

DLPACK_CPU, DLPACK_CUDA = 1, 2
LEGACY_STREAM = 1  # what DLPack means by None
AxisIndex = slice | SupportsIndex


@dataclass(eq=False)
class DeviceTensor:
    """What `run` returns for inputs on a GPU. Import it with `torch.from_dlpack`, or another library's equivalent.

    Its batch rows are each contiguous, and begin `row_bytes` apart. `owner` keeps the memory alive.
    """

    gpu: Device
    pointer: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    row_bytes: int
    owner: Any

    @staticmethod
    def zeros(gpu: Device, shape: tuple[int, ...], dtype: np.dtype[Any]) -> DeviceTensor:
        size = math.prod(shape) * dtype.itemsize
        buffer = gpu.allocate(size)
        gpu.clear(int(buffer.handle), size)
        return DeviceTensor(gpu, int(buffer.handle), shape, dtype, math.prod(shape[1:]) * dtype.itemsize, buffer)

    @staticmethod
    def from_array(gpu: Device, values: Array) -> DeviceTensor:
        tensor = DeviceTensor.zeros(gpu, values.shape, values.dtype)
        tensor.copy_from(values)
        return tensor

    @staticmethod
    def from_dlpack(gpu: Device, name: str, tensor: Any) -> DeviceTensor:
        """Return a view of `tensor`. Its library makes `gpu.stream` wait for the queued work that produces it."""
        if (device_index := tensor.__dlpack_device__()[1]) != gpu.index:
            raise InputError(f"{name} is on GPU {device_index}, and this runs on GPU {gpu.index}")
        try:
            with gpu:
                view = gpu.core.utils.StridedMemoryView.from_dlpack(tensor, int(gpu.stream.handle))
        except BufferError as error:
            raise InputError(f"{name} cannot be taken through DLPack: {error}") from None
        shape, dtype = tuple(view.shape), np.dtype(view.dtype)
        dense_strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        strides = view.strides or dense_strides
        if all(shape) and any(
            shape[axis] > 1 and strides[axis] != dense_strides[axis] for axis in range(1, len(shape))
        ):
            raise InputError(f"{name} has strides {list(strides)}: on a GPU, each batch row must be contiguous")
        return DeviceTensor(gpu, int(view.ptr), shape, dtype, math.prod(strides[:1]) * dtype.itemsize, view)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @cached_property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @cached_property
    def is_contiguous(self) -> bool:
        return math.prod(self.shape[:1]) <= 1 or self.row_bytes * self.shape[0] == self.nbytes

    def view(self, offset: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> DeviceTensor:
        """Return a view of this contiguous tensor's bytes from `offset` on."""
        if offset + math.prod(shape) * dtype.itemsize > self.nbytes:
            raise ValueError(f"{dtype} {list(shape)} at offset={offset} exceeds the tensor's {self.nbytes} bytes")
        row_bytes = math.prod(shape[1:]) * dtype.itemsize
        return DeviceTensor(self.gpu, self.pointer + offset, shape, dtype, row_bytes, self.owner)

    def reshape(self, shape: tuple[int, ...]) -> DeviceTensor:
        """Return a view of a contiguous tensor."""
        if not self.is_contiguous or math.prod(shape) != math.prod(self.shape):
            raise ValueError(f"cannot view shape={self.shape} with row_bytes={self.row_bytes} as shape={shape}")
        return replace(self, shape=shape, row_bytes=math.prod(shape[1:]) * self.dtype.itemsize)

    def __getitem__(self, index: AxisIndex | tuple[AxisIndex, ...]) -> DeviceTensor:
        """Index the first two axes with integers or slices, as NumPy does.

        The result is a view, unless a slice has a step that this layout cannot express.
        """
        if type(index) is int and self.shape and 0 <= index < self.shape[0]:  # a step does this for each sequence
            row_bytes = math.prod(self.shape[2:]) * self.dtype.itemsize
            pointer = self.pointer + index * self.row_bytes
            return DeviceTensor(self.gpu, pointer, self.shape[1:], self.dtype, row_bytes, self.owner)
        indices = index if isinstance(index, tuple) else (index,)
        if len(indices) > min(self.ndim, 2) or not all(isinstance(x, slice) or _is_integer(x) for x in indices):
            raise IndexError(
                f"a DeviceTensor takes integers or slices on its first two axes, got index={index!r} for "
                f"shape={self.shape}. For other indexing, convert it with torch.from_dlpack or numpy()"
            )
        selections = [_select_indices(x, size) for x, size in zip(indices, self.shape, strict=False)]
        strides, inner_shape = self._compute_byte_strides(), self.shape[len(indices) :]
        kept_sizes = (len(selection) for selection, x in zip(selections, indices, strict=True) if isinstance(x, slice))
        shape = (*kept_sizes, *inner_shape)
        if any(selection.step != 1 for selection in selections):
            return self._gather(selections, shape)
        offset = sum(selection.start * stride for selection, stride in zip(selections, strides, strict=False))
        keeps_rows = not indices or isinstance(indices[0], slice)
        row_bytes = self.row_bytes if keeps_rows else math.prod(shape[1:]) * self.dtype.itemsize
        return replace(self, pointer=self.pointer + offset, shape=shape, row_bytes=row_bytes)

    def _compute_byte_strides(self) -> tuple[int, ...]:
        dense_strides = (math.prod(self.shape[axis + 1 :]) * self.dtype.itemsize for axis in range(1, self.ndim))
        return (self.row_bytes, *dense_strides)[: self.ndim]

    def _gather(self, selections: Sequence[range], shape: tuple[int, ...]) -> DeviceTensor:
        """Copy the elements at `selections`, one range for each leading axis, into a new tensor of `shape`."""
        result, strides = DeviceTensor.zeros(self.gpu, shape, self.dtype), self._compute_byte_strides()
        size = math.prod(self.shape[len(selections) :]) * self.dtype.itemsize
        for count, indices in enumerate(itertools.product(*selections)):
            offset = sum(index * stride for index, stride in zip(indices, strides, strict=False))
            self.gpu.copy(result.pointer + count * size, self.pointer + offset, size)
        return result

    def copy_from(self, source: Tensor) -> None:
        """Queue a copy of a tensor of this shape. A host array is converted to this dtype."""
        if not self.is_contiguous or (isinstance(source, DeviceTensor) and not source.is_contiguous):
            for index in range(self.shape[0]):
                self[index : index + 1].copy_from(source[index : index + 1])
        elif isinstance(source, DeviceTensor) and source.gpu.index != self.gpu.index:
            self.gpu.copy_from_peer(self.pointer, source.gpu, source.pointer, self.nbytes)
        elif isinstance(source, DeviceTensor):
            self.gpu.copy(self.pointer, source.pointer, self.nbytes)
        else:
            self.gpu.upload(self.pointer, source, self.dtype)

    def queue_download(self, destination: Array) -> None:
        """`destination` has this tensor's values after the next `gpu.synchronize_stream()`."""
        if self.is_contiguous:
            self.gpu.queue_download(destination, self.pointer, self.dtype)
            return
        for index in range(self.shape[0]):
            self[index : index + 1].queue_download(destination[index : index + 1])

    def copy(self) -> DeviceTensor:
        result = DeviceTensor.zeros(self.gpu, self.shape, self.dtype)
        result.copy_from(self)
        return result

    def numpy(self) -> Array:
        """Return a copy on the host."""
        self.queue_download(values := np.empty(self.shape, self.dtype))
        self.gpu.synchronize_stream()
        return values

    def __dlpack_device__(self) -> tuple[int, int]:
        return DLPACK_CUDA, self.gpu.index

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Export this tensor, or a copy of it, to `dl_device`: its own GPU or the CPU.

        The memory is freed in the order of the consumer's `stream`, which may still have work queued on it.
        """
        device = tuple(dl_device or self.__dlpack_device__())
        if device == (DLPACK_CPU, 0) and copy is not False:
            return self.numpy().__dlpack__(max_version=max_version)
        if device != self.__dlpack_device__():
            raise BufferError(f"cannot export from GPU {self.gpu.index} to dl_device={dl_device} with copy={copy}")
        tensor, core = self.copy() if copy else self, self.gpu.core
        byte_strides, itemsize = tensor._compute_byte_strides(), self.dtype.itemsize
        last_offset = sum((size - 1) * stride for size, stride in zip(self.shape, byte_strides, strict=True))
        with self.gpu:
            if stream != -1:
                consumer_stream = core.Stream.from_handle(LEGACY_STREAM if stream is None else stream)
                consumer_stream.wait(self.gpu.stream)
                tensor.owner.set_deallocation_stream(consumer_stream)
            buffer = core.Buffer.from_handle(tensor.pointer, max(last_offset, 0) + itemsize, owner=tensor.owner)
            strides = tuple(stride // itemsize for stride in byte_strides)
            view = core.utils.StridedMemoryView.from_buffer(buffer, self.shape, strides, dtype=self.dtype)
            return view.__dlpack__(stream=-1, max_version=max_version)


Tensor = Array | DeviceTensor


def _is_integer(index: object) -> bool:
    return isinstance(index, int | np.integer) and not isinstance(index, bool)


def _select_indices(index: AxisIndex, size: int) -> range:
    if isinstance(index, slice):
        return range(size)[index]
    if not -size <= (start := operator.index(index)) < size:
        raise IndexError(f"index {start} is out of range for an axis of size {size}")
    return range(start % size, start % size + 1)


def is_cuda_tensor(tensor: Any) -> bool:
    return hasattr(tensor, "__dlpack_device__") and tensor.__dlpack_device__()[0] == DLPACK_CUDA


def queue_download(tensor: DeviceTensor) -> Array:
    """Return an array that has the values after the next synchronization, with half precision in float32."""
    tensor.queue_download(array := np.empty(tensor.shape, get_host_dtype(tensor.dtype.name)))
    return array


def download_tensors(tensors: Sequence[Tensor]) -> list[Array]:
    """Return `tensors` on the host, with one synchronization of each GPU."""
    arrays = [queue_download(x) if isinstance(x, DeviceTensor) else x for x in tensors]
    for gpu in {x.gpu for x in tensors if isinstance(x, DeviceTensor)}:
        gpu.synchronize_stream()
    return arrays


def to_host(tensor: Tensor) -> Array:
    return tensor.numpy() if isinstance(tensor, DeviceTensor) else tensor
