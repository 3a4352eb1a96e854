"""Builds a TensorRT engine beside each graph that a GPU will run, and records them in the manifest."""

import importlib.util
import logging
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...runtime.backends.gpu.device import Device
from ...runtime.backends.gpu.program import build_device_model, has_embedded_weights
from ...runtime.backends.gpu.tensorrt_library import ANY_TARGET, BACKENDS
from ...runtime.backends.gpu.tensorrt_matmul import get_profiles, list_matmul_shapes
from ...runtime.backends.providers import ExecutionConfig
from ...runtime.errors import ProviderError
from ...runtime.format.costs import specialize_stage_for_gpu
from ...runtime.format.files import StrPath, compute_content_digest, write_atomically
from ...runtime.format.manifest import Manifest
from ...runtime.format.stage_files import StageFiles
from ...runtime.format.stages import Engine, Graph, Stage, raise_if_cpu_only
from ..directories.lock import lock_export_directory
from ..layer_selection import LayerSelection, add_producer_layers, select_layers
from ..progress import create_progress_bar
from .compiler import CompiledEngine, Compiler

log = logging.getLogger("csaport")


def build(
    out: StrPath,
    *,
    backend: str | None = None,
    target: str | None = None,
    layers: LayerSelection = None,
    source: StrPath | None = None,
    device: int = 0,
) -> dict[str, Any]:
    """Build the engines, and verify them if this machine can run them. Raises CheckError if either step fails."""
    export_directory = Path(out)
    manifest = Manifest.load(export_directory)
    manifest.raise_if_verification_failed(export_directory)
    raise_if_cpu_only(manifest.stages, "TensorRT")
    backend = _choose_backend(backend)
    device = ExecutionConfig("tensorrt", device=device).device
    try:
        gpu = Device(backend, device)
    except ProviderError:
        gpu = None
    compiler = Compiler(backend, target, gpu)

    with lock_export_directory(export_directory):
        manifest = Manifest.load(export_directory)  # reloaded under the lock
        selected_layers = add_producer_layers(
            select_layers(layers, manifest.layer_indices), manifest.get_producer_layers
        )
        engine_reports = _build_engines(export_directory, manifest, selected_layers, compiler)
        engine_reports += _build_matmul_engines(export_directory, manifest, selected_layers, compiler)

    report = {"backend": backend, "version": compiler.version, "target": compiler.target, "engines": engine_reports}
    if gpu is None or compiler.target not in (gpu.target, ANY_TARGET):
        reason = f"this machine's GPU is {gpu.target}" if gpu else "this machine has no usable GPU"
        return report | {"verification": None, "not_run": reason}
    from ..verification.command import verify  # needs PyTorch, which building does not

    verification = verify(export_directory, source=source, provider="tensorrt", layers=selected_layers, device=device)
    return report | {"verification": verification, "not_run": None}


def _build_engines(
    export_directory: Path, manifest: Manifest, selected_layers: list[int], compiler: Compiler
) -> list[dict[str, Any]]:
    stages = [(stage, _get_gpu_graphs(stage, manifest)) for stage in manifest.select_stages(selected_layers)]
    engine_count, engine_reports = sum(len(graphs) for _, graphs in stages), list[dict[str, Any]]()
    shared_engines: dict[str, CompiledEngine] = {}  # weights are engine inputs, so all layers of a kind share an engine
    with create_progress_bar(engine_count, "building", "engine") as bar:
        for stage, graphs in stages:
            files = StageFiles(export_directory, stage)
            files.verify_checksums()
            for graph in graphs:
                start_time, weights_digest = time.monotonic(), None
                if (compiled := shared_engines.get(graph.digest)) is None:
                    log.info("[%d/%d] %s", len(engine_reports) + 1, engine_count, graph.path)
                    compiled = compiler.compile(model := build_device_model(files, graph), graph.path)
                    if stage.weights and has_embedded_weights(model):
                        weights_digest = stage.weights.digest
                    else:
                        shared_engines[graph.digest] = compiled
                path = Path(graph.path).with_suffix(".engine")
                graph.engine = _write_engine(export_directory, path, compiler, compiled, graph.digest, weights_digest)
                manifest.save(export_directory)
                engine_reports.append(_create_report(graph.engine, start_time))
                bar.update()
    return engine_reports


def _build_matmul_engines(
    export_directory: Path, manifest: Manifest, selected_layers: list[int], compiler: Compiler
) -> Iterator[dict[str, Any]]:
    for shape in list_matmul_shapes(manifest.select_stages(selected_layers), manifest.options):
        start_time, path = time.monotonic(), Path(f"matmul-{shape.name}.engine")
        log.info("%s", path)
        compiled = compiler.compile(shape.create_model(), path.stem, get_profiles(manifest.options))
        manifest.matmul_engines[shape.name] = _write_engine(
            export_directory, path, compiler, compiled, shape.name, None
        )
        manifest.save(export_directory)
        yield _create_report(manifest.matmul_engines[shape.name], start_time)


def _write_engine(
    export_directory: Path,
    path: Path,
    compiler: Compiler,
    compiled: CompiledEngine,
    graph_digest: str,
    weights_digest: str | None,
) -> Engine:
    with write_atomically(export_directory / path) as temporary_path:
        temporary_path.write_bytes(compiled.engine)
    return Engine(
        path=path.as_posix(),
        bytes=len(compiled.engine),
        digest=compute_content_digest(compiled.engine),
        backend=compiler.backend,
        version=compiler.version,
        target=compiler.target,
        graph_digest=graph_digest,
        weights_digest=weights_digest,
        scratch_bytes=compiled.scratch_bytes,
    )


def _create_report(engine: Engine, start_time: float) -> dict[str, Any]:
    sizes = {"bytes": engine.bytes, "scratch_bytes": engine.scratch_bytes}
    return {"path": engine.path, **sizes, "seconds": time.monotonic() - start_time}


def _get_gpu_graphs(stage: Stage, manifest: Manifest) -> list[Graph]:
    gpu_paths = {graph.path for graph in specialize_stage_for_gpu(stage, manifest.options.tune).graphs}
    return [graph for graph in stage.graphs if graph.path in gpu_paths]


def _choose_backend(backend: str | None) -> str:
    installed = [name for name in BACKENDS if importlib.util.find_spec(name.replace("-", "_"))]
    if backend is None and not installed:
        raise ProviderError("TensorRT is not installed: run pip install '.[tensorrt]' or '.[tensorrt-rtx]' in csaport")
    return backend or installed[0]
