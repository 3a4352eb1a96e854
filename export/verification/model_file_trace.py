"""Runs model.onnx in stock ONNX Runtime, and records every stage's outputs.

A large model runs a few nodes at a time, each group through all the calls, so that its memory is bounded.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import cast

import numpy as np
import onnx
import onnx_ir as ir

from ...runtime.backends.ort_library import CPU, create_ort_session, create_session_options
from ...runtime.format.manifest import Manifest
from ...runtime.format.mapped import MappedFile
from ...runtime.format.stages import DTYPES, Array, File, ModelState, Stage
from ..linking.linker import FILE_NAME
from ..linking.program import get_call_name
from .model_trace import ModelCall, ModelRun, StageTraces, plan_calls

BATCH_SIZE = 2
MAX_SEGMENT_BYTES = 2**30  # of weight files. A single stage with more runs without prepacking, which copies them.


class ModelFileError(Exception):
    """ONNX Runtime cannot load or run model.onnx."""


@contextmanager
def _convert_runtime_errors() -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # ONNX Runtime's exceptions share no other base
        raise ModelFileError(f"fails in ONNX Runtime: {error}") from None


def trace_model_file(
    export_directory: Path, manifest: Manifest, content: bytes, thread_count: int, traces: StageTraces
) -> ModelRun:
    """`content` is the export's model.onnx."""
    assert manifest.decoder and manifest.decoder.model
    model, state_inputs = ir.from_proto(onnx.load_model_from_string(content)), manifest.decoder.model.state
    calls = plan_calls(BATCH_SIZE, manifest.options.max_context, manifest.decoder.vocabulary)
    calls = [call._replace(all_logits=False) for call in calls]
    positions = np.cumsum([np.zeros(BATCH_SIZE, np.int64), *(call.lengths for call in calls)], 0)
    values_by_call = [
        {"input_ids": call.token_ids, "positions": start, "lengths": call.lengths}
        for call, start in zip(calls, positions, strict=False)
    ]
    state = {x.name: create_empty_state(manifest, x, calls, positions) for x in state_inputs}
    stages = {get_call_name(x.kind, x.layer, x.is_draft): x for x in manifest.stages if not x.records}
    remaining_nodes = list(model.graph)
    for nodes, files in _split_segments(model.graph, manifest):
        segment_model = _create_segment_model(model, nodes, values_by_call[0] | state)
        segment = _Segment(segment_model, export_directory, files, thread_count)
        del remaining_nodes[: len(nodes)]
        live_names = {"logits", *(value.name for value in _collect_inputs(remaining_nodes))}
        for call, values in zip(calls, values_by_call, strict=True):
            values |= (results := segment.run(values | state))
            state = {name: results.get(f"next_{name}", current) for name, current in state.items()}
            for node in (node for node in nodes if node.name in stages):
                _record_node(stages[str(node.name)], _get_ports(model, node), values, call, traces)
            for name in values.keys() - live_names:
                del values[name]
        del segment

    def get_filled_state(row: int, position: int) -> dict[str, Array]:
        arrays = {x.buffer: state[x.name][row].reshape(-1, state[x.name].shape[-1]) for x in state_inputs}
        return {name: rows[: manifest.buffers[name].count_filled_rows(position)] for name, rows in arrays.items()}

    states = {row: get_filled_state(row, position) for row, position in enumerate(positions[-1].tolist()) if position}
    return ModelRun.from_calls(calls, [values["logits"] for values in values_by_call], states)


