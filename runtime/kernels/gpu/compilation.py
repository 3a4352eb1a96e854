"""Compiles a Triton function for a GPU, specialized for the arguments of a launch."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from ...backends.gpu.tensors import DeviceTensor

WARP_SIZE = 32
_VECTOR_BYTES = 16  # Triton vectorizes accesses through a pointer that has this alignment
_TYPE_NAMES = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16", "uint8": "u8", "int8": "i8"}
_TYPE_NAMES |= {"int32": "i32", "int64": "i64"}
Path = tuple[int, ...]


class Launch(NamedTuple):
    """In `arguments`, a `DeviceTensor` is a pointer and an `np.int32` is a run-time value. A named tuple holds further
    arguments, and any other value is a compile-time constant."""

    function: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    warp_count: int = 4
    stage_count: int = 3

    def get_specialization(self) -> Specialization:
        leaves = list(iter_leaves(self.arguments))
        return Specialization(
            self.function,
            get_signature(self.arguments),
            tuple((path, x) for path, x in leaves if not isinstance(x, DeviceTensor | np.int32)),
            tuple(path for path, x in leaves if isinstance(x, DeviceTensor) and x.pointer % _VECTOR_BYTES == 0),
            self.warp_count,
            self.stage_count,
        )


class Specialization(NamedTuple):
    function: Any
    signature: tuple[Any, ...]
    constants: tuple[tuple[Path, Any], ...]
    aligned_pointers: tuple[Path, ...]
    warp_count: int
    stage_count: int


def iter_leaves(arguments: tuple[Any, ...], prefix: Path = ()) -> Iterator[tuple[Path, Any]]:
    for index, argument in enumerate(arguments):
        if isinstance(argument, tuple):
            yield from iter_leaves(argument, (*prefix, index))
        else:
            yield (*prefix, index), argument


def get_signature(argument: Any) -> Any:
    if isinstance(argument, DeviceTensor):
        return f"*{_TYPE_NAMES[argument.dtype.name]}"
    if isinstance(argument, tuple):
        return getattr(argument, "_make", tuple)(map(get_signature, argument))
    return "i32" if isinstance(argument, np.int32) else "constexpr"


@functools.cache
def compile_kernel(specialization: Specialization, capability: int) -> Any:
    """Return Triton's compiled kernel for a compute `capability` such as 90. Triton also caches it on disk."""
    function = specialization.function
    source = ASTSource(
        function,
        dict(zip(function.arg_names, specialization.signature, strict=True)),
        dict(specialization.constants),
        {path: [["tt.divisibility", _VECTOR_BYTES]] for path in specialization.aligned_pointers},
    )
    options = {
        "num_warps": specialization.warp_count,
        "num_stages": specialization.stage_count,
        "enable_fp_fusion": True,
    }
    return triton.compile(source, GPUTarget("cuda", capability, WARP_SIZE), options)
