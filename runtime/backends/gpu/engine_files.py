"""Reads an export's engines. The error for a missing, stale or mismatched one gives the command that rebuilds it."""

import shlex
from pathlib import Path

from ...errors import InputError
from ...format.files import compute_content_digest
from ...format.stages import Engine, File, Graph, Stage
from .tensorrt_library import ANY_TARGET, load_tensorrt_library


def get_validated_engine(export_directory: Path, stage: Stage, graph: Graph) -> Engine:
    return validate_engine(export_directory, graph.path, graph.engine, graph.digest, stage.weights)


def validate_engine(
    export_directory: Path, name: str, engine: Engine | None, graph_digest: str, weights: File | None = None
) -> Engine:
    if engine is None:
        raise InputError(f"{name} has no engine. Build it with: {_format_build_command(export_directory)}")
    if engine.graph_digest != graph_digest or engine.weights_digest not in (None, weights and weights.digest):
        raise create_engine_error(
            export_directory, engine, "is stale: its graph or weights have changed since it was built"
        )
    if engine.version != (installed_version := load_tensorrt_library(engine.backend).api.__version__):
        raise create_engine_error(
            export_directory,
            engine,
            f"was built by {engine.backend} {engine.version}, and {installed_version} is installed",
        )
    return engine


def check_engine_target(export_directory: Path, engine: Engine, first_engine: Engine, gpu_target: str) -> None:
    if engine.backend != first_engine.backend:
        problem = f"was built by {first_engine.backend}, and {engine.path} by {engine.backend}"
        raise create_engine_error(export_directory, first_engine, problem)
    is_rtx = engine.backend == "tensorrt-rtx"
    is_supported = not is_rtx or gpu_target in load_tensorrt_library(engine.backend).get_supported_targets()
    if engine.target not in (ANY_TARGET, gpu_target) or not is_supported:
        problem = f"was built for {engine.target}, and this GPU is {gpu_target}"
        raise create_engine_error(export_directory, engine, problem, gpu_target)


def read_engine(export_directory: Path, engine: Engine) -> bytes:
    path = export_directory / engine.path
    if not path.is_file():
        raise create_engine_error(export_directory, engine, "is missing")
    if compute_content_digest(content := path.read_bytes()) != engine.digest:
        raise create_engine_error(
            export_directory, engine, "is not the engine that was built for this graph (checksum mismatch)"
        )
    return content


def create_engine_error(
    export_directory: Path, engine: Engine, problem: str, gpu_target: str | None = None
) -> InputError:
    """Return an error with the rebuild command. `gpu_target` is a compute capability that overrides `engine.target`."""
    backend, target = engine.backend, gpu_target or engine.target
    if (
        gpu_target
        and backend == "tensorrt-rtx"
        and gpu_target not in load_tensorrt_library(backend).get_supported_targets()
    ):
        problem, backend = (
            f"{problem}; {backend} does not support {gpu_target}, so pip install '.[tensorrt]'",
            "tensorrt",
        )
    command = _format_build_command(
        export_directory, "--backend", backend, *(() if target == ANY_TARGET else ("--target", target))
    )
    return InputError(f"{engine.path} {problem}. Rebuild it with: {command}")


def _format_build_command(export_directory: Path, *options: str) -> str:
    return shlex.join(["csaport", "build", str(export_directory), *options])
