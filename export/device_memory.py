"""Estimates the GPU memory that an export requires."""

import math
from collections.abc import Sequence
from pathlib import Path

import onnx

from ..runtime.errors import CorruptExportError
from ..runtime.format.costs import specialize_stage_for_gpu
from ..runtime.format.manifest import Manifest
from ..runtime.format.stage_files import StageFiles
from ..runtime.format.stages import DTYPES, Stage


def estimate_device_memory(
    export_directory: Path, manifest: Manifest, stages: Sequence[Stage]
) -> dict[str, int] | None:
    """Return the bytes that a stack of `stages` requires, or None if the export is CPU-only or corrupted."""
    if any(stage.integer_products or stage.uses_qmoe for stage in stages):
        return None
    buffers = [manifest.buffers[name] for name in {name for stage in stages for name in stage.bindings.values()}]
    copy_counts = {"cache": 1, "carried": 2, "token": 0}
    graphs = {
        graph.digest: (stage, graph)
        for stage in stages
        for graph in specialize_stage_for_gpu(stage, manifest.options.tune).graphs
    }
    stage_files, scratch_bytes = dict[str, StageFiles](), 0
    for stage, graph in graphs.values():
        if graph.engine and graph.engine.scratch_bytes is not None:
            scratch_bytes = max(scratch_bytes, graph.engine.scratch_bytes)
            continue
        try:
            if (key := stage.graphs[0].path) not in stage_files:
                stage_files[key] = StageFiles(export_directory, stage)
            scratch_bytes = max(scratch_bytes, compute_peak_bytes(stage_files[key].load_onnx_model(graph)))
        except CorruptExportError, onnx.shape_inference.InferenceError:
            return None
    sizes = {
        "weights": sum(stage.weights_bytes for stage in stages),
        "state": sum(copy_counts[x.role] * math.prod(x.shape) * DTYPES[x.dtype].itemsize for x in buffers),
        "scratch": scratch_bytes,
    }
    return sizes | {"total": sum(sizes.values())}


def compute_peak_bytes(model: onnx.ModelProto) -> int:
    """Return the peak size of the live intermediates of `model`, if its nodes run in order and none is fused."""
    graph, sizes = onnx.shape_inference.infer_shapes(model).graph, {}
    for value in graph.value_info:
        tensor = value.type.tensor_type
        item_size = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).itemsize
        sizes[value.name] = item_size * math.prod(dim.dim_value for dim in tensor.shape.dim)
    aliases: dict[str, str] = {}  # a Reshape's output aliases its input
    for node in graph.node:
        if node.op_type == "Reshape":
            aliases[node.output[0]] = aliases.get(node.input[0], node.input[0])
            sizes.pop(node.output[0], None)
    last_use = {aliases.get(name, name): step for step, node in enumerate(graph.node) for name in node.input}
    live_sizes, peak = dict[str, int](), 0
    for step, node in enumerate(graph.node):
        live_sizes |= {name: sizes[name] for name in node.output if name in sizes}
        peak = max(peak, sum(live_sizes.values()))
        live_sizes = {name: size for name, size in live_sizes.items() if last_use.get(name, step) > step}
    return peak
