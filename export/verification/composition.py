"""Verifies a whole model as `Model` runs it, or as model.onnx does, from token ids to logits.

The reference follows the decoder's order by itself. At each stage it validates the outputs that the model recorded, and
continues from those. So errors do not accumulate over the layers, each stage keeps its own limits, and a near tie in a
selection, a routing or a rounding cannot fail a correct export.
"""

import copy
import math
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from ...runtime.backends.cpu.pages import trim_heap
from ...runtime.backends.ort_library import get_default_thread_count
from ...runtime.backends.providers import ExecutionConfig
from ...runtime.errors import CorruptExportError, NotFiniteError
from ...runtime.format.draft import get_window_name
from ...runtime.format.expert_weights import ExpertWeightFile
from ...runtime.format.manifest import Manifest
from ...runtime.format.mapped import read_checked_file
from ...runtime.format.report import LayerReport
from ...runtime.format.stage_files import StageFiles
from ...runtime.format.stages import Array, Stage
from ...runtime.format.wiring import get_buffer_name
from ...runtime.kernels.registry import KernelMode
from ..families.decoder_family import DraftSpec
from ..progress import create_progress_bar
from ..reference.decoder_order import DecoderEvaluator, sum_routed_experts
from ..reference.draft_order import compute_block_logits, compute_context_keys, take_window
from ..reference.results import Arrays, Past
from ..source import CheckpointSource
from ..stored_weights import StoredWeights
from .comparator import Metric, SequenceRun, compare_outputs, compute_relative_errors
from .model_file_trace import ModelFileError, trace_model_file
from .model_trace import DECODE_STEPS, DraftRun, ModelRun, StageTraces, trace_model
from .ngram_tables import read_reference_rows
from .references import create_attention_references, create_decoder_stage_references
from .scenario_runner import ScenarioResult
from .stage_result import StageVerificationResult
from .tolerances import FLOAT32_TOLERANCE, Tolerance

SCENARIO = "the whole model"
# Where a layer's experts have more weights than this, their sum is checked on a sample of the tokens.
MAX_EXPERT_WEIGHTS, SAMPLED_TOKENS = 2**28, 8
MAX_LINKED_ERROR_WITH_ROUNDING = 0.05  # a last bit can change a rounded byte, which moves the logits by about 2%


class _StageFailedError(Exception):
    """Ends the check at the first failure, since later stages would only inherit it."""


def verify_model(
    export_directory: Path, manifest: Manifest, source: CheckpointSource, execution_config: ExecutionConfig
) -> LayerReport:
    """Return the report of the first stage that fails in `Model`, or else that of the logits."""

    def run_model(traces: StageTraces) -> ModelRun:
        if manifest.decoder and manifest.decoder.model:
            read_checked_file(export_directory, manifest.decoder.model)
        return trace_model(export_directory, clear_failures(manifest), execution_config, traces)

    return _verify_run(export_directory, manifest, source, run_model, execution_config.kernels)


def verify_model_file(
    export_directory: Path, manifest: Manifest, source: CheckpointSource, execution_config: ExecutionConfig
) -> LayerReport:
    """The same for model.onnx."""

    def run_model_file(traces: StageTraces) -> ModelRun:
        assert manifest.decoder and manifest.decoder.model
        content = read_checked_file(export_directory, manifest.decoder.model)
        return trace_model_file(
            export_directory, manifest, content, execution_config.threads or get_default_thread_count(), traces
        )

    return _verify_run(export_directory, manifest, source, run_model_file, "none")


def _verify_run(
    export_directory: Path,
    manifest: Manifest,
    source: CheckpointSource,
    run: Callable[[StageTraces], ModelRun],
    kernels: KernelMode,
) -> LayerReport:
    with tempfile.TemporaryFile() as file, np.errstate(all="ignore"):
        verifier = _CompositionVerifier(export_directory, manifest, source, StageTraces(file), kernels)
        try:
            verifier.verify(run)
        except CorruptExportError as error:
            verifier.result.report_corruption(str(error))
        except NotFiniteError as error:
            verifier.result.report_overflow(str(error))
        except ModelFileError as error:
            verifier.result.report_fault("execution", str(error))
        except _StageFailedError:
            pass
    return verifier.result.create_layer_report()


