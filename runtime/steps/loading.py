"""Opens stages on one back end and one state store."""

from collections.abc import Sequence
from pathlib import Path

from ..backends.base import Backend
from ..backends.gpu.backend import GpuBackend
from ..backends.gpu.tensorrt import TensorrtBackend
from ..backends.providers import ExecutionConfig, open_backend
from ..errors import InputError
from ..format.draft import get_window_name
from ..format.manifest import Manifest
from ..format.ngrams import HISTORY_BUFFER
from ..format.stage_files import StageFiles
from ..format.stages import Stage
from ..state.store import StateStore
from .runner import Scratch, StageRunner


def open_stages(
    export_directory: Path,
    manifest: Manifest,
    stages: Sequence[Stage],
    execution_config: ExecutionConfig,
    slot_count: int = 1,
    max_context: int = 0,
) -> list[StageRunner]:
    """Check the files of `stages`, and return their runners, with state for at least `slot_count` and `max_context`.

    A provider that is unavailable, or a GPU that is too small, fails here and not during a request.
    """
    check_backend(backend := open_stage_backend(export_directory, manifest, stages, execution_config), manifest)
    load_runners(runners := open_runners(backend, manifest, slot_count, max_context))
    return runners


def open_stage_backend(
    export_directory: Path, manifest: Manifest, stages: Sequence[Stage], execution_config: ExecutionConfig
) -> Backend:
    """This reads and uploads no weights."""
    graph_contents: dict[bytes, bytes] = {}
    stage_files = [StageFiles(export_directory.absolute(), stage, graph_contents) for stage in stages]
    return open_backend(stage_files, manifest, execution_config)


def check_backend(backend: Backend, manifest: Manifest) -> None:
    """Check its files, the export's recorded verification, and any GPU kernels."""
    for files in backend.stages:
        files.verify_checksums()
    provider = "tensorrt" if isinstance(backend, TensorrtBackend) else "cpu"
    manifest.raise_if_verification_failed(backend.stages[0].export_directory, provider)
    if isinstance(backend, GpuBackend) and backend.kernel_indices:
        from .kernel_check import check_kernels_once  # imports Triton

        check_kernels_once(backend, manifest)


def load_runners(runners: Sequence[StageRunner]) -> None:
    """Load the stages of one back end. A draft's stage loads when it is first used."""
    backend = runners[0].backend
    for index, runner in enumerate(runners):
        is_loaded = backend.on_device or runner.uses_kernel or backend.get_session_group(index)[0] == index
        if is_loaded and not runner.stage.is_draft:
            runner.load_initial_graph()
    if backend.on_device and not backend.runs_whole_steps:
        for runner in {runner.stage.kind: runner for runner in runners if runner.stage.is_attention}.values():
            runner.warm_up()


def open_runners(backend: Backend, manifest: Manifest, slot_count: int = 1, max_context: int = 0) -> list[StageRunner]:
    return open_shared_runners([backend], manifest, slot_count, max_context)[0]


def open_shared_runners(
    backends: Sequence[Backend], manifest: Manifest, slot_count: int, max_context: int
) -> list[list[StageRunner]]:
    """Return a runner for each stage of each of `backends`, on one store. That is never smaller than the export's."""
    options, block_size = manifest.options, max(files.stage.batch_size for x in backends for files in x.stages)
    slot_count, extra_context = slot_count + -slot_count % block_size, max(max_context - options.max_context, 0)
    owners: dict[str, Backend] = {}
    for backend in backends:
        if extra_context and not can_extend_context(backend):
            reason = (
                "it has no dynamic graphs" if backend.supports_dynamic_graphs else "this provider runs static graphs"
            )
            raise InputError(
                f"max_context={max_context} exceeds the export's capacity of {options.max_context}, and {reason}: "
                f"export again with --max-context {max_context}"
            )
        is_resized = extra_context > 0 or slot_count > block_size
        backend.uses_dynamic_graphs = is_resized and backend.supports_dynamic_graphs and can_extend_context(backend)
        owners |= dict.fromkeys(_list_state_names(manifest, [files.stage for files in backend.stages]), backend)
    buffers = {name: manifest.buffers[name].resize(slot_count, extra_context) for name in owners}
    try:
        store = StateStore(buffers, slot_count, backends, owners)
    except (OSError, MemoryError) as error:
        raise InputError(
            f"cannot allocate the state for batch_size={slot_count} and "
            f"max_context={options.max_context + extra_context}: {error}"
        ) from None
    return [_create_runners(backend, store) for backend in backends]


def _create_runners(backend: Backend, store: StateStore) -> list[StageRunner]:
    scratch = Scratch()
    return [StageRunner(index, backend, store, scratch) for index in range(len(backend.stages))]


def _list_state_names(manifest: Manifest, stages: Sequence[Stage]) -> list[str]:
    names = [name for stage in stages for name in stage.bindings.values() if manifest.buffers[name].role != "token"]
    names += [HISTORY_BUFFER for stage in stages if stage.kind == "engram"]
    window_names = (get_window_name(stage.layer) for stage in stages if stage.kind == "draft_keys")
    return [*names, *(name for name in window_names if name in manifest.buffers)]


def can_extend_context(backend: Backend) -> bool:
    stages = (files.stage for files in backend.stages if files.stage.is_attention)
    return backend.runs_whole_steps or (
        backend.supports_dynamic_graphs and all(stage.dynamic_graph for stage in stages)
    )
