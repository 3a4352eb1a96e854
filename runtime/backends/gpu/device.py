"""One NVIDIA GPU and a stream on it, through cuda.core. The caller's current device is never left changed."""

import importlib
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

import numpy as np

from ...errors import InputError, ProviderError
from ...format.stages import Array
from ..casts import cast
from .staging import STAGING_BYTES, StagingBuffer

_WORKER_THREAD_NAME, _worker_lock = "csaport-gpu", threading.Lock()
_previous_worker: threading.Thread | None = None


def _start_worker[T](work: Callable[[], T]) -> Future[T]:
    """ONNX Runtime and TensorRT are called only through this, since they change their thread's device.

    Loading a model waits for the whole GPU, which would break another session's capture: hence the lock. The previous
    thread must also have exited. ONNX Runtime frees an exited thread's host buffers in its next run, through a host
    function on the stream, and a capture of that run would free them again in each replay.
    """
    future = Future[T]()

    def run() -> None:
        global _previous_worker
        try:
            with _worker_lock:
                if _previous_worker:
                    _previous_worker.join()
                _previous_worker = threading.current_thread()
                future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name=_WORKER_THREAD_NAME).start()
    return future


class Device:
    """Raises ProviderError where there is no usable GPU. `extra` names the csaport extra to install.

    `with device:` makes it current for a block. Work is queued in order on `stream`.
    """

    def __init__(self, extra: str, index: int = 0) -> None:
        self.index, self._has_queued_work, self._process_id = index, False, os.getpid()
        self._staging: StagingBuffer | None = None
        self._staging_lock = threading.RLock()  # any thread may read a result
        self._job: Future[Any] | None = None
        try:
            self.core, self.driver = map(importlib.import_module, ("cuda.core", "cuda.bindings.driver"))
        except ImportError as error:
            raise ProviderError(f"{error}: run pip install '.[{extra}]' in csaport") from None
        try:
            self._device, self._context, self.stream, self.capture_stream = _start_worker(self._open).result()
        except (RuntimeError, self.core.CUDAError) as error:
            raise ProviderError(
                f"no usable NVIDIA GPU ({str(error).splitlines()[0]}). This needs a GPU, a driver for CUDA 13, and "
                f"csaport's extra: pip install '.[{extra}]'"
            ) from None
        self.name: str = self._device.name
        self.capability = int("{}{}".format(*self._device.compute_capability))
        self.target = f"sm{self.capability}"

    def _open(self) -> tuple[Any, ...]:
        self.core.Device(0)  # initializes CUDA, or raises the cause of the failure
        if self.index >= (count := self.driver.cuDeviceGetCount()[1]):
            raise InputError(f"there is no device {self.index}: CUDA sees {count}, numbered from 0")
        device = self.core.Device(self.index)
        device.set_current()
        return device, device.context, device.create_stream(), device.create_stream()

    def __enter__(self) -> None:
        if self._job is not None:  # its caller was interrupted
            wait([self._job])
            self._job = None
        self._has_queued_work = True
        self.driver.cuCtxPushCurrent(self._context.handle)

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        self.driver.cuCtxPopCurrent()
        if isinstance(error, self.core.CUDAError):
            raise ProviderError(f"CUDA failed on device {self.index}: {error}") from None

    def run_on_worker_thread[T](self, work: Callable[[], T]) -> T:
        """Call `work` on a new thread whose current device is `self`, and return its result.

        `work` must not enter this device's context manager, which would wait for `work` and deadlock.
        """

        def job() -> T:
            self._device.set_current()
            return work()

        with self:
            self._job = _start_worker(job)
            result, self._job = self._job.result(), None
        return result

    def release_resources(self, objects: dict[str, Any]) -> None:
        """Clear `objects` on a worker thread, since ONNX Runtime then sets its thread's device and synchronizes.

        The garbage collector may call this in the middle of a capture, which cannot wait for itself.
        """

        def job() -> None:
            self._device.set_current()
            self.stream.sync()
            objects.clear()

        if os.getpid() == self._process_id:
            future = _start_worker(job)
            wait([] if threading.current_thread().name == _WORKER_THREAD_NAME else [future])

    def allocate(self, size: int) -> Any:
        """Return a cuda.core buffer, which is freed in stream order."""
        with self:
            return self._device.allocate(max(size, 1), stream=self.stream)

    def get_free_bytes(self) -> int:
        """Return the bytes that `allocate` can provide. The driver counts the pool's cached blocks as used."""
        with self:
            pool = self._device.memory_resource.attributes
            return (self.driver.cuMemGetInfo()[1] or 0) + pool.reserved_mem_current - pool.used_mem_current

    def upload(self, pointer: int, values: Array, dtype: np.dtype[Any]) -> None:
        """Queue a copy of `values`, converted to `dtype`. The caller may change `values` after this returns."""
        values = np.asarray(cast(values, dtype), order="C")
        if values.nbytes > STAGING_BYTES:
            self.copy(pointer, values.ctypes.data, values.nbytes)
            self.synchronize_stream()
            return
        with self._staging_lock:
            reserved, source = self._get_staging(values.nbytes).reserve(values.shape, dtype)
            reserved[...] = values
            self.copy(pointer, source, reserved.nbytes)

    def queue_download(self, destination: Array, pointer: int, dtype: np.dtype[Any]) -> None:
        """Queue a copy of contiguous `dtype` values. `destination` has them, in its dtype, after synchronizing."""
        if (size := destination.size * dtype.itemsize) > STAGING_BYTES:
            values = np.empty(destination.shape, dtype)
            self.copy(values.ctypes.data, pointer, size)
            self.synchronize_stream()
            destination[...] = cast(values, destination.dtype)
            return
        with self._staging_lock:
            staging = self._get_staging(size)
            reserved, reserved_pointer = staging.reserve(destination.shape, dtype)
            self.copy(reserved_pointer, pointer, size)
            staging.downloads.append((destination, reserved))

    def _get_staging(self, free_bytes: int) -> StagingBuffer:
        if self._staging is None:
            with self:
                self._staging = StagingBuffer(self.core.LegacyPinnedMemoryResource().allocate(STAGING_BYTES))
        if not self._staging.has_capacity(free_bytes):
            self.synchronize_stream()
        return self._staging

    def wrap_pointer(self, pointer: int, size: int) -> Any:
        return self.core.Buffer.from_handle(int(pointer), int(size))  # a NumPy integer would be taken for a buffer

    def copy(self, destination: int, source: int, size: int) -> None:
        if size:
            with self:
                self.wrap_pointer(destination, size).copy_from(self.wrap_pointer(source, size), stream=self.stream)

    def copy_from_peer(self, destination: int, peer: Device, source: int, size: int) -> None:
        """Queue a copy from another GPU, in the order of both streams. The host does not wait."""
        self._wait_for_peer(peer)
        with self:
            arguments = destination, self._context.handle, source, peer._context.handle, size, self.stream.handle
            if status := self.driver.cuMemcpyPeerAsync(*arguments)[0]:
                raise ProviderError(f"cannot copy from device {peer.index} to device {self.index}: {status.name}")
        peer._wait_for_peer(self)

    def _wait_for_peer(self, peer: Device) -> None:
        """An event must be recorded in its own device's context."""
        with peer:
            event = peer.stream.record()
        with self:
            self.stream.wait(event)

    def clear(self, pointer: int, size: int) -> None:
        if size:
            with self:
                self.wrap_pointer(pointer, size).fill(0, stream=self.stream)

    def synchronize_stream(self) -> None:
        """Wait for any queued work, and complete the queued downloads."""
        with self._staging_lock:
            if self._has_queued_work:
                with self:
                    self.stream.sync()
                self._has_queued_work = False
            if self._staging:
                self._staging.complete_copies()
