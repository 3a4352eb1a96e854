"""Describes an export from its manifest and its files' sizes."""

import math
from pathlib import Path
from typing import Any

import msgspec

from ..runtime.format.files import StrPath
from ..runtime.format.manifest import Manifest, read_manifest_fields
from ..runtime.format.stages import DTYPES, File, Stage
from .device_memory import estimate_device_memory
from .layer_selection import LayerSelection, select_layers
from .placement import describe_placement


def inspect(out: StrPath, *, layers: LayerSelection = None, **placement_options: Any) -> dict[str, Any]:
    """`placement_options` are those of `describe_placement`."""
    export_directory = Path(out)
    manifest = Manifest.load(export_directory)
    selected_layers = select_layers(layers, manifest.layer_indices)
    stages, report = manifest.select_stages(selected_layers), manifest.verification
    tables = manifest.decoder.tables if manifest.decoder else []
    table_bytes = sum(table.bytes for table in tables if table.layer in selected_layers)
    if report:
        stage_layers = {stage.layer for stage in stages}
        report = {**report, "layers": [layer for layer in report["layers"] if layer["layer"] in stage_layers]}
    return {
        "format_version": read_manifest_fields(export_directory)["format_version"],
        "model_type": manifest.config["model_type"],
        "source": msgspec.to_builtins(manifest.source),
        "options": msgspec.to_builtins(manifest.options),
        "qmoe": any(stage.uses_qmoe for stage in manifest.stages),
        "bytes": table_bytes + sum(file.bytes for layer in stages for file in layer.list_files()),
        "device_memory": estimate_device_memory(export_directory, manifest, stages),
        "placement": describe_placement(export_directory, manifest, **placement_options) if placement_options else None,
        "layers": [
            _describe_stage(export_directory, x) | {"takes": manifest.get_producer_layers(x.layer)}
            for x in stages
            if x.is_attention
        ],
        "decoder": [_describe_stage(export_directory, stage) for stage in stages if not stage.is_attention],
        "problems": _find_file_problems(export_directory, manifest.decoder.list_files() if manifest.decoder else []),
        "verification": report,
    }


def _find_file_problems(export_directory: Path, files: list[File]) -> list[str]:
    problems = []
    for file in files:
        path = export_directory / file.path
        if not path.is_file():
            problems.append(f"{file.path} is missing")
        elif path.stat().st_size != file.bytes:
            problems.append(f"{file.path} has {path.stat().st_size} bytes, not {file.bytes}")
    return problems


def _describe_stage(export_directory: Path, stage: Stage) -> dict[str, Any]:
    bytes_per_token, fixed_bytes = 0.0, 0
    for pair in stage.graphs[0].state:
        value = stage.graphs[0].get_port(pair.input)
        item_size = DTYPES[value.dtype].itemsize
        if pair.stride:
            bytes_per_token += item_size * value.shape[-1] / pair.stride
        else:
            fixed_bytes += item_size * math.prod(value.shape[1:])
    return {
        "layer": stage.layer,
        "shard": stage.shard,
        "kind": stage.kind,
        "weights_bytes": stage.weights_bytes,
        "state_bytes_per_token": bytes_per_token,
        "fixed_state_bytes": fixed_bytes,
        "graphs": [msgspec.json.decode(msgspec.json.encode(graph)) for graph in stage.graphs],
        "row_graphs": [msgspec.json.decode(msgspec.json.encode(graph)) for graph in stage.row_graphs],
        "problems": _find_file_problems(export_directory, stage.list_files()),
    }