class _CompositionVerifier(DecoderEvaluator):
    """`result` belongs to the stage that is being verified."""

    def __init__(
        self,
        export_directory: Path,
        manifest: Manifest,
        source: CheckpointSource,
        traces: StageTraces,
        kernels: KernelMode,
    ) -> None:
        super().__init__(source.draft.tap_layers if source.draft else ())
        self._kernels = kernels
        self._directory, self._manifest, self._source, self._traces = export_directory, manifest, source, traces
        self._stages = manifest.index_stages()
        self._specs = {(spec.kind, spec.layer): spec for spec in source.get_stage_specs(manifest.layer_indices)}
        self._head = self._stages["head", manifest.layer_indices[-1]]
        self._on_layer_done: Callable[[], object] = lambda: None
        self._begin_stage(self._head)

    def verify(self, run: Callable[[StageTraces], ModelRun]) -> None:
        layers = self._manifest.layer_indices
        with create_progress_bar(len(layers), SCENARIO, "layer") as bar:
            self._run = run(self._traces)
            trim_heap()
            self._on_layer_done = bar.update
            ngram_rows = read_reference_rows(self._source, self._run.token_ids, self._run.rows)
            head_inputs = self.compute_head_inputs(layers, self._run.token_ids, ngram_rows)
        if self._run.draft and self._source.draft:
            self._verify_draft(self._source.draft, self._run.draft)
        selected_inputs = {name: values[self._run.has_logits] for name, values in head_inputs.items()}
        self.run_stage("head", layers[-1], selected_inputs)
        self._check_linked_steps()

    def _verify_draft(self, draft: DraftSpec, draft_run: DraftRun) -> None:
        is_in_rows = np.equal.outer(list(self._run.states), self._run.rows)
        keys = compute_context_keys(self, draft, (is_in_rows * (is_in_rows.cumsum(1) - 1)).sum(0))
        windows = {layer: np.stack([take_window(draft, x[mask]) for mask in is_in_rows]) for layer, x in keys.items()}
        for layer, expected in windows.items():
            if not np.array_equal([state[get_window_name(layer)] for state in self._run.states.values()], expected):
                self.result.report_fault("draft window", f"of layer {layer} does not hold the last tokens' keys")
        self._end_stage()

        traces, self._traces, self._on_layer_done = self._traces, draft_run.traces, lambda: None
        logits = compute_block_logits(self, draft, windows, is_in_rows.sum(1), draft_run.token_ids[:, 0])
        biases = self.run_stage("draft_markov", draft.layers[-1], {"token_ids": draft_run.token_ids[:, :-1].T.ravel()})
        logits = logits + biases["output"].reshape(draft.block_size, len(logits), -1).swapaxes(0, 1)
        if not np.array_equal(logits, draft_run.logits):
            self.result.report_fault("draft logits", "are not the sum of the head's and the Markov head's")
        if not np.array_equal(logits.argmax(-1), draft_run.token_ids[:, 1:]):
            self.result.report_fault("draft tokens", "are not those with the largest logits")
        self._end_stage()
        self._traces = traces

    def _begin_stage(self, stage: Stage) -> None:
        kernels = self._kernels if (stage.kind, stage.layer) in self._traces.kernel_stages else "none"
        tolerance = Tolerance.for_stage(self._manifest, stage, self._manifest.max_error, kernels)
        # The stage's own scenarios limit these two statistics, on a larger sample.
        self.result = StageVerificationResult(stage, self._manifest.options, tolerance._replace(kept=None, loss=None))
        self.result.integer_score_paths = {graph.path for graph in stage.all_graphs if stage.integer_products}

    def _end_stage(self) -> None:
        if not self.result.create_layer_report()["passed"]:
            raise _StageFailedError

    def _read_trace(self, stage: Stage, token_count: int, row: int = 0) -> tuple[dict[str, Array], list[str]]:
        graph_paths = self._traces.get_graph_paths(stage, row)
        if len(graph_paths) != token_count:
            self.result.report_fault("order", f"{stage.kind} ran on {len(graph_paths)} tokens, not {token_count}")
            raise _StageFailedError
        return self._traces.read(stage, row), graph_paths

    def run_stage(self, kind: str, layer: int, inputs: Arrays) -> Arrays:
        self._begin_stage(stage := self._stages[kind, layer])
        outputs, graph_paths = self._read_trace(stage, len(next(iter(inputs.values()))))
        if stage is self._head:
            outputs["output"] = self._run.logits
        arrays = StoredWeights(StageFiles(self._directory, stage)).arrays
        reference, _ = create_decoder_stage_references(self._source, self._specs[kind, layer], stage, arrays)
        run = SequenceRun(inputs, Past(0, {}), outputs)
        self.result.add(
            ScenarioResult(SCENARIO, 0, run, graph_paths, []), compare_outputs(reference, run, self.result.tolerance)
        )
        self._end_stage()
        return outputs

    def run_attention(self, layer: int, hidden_states: Array) -> Array:
        self._begin_stage(stage := self._manifest.find_layer(layer, 0))
        files, output = StageFiles(self._directory, stage), np.zeros(hidden_states.shape, np.float32)
        (reference, _), mismatched_names = create_attention_references(self._source, self._manifest.options, files)
        self.result.report_mismatched_weights(mismatched_names)
        buffer_names = {pair.input: stage.bindings[pair.input] for pair in stage.graphs[0].state}
        for row, state in self._run.states.items():
            is_in_row = self._run.rows == row
            outputs, graph_paths = self._read_trace(stage, int(is_in_row.sum()), row)
            outputs |= {port: state[name] for port, name in buffer_names.items()}
            inputs, past = (
                {"hidden_states": hidden_states[is_in_row]},
                Past(0, self._manifest.create_empty_state(stage)),
            )
            for port, producer_layer in self._source.get_producer_layers(layer).items():
                producer = self._manifest.find_layer(producer_layer, 0)
                if (name := get_buffer_name(producer, port)) in state:
                    past = past._replace(state={**past.state, port: state[name].astype(np.float32)})
                else:
                    inputs[port] = self._traces.read(producer, row)[port]
            run = SequenceRun(inputs, past, outputs)
            metrics = compare_outputs(reference, run, self.result.tolerance)
            self.result.add(ScenarioResult(SCENARIO, row, run, graph_paths, []), metrics)
            output[is_in_row] = outputs["output"]
        self._end_stage()
        return output

    def add_routed_experts(self, layer: int, shared_output: Array, router_outputs: Arrays) -> Array:
        """Validate and return the sum that the next stage received. The head receives only some tokens."""
        self._begin_stage(stage := self._stages["experts", layer])
        keys = ("head", layer), ("engram", layer + 1), ("attention_input", layer + 1)
        consumer, port = next(self._stages[key] for key in keys if key in self._stages), "y"
        if (
            consumer is self._head
            and self._run.draft
            and (draft := self._source.draft)
            and layer + 1 in draft.tap_layers
        ):
            consumer, port = self._stages["draft_input", layer + 1], f"y_{draft.tap_layers.index(layer + 1)}"
        tokens = np.flatnonzero(self._run.has_logits) if consumer is self._head else np.arange(len(shared_output))
        output = np.zeros(shared_output.shape, np.float32)
        output[tokens] = self._read_trace(consumer, len(tokens))[0][port]

        spec, expert_file = self._specs["experts", layer], ExpertWeightFile(self._directory, stage)
        if spec.expert_count * sum(map(math.prod, spec.config.get_tensor_shapes().values())) > MAX_EXPERT_WEIGHTS:
            tokens = np.unique([*tokens[:: -(-2 * len(tokens) // SAMPLED_TOKENS)], *tokens[-SAMPLED_TOKENS // 2 :]])

        def run_expert(expert_index: int, hidden_states: Array) -> Array:
            expert_file.release_pages()
            reference, _ = create_decoder_stage_references(
                self._source, spec, stage, expert_file.get_expert_weights(expert_index), expert_index
            )
            return reference({"hidden_states": hidden_states}, Past(0, {}), {})["output"].values

        routed_sum = sum_routed_experts({name: values[tokens] for name, values in router_outputs.items()}, run_expert)
        # The error is relative to the routed sum too, which the shared expert's output may cancel.
        errors = compute_relative_errors(
            output[tokens], shared_output[tokens] + routed_sum, np.linalg.norm(routed_sum, axis=1)
        )
        scenario_result = ScenarioResult(
            SCENARIO, 0, SequenceRun({}, Past(0, {}), {}), [Path(stage.graphs[0].path).parent.as_posix()], []
        )
        self.result.add(scenario_result, [Metric("output", "error", tokens, errors)])
        self._end_stage()
        self._on_layer_done()
        return output

    def _check_linked_steps(self) -> None:
        """A linked step has no trace to continue from, so a near tie may change it. The worst steps are excluded."""
        options, errors = self._manifest.options, np.sort(self._run.linked_step_errors)
        if len(errors) < DECODE_STEPS:
            return
        has_rounding = (options.weights, options.rounding) != ("float", "none")
        error, limit = (
            (np.median(errors), MAX_LINKED_ERROR_WITH_ROUNDING) if has_rounding else (errors[-2], FLOAT32_TOLERANCE)
        )
        if not error <= limit:
            self.result.report_fault("linked decode step", f"differs from the stages by {error:.2e}, above {limit:.2e}")


def clear_failures(manifest: Manifest) -> Manifest:
    """Return a copy without recorded failures, for which `Model` would refuse the export."""
    manifest = copy.deepcopy(manifest)
    manifest.verification = None
    for engine in (graph.engine for stage in manifest.stages for graph in stage.graphs if graph.engine):
        engine.verified = None
    return manifest
