"""Read the stub's counters and inject faults, in a process that has preloaded the stub."""

import ctypes
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np

stub = ctypes.CDLL(None)
DEVICE_BITS = 48


class Counts(ctypes.Structure):
    """`*_in` is host-to-device and `*_out` is device-to-host. The copies and kernels in a captured graph count at each
    launch of the graph. `kernels` includes the calls of cuBLAS and cuDNN."""

    _fields_ = [
        (name, ctypes.c_long)
        for name in (
            *("syncs", "kernels", "captures", "graph_launches", "faults"),
            *("copies_in", "copies_out", "copies_within", "bytes_in", "bytes_out", "bytes_within"),
            *("allocations", "bytes_on_0", "bytes_on_1", "global_captures", "stream_waits", "nanoseconds_queued"),
        )
    ]


counts = Counts.in_dll(stub, "stub_counts")
peak_bytes = (ctypes.c_long * 2).in_dll(stub, "stub_reserved_bytes")  # by device, since the process started
captures_to_invalidate = ctypes.c_int.in_dll(stub, "stub_captures_to_invalidate")


@contextmanager
def counting():
    """Yield a namespace that holds the change in each counter after the `with` block exits."""
    initial_counts, deltas = Counts.from_buffer_copy(counts), SimpleNamespace()
    yield deltas
    for name, _ in Counts._fields_:
        setattr(deltas, name, getattr(counts, name) - getattr(initial_counts, name))


def get_host_address(pointer):
    return pointer & (2**DEVICE_BITS - 1)


def create_host_view(pointer, shape, dtype):
    byte_count = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer((ctypes.c_byte * byte_count).from_address(get_host_address(pointer)), dtype).reshape(shape)


def get_current_device():
    """Return the CUDA runtime's current device index, and whether the driver has a current context."""
    device, context = ctypes.c_int(), ctypes.c_void_p()
    stub.cudaGetDevice(ctypes.byref(device))
    stub.cuCtxGetCurrent(ctypes.byref(context))
    return device.value, bool(context.value)


def count_launches(deltas):
    """Return the number of kernels and copies."""
    return deltas.kernels + deltas.copies_in + deltas.copies_out + deltas.copies_within
