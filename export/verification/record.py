"""Records verification results in an export's manifest."""

import copy
from contextlib import suppress
from pathlib import Path

from ...runtime.backends.ort_library import CPU
from ...runtime.format.manifest import Manifest
from ...runtime.format.report import LayerReport, Report
from ...runtime.format.stages import Stage
from ..directories.lock import lock_export_directory


def record_verification(export_directory: Path, verified: Manifest, report: Report) -> None:
    """Write `report` to the manifest in `export_directory`, only if an outcome differs from the recorded one."""
    if _apply_report(verified, verified, report) == verified:
        return
    with (
        suppress(OSError),
        lock_export_directory(export_directory, wait=True),
    ):  # a read-only export can still be verified
        _apply_report(Manifest.load(export_directory), verified, report).save(export_directory)


def _apply_report(current: Manifest, verified: Manifest, report: Report) -> Manifest:
    """Return a copy of `current` updated with `report`. Files that another command has rewritten since `verified` was
    loaded keep their status, since `report` does not cover them."""
    manifest = copy.deepcopy(current)
    if _get_file_digests(current) != _get_file_digests(verified):
        return manifest
    if report["provider"] == "tensorrt":
        is_model_valid = "model" not in report or report["model"]["passed"]
        for result in report["layers"]:
            current_graphs, verified_graphs = (_find_stage(version, result).graphs for version in (manifest, verified))
            for graph, verified_graph in zip(current_graphs, verified_graphs, strict=True):
                if graph.engine and verified_graph.engine and graph.engine.digest == verified_graph.engine.digest:
                    graph.engine.verified = result["passed"] and is_model_valid
    is_conclusive = len(report["layers"]) == len(manifest.stages) or not report["passed"]
    has_changed = manifest.verification is None or manifest.verification["passed"] != report["passed"]
    if report["provider"] in ("cpu", CPU) and is_conclusive and has_changed:
        manifest.verification = report
    return manifest


def _find_stage(manifest: Manifest, result: LayerReport) -> Stage:
    key = result["layer"], result["shard"], result["kind"]
    return next(stage for stage in manifest.stages if (stage.layer, stage.shard, stage.kind) == key)


def _get_file_digests(manifest: Manifest) -> list[str]:
    return [
        file.digest for stage in manifest.stages for file in (stage.weights, stage.records, *stage.all_graphs) if file
    ]
