"""Writes one stage's directory: its weights file, and its graphs, which are traced once for each kind of layer."""

import dataclasses
import json
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import msgspec
import onnx
import onnx_ir as ir

from ...graphs import Block
from ...graphs.decoder.qmoe import QmoeExperts
from ...graphs.parts.layers import Projection
from ...graphs.parts.signed_int8 import SignedInt8Linear
from ...runtime.format.files import compute_content_digest, compute_file_digest
from ...runtime.format.options import Options
from ...runtime.format.roles import Role
from ...runtime.format.stages import ExpertWeightIndex, File, Graph, KernelSpec, Stage, State, StoredWeight, Value
from ..progress import create_progress_bar
from ..source import Weights
from .limits import check_limits
from .plan import PlannedGraph, estimate_step_seconds, plan_graphs
from .tracer import trace_block
from .weights_file import (
    EXPERT_WEIGHTS_FILE_NAME,
    WEIGHTS_FILE_NAME,
    ByteRange,
    compute_weight_layout,
    pack_weights,
    write_expert_weights,
    write_weights,
)


class StageWriter:
    def __init__(self, output_directory: Path, options: Options, uses_kernels: bool) -> None:
        self._output_directory, self._options, self._uses_kernels = output_directory, options, uses_kernels
        self._traced_graphs: dict[object, list[tuple[Graph, bytes]]] = {}
        self.blocks: dict[tuple[str, int], Block] = {}  # of the stages written, by kind and layer

    def write_stage(
        self, directory: Path, layer: int, block: Block, get_weights: Callable[[int], Weights], expert_count: int = 1
    ) -> Stage:
        """`directory` is relative to the export. `get_weights` takes an expert's index, or 0 for any other block."""
        (self._output_directory / directory).mkdir(parents=True, exist_ok=True)
        self.blocks[block.kind, layer], settings = block, block.settings
        weights_file, expert_index, layout = None, None, compute_weight_layout(block)
        if block.weights_are_inputs:
            stacked_layout = layout if isinstance(block, QmoeExperts) else compute_weight_layout(block, expert_count)
            expert_index, source_digest = self._write_experts(
                directory, block, stacked_layout, get_weights, expert_count
            )
        else:
            weights = get_weights(0)
            weights_file = self._write_weights(directory, block, layout, weights) if layout else None
            source_digest = weights.compute_digest()
        identity, graphs = (
            self._compute_identity(block, source_digest),
            self._write_graphs(directory, block, layout, ""),
        )
        stage = Stage(layer, settings.shard, block.kind, source_digest, identity, weights_file, graphs)
        stage.integer_products, stage.records = _uses_integer_matmul(block), expert_index
        stage.kernel = _create_kernel_spec(block, layout) if self._uses_kernels else None
        if settings.batch_size > 1 and settings.tune == "cpu" and block.has_token_inputs():
            stage.row_graphs = self._write_graphs(directory, block.with_settings(batch_size=1), layout, "row-")
        return stage

    def _write_weights(self, directory: Path, block: Block, layout: Mapping[str, ByteRange], weights: Weights) -> File:
        write_weights(path := self._output_directory / directory / WEIGHTS_FILE_NAME, block, layout, weights.read)
        return File((directory / WEIGHTS_FILE_NAME).as_posix(), path.stat().st_size, compute_file_digest(path))

    def _write_experts(
        self,
        directory: Path,
        block: Block,
        layout: Mapping[str, ByteRange],
        get_weights: Callable[[int], Weights],
        expert_count: int,
    ) -> tuple[ExpertWeightIndex, str]:
        """Hold one expert in memory at a time. Also return the digest of their values in the checkpoint."""
        path, digests, source_digests = directory / EXPERT_WEIGHTS_FILE_NAME, [], []
        with (
            (self._output_directory / path).open("wb") as file,
            create_progress_bar(expert_count, "experts", "expert") as bar,
        ):
            for index in range(expert_count):
                weights = get_weights(index)
                if is_qmoe := isinstance(block, QmoeExperts):
                    packed_weights = block.pack_expert(weights.read_fp4)
                else:
                    packed_weights = pack_weights(block, weights.read)
                stride, digest = write_expert_weights(file, layout, index, packed_weights)
                digests.append(digest)
                source_digests.append(weights.compute_digest())
                bar.update()
        digest, source_digest = (compute_content_digest("".join(x).encode()) for x in (digests, source_digests))
        offsets = {name: byte_range.offset for name, byte_range in layout.items()}
        is_exact = is_qmoe or any(isinstance(x, SignedInt8Linear) and x.residual_capacity for x in block.modules())
        size = (self._output_directory / path).stat().st_size
        return ExpertWeightIndex(path.as_posix(), size, digest, stride, offsets, digests, is_exact, True), source_digest

    def _write_graphs(self, directory: Path, block: Block, layout: Mapping[str, ByteRange], prefix: str) -> list[Graph]:
        key = (type(block), block.config, block.settings.stored_formats, prefix)
        if is_new := key not in self._traced_graphs:
            with create_progress_bar(len(planned_graphs := plan_graphs(block)), "tracing", "graph") as bar:
                self._traced_graphs[key] = []
                for planned_graph in planned_graphs:
                    self._traced_graphs[key].append(_trace_graph(block, layout, planned_graph))
                    bar.update()
        graphs = []
        for graph, content in self._traced_graphs[key]:
            path = directory / f"{prefix}{graph.path}"
            (self._output_directory / path).write_bytes(content)
            if is_new:
                onnx.checker.check_model(self._output_directory / path, full_check=True)
            graphs.append(msgspec.structs.replace(graph, path=path.as_posix()))
        return graphs

    def _compute_identity(self, block: Block, source_digest: str) -> str:
        """Hash everything that a state's values depend on, which excludes capacity, batch size and form.

        Saved states store this, so it must never change for a layer that has been exported. A field that is added to a
        config must be omitted here wherever it has the value that earlier layers imply.
        """
        options, config = self._options, dataclasses.asdict(block.config)  # type: ignore[call-overload]
        identity_fields = [source_digest, config, options.dtype, options.weights, options.rounding, options.shards]
        return compute_content_digest(json.dumps(identity_fields, sort_keys=True).encode())


