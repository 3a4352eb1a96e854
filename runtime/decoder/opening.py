"""Opens the executor that an execution config describes."""

from pathlib import Path

from ..backends.providers import ExecutionConfig
from ..format.manifest import Manifest
from .executor import Executor
from .step_executor import StepExecutor


def open_executor(
    export_directory: Path, manifest: Manifest, config: ExecutionConfig, slot_count: int, max_context: int
) -> StepExecutor:
    if config.ray_address is None:
        return Executor(export_directory, manifest, config, slot_count, max_context)
    from ..pipeline.driver import PipelineExecutor  # imports Ray

    return PipelineExecutor(export_directory, manifest, config, slot_count, max_context)
