"""Compares GPU kernels with their stages' graphs, the first time that they run on a kind of GPU.

The graphs run on the CPU, where verification has checked them. The check covers each compiled form of a kernel, and the
library matmuls that it calls. Its limits detect a wrong result, and are wider than those of verification.
"""

import importlib.metadata
import logging
from collections.abc import Iterator
from pathlib import Path

import msgspec
import numpy as np

from ..backends.casts import cast
from ..backends.gpu.backend import GpuBackend
from ..backends.gpu.cache_file import CacheFile
from ..backends.gpu.tensors import DeviceTensor
from ..backends.providers import ExecutionConfig, open_backend
from ..decoder.experts import Experts
from ..errors import CheckError
from ..format.files import compute_content_digest
from ..format.manifest import Manifest
from ..format.program import EXPERT_INPUT_PORTS
from ..format.stages import DTYPES, Array, Graph, Stage, get_host_dtype
from ..kernels.gpu import plan as gpu_plan
from ..kernels.gpu.checks import check_step_kernels
from .check_inputs import generate_inputs, select_graphs
from .loading import open_runners

log = logging.getLogger("csaport")

STUB_DEVICE_NAME = "CUDA stub"  # the tests' driver, which computes nothing
ERROR_LIMITS = {"float32": 1e-3, "float16": 32 * 2.0**-11, "bfloat16": 32 * 2.0**-8}
FAKE_QUANTIZED_ERROR_LIMIT = 0.35  # a last bit can change the scale of an FP4 block, and so all its roundings
MAX_DIFFERENT_INDICES = 0.25  # of a selection, in addition to one for each token
MAX_ATTEMPTS = 8  # to find a token whose selection has no near tie
EXPERT_TOKENS = 4
_CPU = ExecutionConfig(low_memory=True, streams_weights=True, kernels="none")
Arrays = dict[str, Array]


def check_kernels_once(backend: GpuBackend, manifest: Manifest) -> None:
    """Raise CheckError on a mismatch. A pass is recorded for this GPU, these libraries and these kinds of stage."""
    if backend.gpu.name == STUB_DEVICE_NAME:
        return
    stages = {index: backend.stages[index].stage for index in backend.kernel_indices}
    indices = {msgspec.json.encode([x.graphs[0].digest, x.kernel]): index for index, x in reversed(stages.items())}
    sources = (path.read_bytes() for path in sorted(Path(gpu_plan.__file__).parent.glob("*.py")))
    versions = f"{backend.method} {backend.gpu.driver.cuDriverGetVersion()} {importlib.metadata.version('triton')}"
    record = CacheFile(compute_content_digest(versions.encode(), *sources, *sorted(indices)), "checked")
    if record.read():
        return
    log.info("checking the kernels on %s, which is done once", backend.gpu.name)
    for index in sorted(indices.values()):
        (_check_experts if stages[index].records else _check_stage)(backend, manifest, index)
    if backend.runs_whole_steps and manifest.decoder:
        check_step_kernels(backend.kernels.workspace, manifest.decoder.vocabulary)
    record.write(b"passed")


def _check_stage(backend: GpuBackend, manifest: Manifest, stage_index: int) -> None:
    files, rng = backend.stages[stage_index], np.random.default_rng(0)
    cpu_backend, stage = open_backend([files], manifest, _CPU), files.stage
    for graph in select_graphs(stage):
        for attempt in range(MAX_ATTEMPTS):
            inputs = generate_inputs(manifest, stage, graph, rng, has_sparse_keys=attempt > 0)
            results = list(_run_kernel(backend, stage_index, graph, inputs))
            expected = _add_outputs(graph, inputs)
            cpu_backend.get_executable(0, graph)(expected)
            if all([_compare_outputs(backend, stage, graph, x, expected) for x in results]):
                break
        else:
            raise _create_error(backend, stage, graph.tokens, "its selection always differs")


def _add_outputs(graph: Graph, inputs: Arrays) -> Arrays:
    caches = {pair.output: inputs[pair.input] for pair in graph.state if pair.stride}
    return inputs | {x.name: np.zeros(x.shape, get_host_dtype(x.dtype)) for x in graph.outputs} | caches


def _run_kernel(backend: GpuBackend, stage_index: int, graph: Graph, inputs: Arrays) -> Iterator[Arrays]:
    """Yield the outputs of the whole batch, and then those of its first sequence alone."""
    for batch_size in dict.fromkeys([graph.inputs[0].shape[0], 1]):
        tensors = {}
        for port in (*graph.inputs, *graph.outputs):
            tensors[port.name] = backend.allocate((batch_size, *port.shape[1:]), port.dtype)
            if port.name in inputs:
                tensors[port.name].copy_from(inputs[port.name][:batch_size])
        tensors |= {pair.output: tensors[pair.input] for pair in graph.state if pair.stride}
        backend.kernels.create_executable(stage_index, graph)(tensors)
        yield {x.name: cast(tensors[x.name].numpy(), get_host_dtype(x.dtype)) for x in graph.outputs}


