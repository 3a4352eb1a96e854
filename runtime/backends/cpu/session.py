"""Loads the single ONNX Runtime session of a stack."""

import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from onnx import TensorProto

from ...format.stage_files import StageFiles
from ...format.stages import Graph, Stage
from ..branches import collect_opsets
from ..ort_library import CPU, create_ort_session, ort
from .int8_weights import can_convert_to_int8, open_int8_weight_file
from .matmuls import PrepackingPolicy, WeightMatMul, relocate_external_data
from .merged import merge_programs
from .pages import release_mappings_after_load
from .program import Program, prepare_programs

GraphsByDigest = Mapping[str, tuple[StageFiles, Graph]]
"""Graphs by their digest, each with any stage that has it."""


class LoadedGraph(NamedTuple):
    """A graph in a session: its program index, its weight inputs, and the session's name for each of its outputs."""

    session: ort.InferenceSession
    program_index: int
    weights: list[TensorProto]
    outputs: dict[str, str]
    has_prepacked_weights: bool


def load_session(
    stages: Sequence[StageFiles],
    graphs: GraphsByDigest,
    is_half_precision: bool,
    policy: PrepackingPolicy,
    options: ort.SessionOptions,
) -> dict[str, LoadedGraph]:
    graphs = dict(sorted(graphs.items(), key=lambda item: _get_sort_key(*item[1])))
    frequencies = [graph.tokens**-2.0 for _, graph in graphs.values()]  # short steps are frequent and latency-sensitive
    models = [files.load_onnx_model(graph) for files, graph in graphs.values()]
    programs = dict(zip(graphs, prepare_programs(models, is_half_precision, policy), strict=True))
    matmuls = [_collect_matmuls(files.stage, programs) for files in stages]
    with ExitStack() as exit_stack:
        resolved_matmuls, paths = _resolve_weight_files(stages, matmuls, exit_stack)
        # Within a branch, ONNX Runtime loads a large constant only from a file, relative to an ancestor directory.
        root = next((path.anchor for path in paths), "")
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", root)
        model, outputs = merge_programs(list(programs.values()), frequencies, resolved_matmuls, collect_opsets(models))
        with release_mappings_after_load(paths):
            session = create_ort_session(model.SerializeToString(), options, [CPU])
    return {
        digest: LoadedGraph(session, program_index, program.weights, outputs[program_index], bool(program.matmuls))
        for program_index, (digest, program) in enumerate(programs.items())
    }


def _get_sort_key(files: StageFiles, graph: Graph) -> tuple[int, str, int, int]:
    """Make graphs that differ only in their context length adjacent."""
    return graph.tokens, files.stage.kind, graph.inputs[0].shape[0], graph.context


def _collect_matmuls(stage: Stage, programs: Mapping[str, Program]) -> dict[str, WeightMatMul]:
    stage_programs = (programs[graph.digest] for graph in stage.loadable_graphs if graph.digest in programs)
    return {name: matmul for program in stage_programs for name, matmul in program.matmuls.items()}


def _resolve_weight_files(
    stages: Sequence[StageFiles], matmuls: Sequence[Mapping[str, WeightMatMul]], exit_stack: ExitStack
) -> tuple[list[dict[str, WeightMatMul]], list[Path]]:
    """Return `matmuls` with each weight's file path set, and those paths. They are valid until `exit_stack` closes."""
    byte_count = sum(
        math.prod(matmul.weights[0].dims)
        for stage_matmuls in matmuls
        for matmul in stage_matmuls.values()
        if matmul.is_integer
    )
    int8_file = (
        exit_stack.enter_context(open_int8_weight_file()) if byte_count and can_convert_to_int8(byte_count) else None
    )
    resolved_matmuls, paths = [], [int8_file.path] if int8_file else []
    for files, stage_matmuls in zip(stages, matmuls, strict=True):
        resolved = {
            name: int8_file.convert_matmul(matmul, files)
            for name, matmul in stage_matmuls.items()
            if int8_file and matmul.is_integer
        }
        if remaining := {name: matmul for name, matmul in stage_matmuls.items() if name not in resolved}:
            paths.append(path := exit_stack.enter_context(files.open_weights_path()))
            for name, matmul in remaining.items():
                resolved[name] = matmul._replace(
                    weights=tuple(relocate_external_data(tensor, path) for tensor in matmul.weights)
                )
        resolved_matmuls.append(resolved)
    return resolved_matmuls, paths
