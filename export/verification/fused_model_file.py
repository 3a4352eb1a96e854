"""Verifies a model.onnx that has ONNX Runtime's fused operators, which run only on a GPU, against `Model`.

Its stages' results are not visible, so rounding errors and near ties accumulate over the layers. So this compares
the median token of the first layers' windows, which depend on every kind of operator.
"""

from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import onnx

from ...runtime import Model
from ...runtime.backends.binding import BoundSession
from ...runtime.backends.gpu.cuda import CUDA
from ...runtime.backends.ort import create_provider_session
from ...runtime.backends.ort_library import create_session_options, ort
from ...runtime.backends.providers import ExecutionConfig
from ...runtime.decoder.ngram_tables import NgramTables
from ...runtime.format.manifest import Manifest
from ...runtime.format.mapped import MappedFile, read_checked_file
from ...runtime.format.report import LayerReport
from ...runtime.format.stages import DTYPES, Array
from ..reference.results import Past
from ..source import CheckpointSource
from .comparator import Metric, SequenceRun, compute_relative_errors
from .composition import clear_failures
from .model_file_trace import BATCH_SIZE, create_empty_state
from .model_trace import ModelCall, plan_calls
from .scenario_runner import ScenarioResult
from .stage_result import StageVerificationResult
from .tolerances import UNIT_ROUNDOFF, Tolerance

COMPARED_LAYER_COUNT = 5  # in the published models, the fifth follows a layer of each kind
MAX_ERROR_IN_ROUNDOFFS = 16


def verify_fused_model_file(
    export_directory: Path, manifest: Manifest, source: CheckpointSource, execution_config: ExecutionConfig
) -> LayerReport:
    assert manifest.decoder and manifest.decoder.model
    model = onnx.load_model_from_string(read_checked_file(export_directory, manifest.decoder.model))
    files = [
        file for stage in manifest.stages for file in (stage.weights, stage.records) if file and not stage.is_draft
    ]
    mappings = [MappedFile(export_directory, file) for file in files]
    options = create_session_options({"session.use_device_allocator_for_initializers": "1"}, 1)
    options.add_external_initializers_from_files_in_memory(
        [file.path for file in files], [mapping.data for mapping in mappings], [file.bytes for file in files]
    )
    providers = [
        (CUDA, {"use_tf32": "0"} | ({"device_id": str(execution_config.device)} if execution_config.device else {}))
    ]
    return compare_with_model(
        export_directory,
        manifest,
        lambda: Model._from_manifest(export_directory, clear_failures(manifest), execution_config, BATCH_SIZE),
        lambda: create_provider_session(CUDA, "model.onnx", model, options, providers, "use csaport.runtime.Model"),
    )


def compare_with_model(
    export_directory: Path,
    manifest: Manifest,
    open_model: Callable[[], Model],
    open_session: Callable[[], ort.InferenceSession],
) -> LayerReport:
    """The two are opened in turn, since each holds all the weights."""
    assert manifest.decoder and manifest.decoder.model
    calls = plan_calls(BATCH_SIZE, manifest.options.max_context, manifest.decoder.vocabulary)
    windows = [x for x in manifest.decoder.model.state if x.name.endswith(".window")][:COMPARED_LAYER_COUNT]
    expected = _run_model(open_model(), calls, [x.buffer for x in windows])
    actual = _run_session(open_session(), export_directory, manifest, calls)
    pairs = {x.name: (actual[x.name][-1], expected[x.buffer]) for x in windows}
    if len(manifest.layers) <= COMPARED_LAYER_COUNT:
        pairs["logits"] = actual["logits"], expected["logits"]

    limit, head = (
        MAX_ERROR_IN_ROUNDOFFS * UNIT_ROUNDOFF[manifest.options.dtype],
        manifest.index_stages()["head", len(manifest.layers) - 1],
    )
    tolerance = Tolerance.for_stage(manifest, head, manifest.max_error)._replace(token=np.inf, median=np.inf)
    result = StageVerificationResult(head, manifest.options, tolerance)
    for name, (values, expected_values) in pairs.items():
        is_filled = expected_values.any(-1)
        errors = compute_relative_errors(
            values[is_filled].astype(np.float32), expected_values[is_filled].astype(np.float64)
        )
        scenario = ScenarioResult(name, 0, SequenceRun({}, Past(0, {}), {}), ["model.onnx"], [])
        result.add(scenario, [Metric("output", "error", np.arange(len(errors)), errors)])
        if not (median := np.median(errors)) <= limit:
            result.report_fault("fused operators", f"give {name} a median error of {median:.2e}, above {limit:.2e}")
    return result.create_layer_report()


def _run_model(model: Model, calls: Iterable[ModelCall], buffer_names: list[str]) -> dict[str, Array]:
    """Return the last row's state, and each call's logits for that row."""
    logits = np.array([model.run(call.token_ids, call.lengths)[-1] for call in calls])
    state = model._store.read_state(BATCH_SIZE - 1)
    return {name: state[name].astype(np.float32) for name in buffer_names} | {"logits": logits}


def _run_session(
    session: ort.InferenceSession, export_directory: Path, manifest: Manifest, calls: list[ModelCall]
) -> dict[str, Array]:
    assert manifest.decoder and manifest.decoder.model
    positions, logits = np.cumsum([np.zeros(BATCH_SIZE, np.int64), *(call.lengths for call in calls)], 0), []
    state = {x.name: create_empty_state(manifest, x, calls, positions) for x in manifest.decoder.model.state}
    tables = NgramTables(export_directory, manifest) if manifest.decoder.ngrams else None
    dtype = DTYPES[manifest.layers[0].graphs[0].get_port("hidden_states").dtype]
    histories: list[list[int]] = [[] for _ in range(BATCH_SIZE)]
    for call, start in zip(calls, positions, strict=False):
        outputs = {f"next_{name}": np.zeros_like(values) for name, values in state.items()}
        outputs["logits"] = np.zeros((BATCH_SIZE, manifest.decoder.vocabulary), np.float32)
        inputs = {"input_ids": call.token_ids, "positions": start, "lengths": call.lengths}
        if tables:
            rows = [tables.read_rows([*x, *ids], len(x)) for x, ids in zip(histories, call.token_ids, strict=True)]
            inputs |= {name: np.stack([x[name] for x in rows]).astype(dtype) for name in rows[0]}
            histories = [[*x, *ids[:length]] for x, ids, length in zip(histories, *call[:2], strict=True)]
        BoundSession(session, inputs | state | outputs)({})
        state = {name: outputs[f"next_{name}"] for name in state}
        logits.append(outputs["logits"][-1])
    return state | {"logits": np.array(logits)}