def _compare_outputs(backend: GpuBackend, stage: Stage, graph: Graph, actual: Arrays, expected: Arrays) -> bool:
    """Compare the state, and the tokens whose indices agree. Return whether there is such a token."""
    expected = {name: expected[name][: len(values)] for name, values in actual.items()}
    has_same_indices = np.ones(actual["output"].shape[:2], bool)
    for name in (port.name for port in graph.outputs if port.dtype == "int64"):
        rows = zip(*(x[name].reshape(has_same_indices.size, -1) for x in (actual, expected)), strict=True)
        counts = np.array([len(np.setxor1d(*pair)) for pair in rows])
        if counts.sum() / 2 > len(counts) + MAX_DIFFERENT_INDICES * (expected[name] >= 0).sum():
            raise _create_error(backend, stage, graph.tokens, f"{counts.sum() // 2} indices of {name} differ")
        has_same_indices &= counts.reshape(has_same_indices.shape) == 0
    for port in (port for port in graph.outputs if port.dtype != "int64"):
        pair = [x[port.name] for x in (actual, expected)]
        if port.name == "shares":  # near ties may also change their order
            pair = [np.take_along_axis(x["shares"], x["selected"].argsort(stable=True), -1) for x in (actual, expected)]
        is_fake_quantized = stage.kernel and stage.kernel.attributes.get("rounding")
        limit = FAKE_QUANTIZED_ERROR_LIMIT if is_fake_quantized else ERROR_LIMITS[port.dtype]
        error = _compute_max_error(*(x[has_same_indices] if port.role == "token" else x for x in pair))
        if not error <= limit:
            raise _create_error(backend, stage, graph.tokens, f"{port.name} differs by {error:.1e}, above {limit:.1e}")
    return bool(has_same_indices.any())


def _check_experts(backend: GpuBackend, manifest: Manifest, stage_index: int) -> None:
    """The longer steps repeat a few tokens, so that the CPU runs few experts."""
    stage, rng = backend.stages[stage_index].stage, np.random.default_rng(0)
    router = next(x.stage for x in backend.stages if "shares" in {port.name for port in x.stage.graphs[0].outputs})
    assert stage.records
    port, top_k, expert_count = (
        stage.graphs[0].get_port("output"),
        router.graphs[0].get_port("shares").shape[-1],
        len(stage.records.digests),
    )
    x, shared_output = rng.standard_normal((2, EXPERT_TOKENS, port.shape[-1])).astype(DTYPES[port.dtype])
    selected = rng.choice([0, expert_count // 2, expert_count - 1], (EXPERT_TOKENS, top_k))
    routing_weights, expected = rng.uniform(0.1, 1, selected.shape).astype(np.float32), np.zeros(x.shape, np.float32)
    (runner,) = open_runners(open_backend([backend.stages[stage_index]], manifest, _CPU), manifest)
    Experts(runner, streams_weights=True).add_to(expected, x.astype(np.float32), selected, routing_weights)
    shared_output = (shared_output * expected.std()).astype(x.dtype)
    for token_count in (1, gpu_plan.MAX_DECODE_ROWS * expert_count // top_k + 1):
        rows, plan = np.arange(token_count) % EXPERT_TOKENS, gpu_plan.Plan(backend.kernels.workspace)
        arrays: list[Array] = [x, selected, routing_weights, shared_output, x]
        ports = zip((*EXPERT_INPUT_PORTS, "output"), arrays, strict=True)
        tensors = {name: DeviceTensor.from_array(backend.gpu, values[rows]) for name, values in ports}
        table = DeviceTensor.from_array(backend.gpu, np.tile(np.array([0, 0, 0, 1], np.int32), (token_count, 1)))
        backend.kernels.get_kernel(stage_index).add_launches(plan, gpu_plan.Step(table, table, 1, table), tensors)
        plan.create_runner()()
        error = _compute_max_error(tensors["output"].numpy(), (expected + shared_output.astype(np.float32))[rows])
        if not error <= (limit := ERROR_LIMITS[port.dtype]):
            raise _create_error(backend, stage, token_count, f"output differs by {error:.1e}, above {limit:.1e}")


def _compute_max_error(actual: Array, expected: Array) -> float:
    """Return the largest error of a row, relative to the row's norm or to a tenth of the largest norm."""
    norms = np.linalg.norm(expected, axis=-1)
    norms = np.maximum(norms, max(norms.max(initial=0) / 10, float(np.finfo(np.float32).tiny)))
    return float((np.linalg.norm(actual.astype(np.float32) - expected, axis=-1) / norms).max(initial=0))


def _create_error(backend: GpuBackend, stage: Stage, token_count: int, problem: str) -> CheckError:
    return CheckError(
        f"on {backend.gpu.name}, the kernel for {stage.kind} of layer {stage.layer} does not match its graph in a step "
        f"of {token_count} tokens: {problem}. To run the graphs instead, set CSAPORT_GPU_KERNELS=0"
    )