def _create_kernel_spec(block: Block, layout: Mapping[str, ByteRange]) -> KernelSpec | None:
    if not (description := block.describe_kernel()):
        return None
    weights = {
        name: StoredWeight(layout[name].offset, str(buffer.dtype).removeprefix("torch."), tuple(buffer.shape))
        for name, buffer in block.named_buffers()
        if not block.weights_are_inputs
    }
    name, attributes = description
    return KernelSpec(name, {key: float(value) for key, value in attributes.items()}, weights)


def _uses_integer_matmul(block: Block) -> bool:
    return any(isinstance(module, Projection) and module.uses_integer_matmul for module in block.modules())


def _trace_graph(block: Block, layout: Mapping[str, ByteRange], planned_graph: PlannedGraph) -> tuple[Graph, bytes]:
    model = trace_block(block, layout, *planned_graph)
    proto = ir.to_proto(model)
    if block.uses_standard_operators:
        check_limits(proto, cpu_only=_uses_integer_matmul(block))
    content, cost = proto.SerializeToString(), block.estimate_cost(planned_graph.tokens, planned_graph.context)
    roles: dict[str, Role] = {
        port.name: port.role for port in (*block.get_input_ports(planned_graph.tokens), *block.state())
    }
    roles |= {f"next_{port.name}": port.role for port in block.state()} | dict.fromkeys(
        block.debug_output_names, "check"
    )
    roles |= dict.fromkeys(layout, "weight")

    def describe_ports(values: Iterable[ir.Value]) -> list[Value]:
        default_role: Role = "token" if block.has_token_inputs() else "whole"
        return [_describe_port(value, roles.get(value.name or "", default_role)) for value in values]

    graph = Graph(
        path=f"{planned_graph.name}.onnx",
        bytes=len(content),
        digest=compute_content_digest(content),
        tokens=planned_graph.tokens,
        context=planned_graph.context,
        cost=round(estimate_step_seconds(block, planned_graph.tokens, planned_graph.context), 7),
        flops=cost.flops,
        bytes_read=cost.bytes,
        inputs=describe_ports(model.graph.inputs),
        outputs=describe_ports(model.graph.outputs),
        state=[State(port.name, f"next_{port.name}", port.stride, port.offset) for port in block.state()],
    )
    return graph, content


def _describe_port(value: ir.Value, role: Role) -> Value:
    assert value.name and value.dtype and value.shape is not None
    return Value(value.name, value.dtype.numpy().name, value.shape.numpy(), role)
