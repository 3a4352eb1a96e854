"""Reads individual tensors and slices from one safetensors file.

The safetensors library either memory-maps the entire file, which PyTorch cannot do for a file larger than memory, or
reads an entire tensor for any slice of it. It is therefore used here only to validate the file.
"""

import json
import math
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ...runtime.errors import InputError

SAFETENSORS_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "F4": torch.uint8,  # two values in each byte
}
_UPCAST_CHUNK_SIZE = 2**22  # elements upcast per chunk


class TensorHeader(NamedTuple):
    dtype: str
    shape: tuple[int, ...]


class TensorFile:
    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise InputError(f"shard {path} is missing")
        self._path, self._version = path, _get_file_version(path)
        try:
            with safe_open(path, "pt", backend="pread") as reader:
                names = reader.keys()
        except SafetensorError as error:
            raise InputError(f"{path} is truncated, or is not a safetensors file ({error})") from None
        with path.open("rb") as file:
            entries, data_offset = json.loads(file.read(int.from_bytes(file.read(8), "little"))), file.tell()
        self._offsets = {name: data_offset + entries[name]["data_offsets"][0] for name in names}
        self.headers = {name: TensorHeader(entries[name]["dtype"], tuple(entries[name]["shape"])) for name in names}

    def load(self, name: str, index: int | slice | None = None, upcast: bool = False) -> Tensor:
        """Return tensor `name`, or its slice at `index` on axis 0. If `upcast`, convert 16-bit floats to float32 in
        chunks, so that the full tensor is never in memory in both dtypes."""
        header = self.headers[name]
        dtype, shape = SAFETENSORS_DTYPES[header.dtype], header.shape if index is None else header.shape[1:]
        if header.dtype == "F4":
            shape = (*shape[:-1], shape[-1] // 2)
        element_count = math.prod(shape)
        if isinstance(index, slice):
            shape, start = (index.stop - index.start, *shape), index.start * element_count
            element_count *= shape[0]
        else:
            start = (index or 0) * element_count
        if not (upcast and header.dtype in ("F16", "BF16")):
            return self._read_values(name, start, torch.empty(element_count, dtype=dtype)).reshape(shape)
        values = torch.empty(element_count, dtype=torch.float32)
        half_buffer = torch.empty(min(element_count, _UPCAST_CHUNK_SIZE), dtype=dtype)
        for chunk_index, chunk in enumerate(values.split(_UPCAST_CHUNK_SIZE)):
            chunk.copy_(self._read_values(name, start + chunk_index * _UPCAST_CHUNK_SIZE, half_buffer[: len(chunk)]))
        return values.reshape(shape)

    def _read_values(self, name: str, start: int, destination: Tensor) -> Tensor:
        with self._path.open("rb") as file:
            file.seek(self._offsets[name] + start * destination.itemsize)
            file.readinto(destination.view(torch.uint8).numpy().data)
        if _get_file_version(self._path) != self._version:
            raise InputError(f"{self._path} changed while it was being read")
        return destination


def _get_file_version(path: Path) -> tuple[int, int]:
    file_stat = path.stat()
    return file_stat.st_size, file_stat.st_mtime_ns
