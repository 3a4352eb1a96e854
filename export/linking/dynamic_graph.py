"""Writes an attention stage's dynamic graph: its function of model.onnx, inlined, with the static graphs' ports."""

from pathlib import Path, PurePosixPath

import onnx
import onnx_ir as ir
from msgspec.structs import replace
from onnx_ir.passes import common as passes

from ...runtime.format.files import compute_content_digest
from ...runtime.format.options import MAX_CONTEXT
from ...runtime.format.stages import Graph, Stage
from . import dispatch
from .graph_builder import GraphBuilder, StageLibrary, get_onnx_type

FILE_NAME = "dynamic.onnx"


def write_dynamic_graphs(output_directory: Path, stages: list[Stage], stage_library: StageLibrary) -> None:
    """Set each stage's `dynamic_graph`. Stages with the same static graphs get the same file."""
    graphs_by_digest: dict[str, tuple[Graph, bytes]] = {}
    for stage in stages:
        if is_new := (key := stage.graphs[0].digest) not in graphs_by_digest:
            graphs_by_digest[key] = _build_graph(stage, stage_library)
        graph, content = graphs_by_digest[key]
        stage.dynamic_graph = replace(graph, path=str(PurePosixPath(stage.graphs[0].path).with_name(FILE_NAME)))
        (path := output_directory / stage.dynamic_graph.path).write_bytes(content)
        if is_new:
            onnx.checker.check_model(path)


def _build_graph(stage: Stage, stage_library: StageLibrary) -> tuple[Graph, bytes]:
    assert stage.weights
    builder, static_graph = GraphBuilder(stage_library, "dynamic"), stage.graphs[0]
    inputs = {x.name: builder.add_input(x.name, x.dtype, ["batch", "tokens", *x.shape[2:]]) for x in stage.token_inputs}
    for port in (port for port in stage.shared_inputs if port.role == "borrowed"):
        inputs[port.name] = builder.add_input(port.name, port.dtype, ["batch", 1, "cache_rows", port.shape[-1]])
    builder.add_step_inputs()
    inputs |= builder.add_state_inputs(stage)
    inputs |= stage_library.create_weights(stage, PurePosixPath(stage.weights.path).name)
    outputs = builder.add_call(stage_library.trace_stage(stage), "attention", inputs)
    state_shapes = {pair.output: inputs[pair.input].shape for pair in static_graph.state}
    for port in static_graph.outputs:
        value = outputs[port.name]
        if port.dtype == "int64":  # a selection, whose width follows the context
            value = builder.add_call(dispatch.format_resize_selection(port.shape[-1]), port.name, {"selection": value})[
                "output"
            ]
        shape = state_shapes.get(port.name, ir.Shape(["batch", "tokens", *port.shape[2:]]))
        builder.add_output(value, port.name, get_onnx_type(port.dtype), shape)
    model = builder.create_model()
    passes.RemoveUnusedFunctionsPass()(model)
    passes.InlinePass()(model)
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    passes.RemoveUnusedNodesPass()(model)
    passes.RemoveUnusedOpsetsPass()(model)
    content = ir.to_proto(model).SerializeToString()
    return replace(
        static_graph, bytes=len(content), digest=compute_content_digest(content), context=MAX_CONTEXT
    ), content
