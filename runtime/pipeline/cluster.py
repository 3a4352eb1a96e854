"""Starts a pipeline's workers in a Ray placement group, and turns Ray's failures into csaport's errors."""

import gc
import logging
import os
import signal
import socket
import threading
import weakref
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from ..backends.providers import ExecutionConfig
from ..errors import CsaportError, ProviderError
from .worker import PipelineWorker, get_runtime_version

os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
try:
    import ray
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
except ImportError as import_error:
    raise ProviderError(f"{import_error}: ray_address needs pip install '.[ray]' in csaport") from None

PLACEMENT_TIMEOUT_SECONDS = 30
STEP_TIMEOUT_SECONDS = 600  # for a worker that neither answers nor dies. A first step may compile its kernels.
_PROBE_TIMEOUT_SECONDS = 0.1


class WorkerGroup:
    """The workers end when this object is freed. After a `failure`, every wait raises it."""

    def __init__(self, config: ExecutionConfig) -> None:
        self.failure: ProviderError | None = None
        if not ray.is_initialized():
            _connect(str(config.ray_address))
        nodes = {node["NodeID"]: node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")}
        size, cpu_count, gpu_count = config.pipeline_size or max(len(nodes), 1), config.threads or 1, config.gpu_count
        bundle: dict[str, float] = {"CPU": cpu_count, "GPU": gpu_count} if gpu_count else {"CPU": cpu_count}
        group = ray.util.placement_group([bundle] * size, strategy="SPREAD")
        self.close = weakref.finalize(self, _remove_group, group, os.getpid())
        gc.collect()  # an unreferenced model may still hold the resources
        if not group.wait(PLACEMENT_TIMEOUT_SECONDS):
            self.close()
            free = {name: count for name, count in ray.available_resources().items() if name in ("CPU", "GPU")}
            raise ProviderError(
                f"Ray did not place {size} workers of {bundle} in {PLACEMENT_TIMEOUT_SECONDS} s: it has {free} free"
            )
        worker_class: Any = ray.remote(num_cpus=cpu_count, num_gpus=gpu_count)(PipelineWorker)
        self.workers = [
            worker_class.options(scheduling_strategy=PlacementGroupSchedulingStrategy(group, index)).remote()
            for index in range(size)
        ]
        node_ids = [ray.util.placement_group_table(group)["bundles_to_node_id"][index] for index in range(size)]
        nodes, worker_counts = {node["NodeID"]: node for node in ray.nodes()}, Counter(node_ids)
        self.names = [f"worker {index} on {nodes[x]['NodeManagerAddress']}" for index, x in enumerate(node_ids)]
        self.thread_counts = [config.threads or int(nodes[x]["Resources"]["CPU"]) // worker_counts[x] for x in node_ids]
        self._probes = [worker.get_version.remote() for worker in self.workers]
        for name, version in zip(self.names, self.wait_for_all(self._probes), strict=True):
            if version != get_runtime_version():
                raise ProviderError(f"{name} has csaport {version}, and the driver has {get_runtime_version()}")

    def wait_for_result(self, reference: Any, timeout_seconds: float | None = None) -> Any:
        """Return the result of a task. The default timeout is `STEP_TIMEOUT_SECONDS`."""
        self.raise_if_failed()
        timeout_seconds = timeout_seconds or STEP_TIMEOUT_SECONDS
        try:
            return ray.get(reference, timeout=timeout_seconds)
        except ray.exceptions.GetTimeoutError:
            self._record_failure(f"its workers have not answered in {timeout_seconds} s")
        except ray.exceptions.RayError as error:
            if not self.find_failure():
                self._record_failure(f"a worker failed with {getattr(error, 'cause', error)!r}")
        assert self.failure
        raise self.failure

    def wait_for_all(self, references: Sequence[Any], timeout_seconds: float | None = None) -> list[Any]:
        """Return each worker's result. If one has returned an error, raise it with that worker's name."""
        results = [self.wait_for_result(reference, timeout_seconds) for reference in references]
        for name, result in zip(self.names, results, strict=True):
            if isinstance(result, CsaportError):
                raise type(result)(f"{name}: {result}")
        return results

    def find_failure(self) -> ProviderError | None:
        """Ray fails a dead actor's tasks at once. A busy worker keeps its last probe."""
        for _ in range(0 if self.failure else 2):  # the first round may find only results from before a death
            ready_probes, _ = ray.wait(self._probes, num_returns=len(self._probes), timeout=_PROBE_TIMEOUT_SECONDS)
            for index, probe in enumerate(self._probes):
                try:
                    if probe in ready_probes:
                        ray.get(probe)
                        self._probes[index] = self.workers[index].get_version.remote()
                except ray.exceptions.RayError as error:
                    self._record_failure(f"{self.names[index]} has died ({type(error).__name__})")
        return self.failure

    def raise_if_failed(self) -> None:
        if self.failure:
            raise self.failure.with_traceback(None)

    def _record_failure(self, cause: str) -> None:
        self.failure = self.failure or ProviderError(f"the pipeline has stopped, because {cause}: open the model again")
        self.close()


def _connect(address: str) -> None:
    """`ray.init` retries a wrong address for minutes, and replaces the handler of SIGTERM."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        if (url := urlsplit(f"//{address}")).port:  # Ray also takes "auto" and ray:// URLs
            socket.create_connection((url.hostname, url.port), PLACEMENT_TIMEOUT_SECONDS).close()
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, ValueError, RuntimeError) as error:
        raise ProviderError(f"cannot connect to Ray at {address}: {error}") from None
    if handler is not None and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)


def _remove_group(group: Any, process_id: int) -> None:
    if os.getpid() == process_id and ray.is_initialized():
        with suppress(ray.exceptions.RayError):  # the cluster is gone
            ray.util.remove_placement_group(group)
