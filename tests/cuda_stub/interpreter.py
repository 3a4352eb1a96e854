"""Runs the GPU kernels in Triton's interpreter, on the stub's memory and in the stub's queue.

The runtime is otherwise unchanged, so a captured graph replays the interpreted kernels. Triton must have been imported
with TRITON_INTERPRET=1.
"""

import ctypes
import dataclasses
import functools
import itertools
import traceback

import ml_dtypes
import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from csaport.runtime import DeviceTensor
from csaport.runtime.kernels.gpu.compilation import get_signature

from .control import DEVICE_BITS, stub

_callbacks = []  # never freed, because a captured graph may call a kernel at any later time
_builder = interpreter.interpreter_builder
_get_scalar_storage_type = functools.cache(interpreter._get_np_dtype)
_NUMPY_TYPES = {tl.bfloat16: ml_dtypes.bfloat16, tl.float8e4nv: ml_dtypes.float8_e4m3fn}


def bind_launch(_launcher, launch, stream):
    """Replaces `Launcher.bind`."""

    def run_kernel():
        try:
            _run_grid(launch)
        except Exception:  # ctypes would only print it
            stub.stub_fault(traceback.format_exc().encode())

    _callbacks.append(callback := ctypes.CFUNCTYPE(None)(run_kernel))
    return lambda: stub.stub_queue_call(ctypes.c_void_p(int(stream.handle)), callback)


def _run_grid(launch):
    """Programs run in reverse order, to expose a dependence on the usual one."""
    function, grid = launch.function.rewrite(), (*launch.grid, 1, 1)[:3]
    arguments = _convert_argument(launch.arguments)
    _builder.set_grid_dim(*grid)
    with np.errstate(all="ignore"):
        for index in itertools.product(*(range(size - 1, -1, -1) for size in grid)):
            _builder.set_grid_idx(*index)
            function(*arguments)


def _convert_argument(argument):
    if isinstance(argument, tuple):
        return getattr(argument, "_make", tuple)(map(_convert_argument, argument))
    if not isinstance(argument, DeviceTensor | np.int32):
        return argument
    triton_type = tl.str_to_ty(get_signature(argument), None)
    value = np.uint64(argument.pointer) if isinstance(argument, DeviceTensor) else argument
    return tl.tensor(interpreter.TensorHandle(np.array([value]), triton_type), triton_type)


def _translate_addresses(access, mask_index):
    """Return `access` for device addresses, whose first and last must be in the stub's allocations."""

    def access_host_memory(pointers, *arguments, **options):
        arguments, mask = list(arguments), arguments[mask_index].data.astype(bool)  # a broadcast scalar is an integer
        arguments[mask_index], accessed = interpreter.TensorHandle(mask, tl.int1), pointers.data[mask]
        for address in (accessed.min(), accessed.max()) if accessed.size else ():
            assert stub.stub_is_allocated(ctypes.c_void_p(int(address))), f"{address:#x} is out of bounds"
        host_pointers = interpreter.TensorHandle(pointers.data & np.uint64(2**DEVICE_BITS - 1), pointers.dtype)
        return access(host_pointers, *arguments, **options)

    return access_host_memory


def _get_storage_type(triton_type):
    """The interpreter's function builds its table at every call."""
    return np.dtype(np.uint64) if triton_type.scalar.is_ptr() else _get_scalar_storage_type(triton_type.scalar)


def _get_values(handle):
    return handle.data.view(_NUMPY_TYPES.get(handle.dtype.scalar, handle.data.dtype))


def _cast(source, target_type, _rounding=None):
    """The interpreter's own conversion to bf16 truncates, where a GPU rounds to nearest even."""
    storage_type = interpreter._get_np_dtype(target_type)
    values = _get_values(source).astype(_NUMPY_TYPES.get(target_type.scalar, storage_type))
    return interpreter.TensorHandle(values.view(storage_type), target_type.scalar)


def _multiply(a, b, total, *_options):
    """The interpreter would multiply the bits of bf16 values."""
    product = _get_values(a).astype(np.float32) @ _get_values(b).astype(np.float32)
    return interpreter.TensorHandle(total.data + product, total.dtype.scalar)


def install(patch):
    """Make every `Launcher` interpret its kernels, until `patch` is undone."""
    patch.setattr("csaport.runtime.kernels.gpu.launcher.Launcher.bind", bind_launch)
    patch.setattr(_builder, "create_masked_load", _translate_addresses(_builder.create_masked_load, 0))
    patch.setattr(_builder, "create_masked_store", _translate_addresses(_builder.create_masked_store, 1))
    for name, function in (("cast_impl", _cast), ("create_fp_to_fp", _cast), ("create_dot", _multiply)):
        patch.setattr(_builder, name, function)
    # Without `debug`, the interpreter computes each integer overflow check and then discards it.
    patch.setattr(_builder, "options", dataclasses.replace(_builder.options, sanitize_overflow=False))
    patch.setattr(interpreter, "_get_np_dtype", _get_storage_type)
    # The interpreter replaces the language's functions at every call of a kernel's helper, which is most of its time.
    for function in (install, tl.sigmoid.fn):  # whose globals have `triton.language` and its `core`
        interpreter._patch_lang(function)
    patch.setattr(interpreter, "_patch_lang", lambda function: None)