def create_empty_state(manifest: Manifest, state: ModelState, calls: Sequence[ModelCall], positions: Array) -> Array:
    """A cache has the fewest rows that the contract allows for `calls`, which start at `positions` [call, row]."""
    shape = [BATCH_SIZE, *manifest.buffers[state.buffer].shape[1:]]
    if stride := state.stride:
        new_row_counts = np.array([-(-call.token_ids.shape[1] // stride) for call in calls])
        shape[2] = (positions[: len(calls)].max(1) // stride + new_row_counts).max()
    return np.zeros(shape, DTYPES[manifest.buffers[state.buffer].dtype])


def _collect_inputs(nodes: Sequence[ir.Node]) -> list[ir.Value]:
    """Return the values that `nodes` read and do not produce."""
    inputs, producers = dict.fromkeys(value for node in nodes for value in node.inputs if value), set(nodes)
    return [value for value in inputs if value.producer() not in producers]


def _split_segments(graph: ir.Graph, manifest: Manifest) -> Iterator[tuple[list[ir.Node], list[File]]]:
    """Yield consecutive groups of the nodes of `graph`, each with the weight files that it reads."""
    files_by_path = {file.path: file for file in manifest.list_files()}
    segment, paths = list[ir.Node](), set[str]()
    for node in graph:
        tensors = (value.const_value for value in _collect_inputs([node]))
        new_paths = {str(tensor.location) for tensor in tensors if isinstance(tensor, ir.ExternalTensor)} - paths
        if paths and new_paths and sum(files_by_path[path].bytes for path in paths | new_paths) > MAX_SEGMENT_BYTES:
            yield segment, [files_by_path[path] for path in paths]
            segment, paths = [], set()
        segment.append(node)
        paths |= new_paths
    yield segment, [files_by_path[path] for path in paths]


def _create_segment_model(model: ir.Model, nodes: Sequence[ir.Node], sample_values: Mapping[str, Array]) -> ir.Model:
    """Return a model of `nodes`, with all their results as outputs. `sample_values` give the inputs' dtypes."""
    operands = _collect_inputs(nodes)
    initializers, inputs = [x for x in operands if x.is_initializer()], [x for x in operands if not x.is_initializer()]
    for value in (value for value in inputs if not value.is_graph_input()):
        sample = sample_values[str(value.name)]
        value.dtype, value.shape = ir.DataType.from_numpy(sample.dtype), ir.Shape([None] * sample.ndim)
    outputs = [value for node in nodes for value in node.outputs]
    view = ir.GraphView(
        inputs, outputs, nodes=nodes, initializers=initializers, opset_imports=model.opset_imports, name="segment"
    )
    return ir.Model(cast(ir.Graph, view), ir_version=model.ir_version, functions=list(model.functions.values()))


class _Segment:
    """A session over mappings of its weight `files`, since ONNX Runtime opens no weight file that is a link."""

    def __init__(self, model: ir.Model, export_directory: Path, files: Sequence[File], thread_count: int) -> None:
        entries = {"session.use_external_initializer_file_buffers_directly": "1"}
        if sum(file.bytes for file in files) > MAX_SEGMENT_BYTES:
            entries["session.disable_prepacking"] = "1"
        options = create_session_options(entries, thread_count)
        self._mappings = [MappedFile(export_directory, file) for file in files]
        options.add_external_initializers_from_files_in_memory(
            [file.path for file in files], [mapping.data for mapping in self._mappings], [file.bytes for file in files]
        )
        with _convert_runtime_errors():
            self._session = create_ort_session(ir.to_proto(model).SerializeToString(), options, [CPU])

    def run(self, values: Mapping[str, Array]) -> dict[str, Array]:
        feeds = {value.name: values[value.name] for value in self._session.get_inputs()}
        with _convert_runtime_errors():
            results = self._session.run(None, feeds)
        for mapping in self._mappings:
            mapping.release_pages()
        return dict(zip((value.name for value in self._session.get_outputs()), results, strict=True))


def _get_ports(model: ir.Model, node: ir.Node) -> dict[str, str]:
    """Return the value for each output of the function that `node` calls, except the state, and for its input `y`."""
    function = model.functions[node.op_identifier()]
    inputs = (pair for pair in zip(function.inputs, node.inputs, strict=True) if pair[0].name == "y")
    ports = {str(port.name): value for port, value in (*inputs, *zip(function.outputs, node.outputs, strict=True))}
    return {port: str(value.name) for port, value in ports.items() if value and not str(value.name).startswith("next_")}


def _record_node(
    stage: Stage, ports: Mapping[str, str], values: Mapping[str, Array], call: ModelCall, traces: StageTraces
) -> None:
    arrays = {port: values[name] for port, name in ports.items()}
    if not stage.is_attention:
        is_valid = call.lengths[:, None] > np.arange(arrays["output"].shape[1])
        traces.record(stage, FILE_NAME, 0, {port: array[is_valid] for port, array in arrays.items()})
        return
    for port in (port for port in stage.graphs[0].outputs if port.dtype == "int64"):  # its width follows the context
        padded = np.pad(arrays[port.name], [(0, 0), (0, 0), (0, port.shape[-1])], constant_values=-1)
        arrays[port.name] = padded[..., : port.shape[-1]]
    for row in np.flatnonzero(call.lengths).tolist():
        traces.record(stage, FILE_NAME, row, {port: array[row, : call.lengths[row]] for port, array in arrays.items()})
