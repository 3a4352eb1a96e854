"""Runs an export's saved files against the float64 reference."""

import logging
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import cast

import numpy as np
import onnx

from ...runtime.backends.gpu.cuda import CUDA
from ...runtime.backends.ort_library import CPU
from ...runtime.backends.providers import ExecutionConfig, open_backend
from ...runtime.errors import CheckError, CorruptExportError
from ...runtime.format.manifest import Manifest
from ...runtime.format.report import COMPOSED_REPORTS, LayerReport, Report
from ...runtime.format.stage_files import StageFiles
from ...runtime.format.stages import Array, Stage
from ...runtime.kernels.registry import KernelMode
from ...runtime.steps.loading import open_runners
from ...runtime.steps.runner import StageRunner
from ..progress import create_progress_bar
from ..reports import format_failures
from ..source import CheckpointSource
from ..text import format_layer_name
from .comparator import compare_outputs
from .composition import verify_model, verify_model_file
from .expert_scenarios import generate_expert_scenarios
from .fused_model_file import verify_fused_model_file
from .ngram_tables import find_mismatched_tables
from .references import References, create_stage_references, find_mismatched_weights, find_stage_spec
from .scenario_runner import ScenarioResult, ScenarioRunner, run_stateless_cases
from .scenarios import create_stateless_scenario, generate_standard_scenarios, generate_user_scenarios
from .shared_inputs import CrossLayerScenario, generate_shared_inputs
from .stage_result import StageVerificationResult
from .tolerances import Tolerance

log = logging.getLogger("csaport")


class VerificationError(CheckError):
    """`report` is what `verify` would have returned."""

    def __init__(self, report: Report) -> None:
        super().__init__(f"verification failed: {format_failures(report)}")
        self.report = report


class Verifier:
    def __init__(
        self,
        export_directory: Path,
        manifest: Manifest,
        source: CheckpointSource,
        max_error: float,
        execution_config: ExecutionConfig,
    ) -> None:
        self._export_directory = export_directory
        self._manifest = manifest
        self._source = source
        self._execution_config = execution_config
        self._max_error, self._method = max_error, execution_config.provider
        self._has_kernels = False
        self._layer_reports: list[LayerReport] = []
        self._composed_reports: dict[str, LayerReport] = {}
        self._cross_layer_scenario = CrossLayerScenario(source, manifest)

    def verify_stage(self, stage: Stage, user_inputs: Array | None = None) -> StageVerificationResult:
        start_time, options = time.monotonic(), self._manifest.options
        stage_result = self._create_stage_result(stage, "none")
        name = format_layer_name(stage.layer, stage.kind, stage.shard, options.shards)
        try:
            files = StageFiles(self._export_directory, stage)
            runner = self._open_runner(files, "none")
            self._method, has_top_k_by_path = runner.backend.method, {}
            for graph in runner.stage.all_graphs:
                model = files.load_onnx_model(graph)
                has_top_k_by_path[graph.path] = _has_top_k(model) and not self._routes_to_all_experts(stage)
                stage_result.integer_score_paths |= {graph.path} if _has_integer_scores(model) else set()
            kernel_results = self._open_kernels(files)
            self._compare_stage(runner, {runner: stage_result} | kernel_results, user_inputs, name)
            for kernel_result in kernel_results.values():
                stage_result.add_kernel_result(kernel_result)
            files.verify_checksums()  # after the numerical checks, which locate corruption but miss small changes
            if user_inputs is None:
                stage_result.require_coverage(has_top_k_by_path)
        except CorruptExportError as error:
            stage_result.report_corruption(str(error))
        self._layer_reports.append(stage_result.create_layer_report())
        log.info(
            "%s: %s in %.1f s", name, "FAILED" if stage_result.failure else "verified", time.monotonic() - start_time
        )
        return stage_result

    def _create_stage_result(self, stage: Stage, kernels: KernelMode) -> StageVerificationResult:
        tolerance = Tolerance.for_stage(self._manifest, stage, self._max_error, kernels)
        return StageVerificationResult(stage, self._manifest.options, tolerance)

    def _open_runner(self, files: StageFiles, kernels: KernelMode) -> StageRunner:
        """A `Model` runs its decoder stages with `low_memory`."""
        execution_config = replace(self._execution_config, low_memory=not files.stage.is_attention, kernels=kernels)
        (runner,) = open_runners(open_backend([files], self._manifest, execution_config), self._manifest)
        return runner

    def _open_kernels(self, files: StageFiles) -> dict[StageRunner, StageVerificationResult]:
        """Return a runner and an empty result for each distinct mode of the stage's kernel, if that runs here."""
        if not files.stage.kernel or not (runner := self._open_runner(files, "exact")).backend.has_kernel(0):
            return {}
        # On a CPU, an export for a GPU has only a kernel for single experts, which changes nothing between stages.
        self._has_kernels |= runner.backend.on_device or self._manifest.options.tune == "cpu"
        results = {runner: self._create_stage_result(files.stage, "exact")}
        if files.stage.records and self._manifest.options.weights == "int8":
            results[self._open_runner(files, "fast")] = self._create_stage_result(files.stage, "fast")
        return results

    def check_composition(self) -> None:
        """Verify the composed model, stopping at the first failure."""
        manifest, checks = self._manifest, {"model": verify_model}
        if self._has_kernels:
            checks["kernels"] = verify_model
        is_for_cpu = (manifest.options.dtype, manifest.options.tune) == ("fp32", "cpu")
        if (
            manifest.decoder
            and manifest.decoder.model
            and is_for_cpu
            and self._execution_config.provider in ("cpu", CPU)
        ):
            checks["model_onnx"] = verify_model_file
        elif manifest.options.fuses_operators and self._execution_config.provider in ("cuda", CUDA):
            checks["model_onnx"] = verify_fused_model_file
        for key, verify_run in checks.items():
            if self.create_report()["passed"]:
                start_time = time.monotonic()
                execution_config = replace(self._execution_config, kernels="exact" if key == "kernels" else "none")
                self._composed_reports[key] = result = verify_run(
                    self._export_directory, manifest, self._source, execution_config
                )
                outcome = "verified" if result["passed"] else "FAILED"
                log.info("%s: %s in %.1f s", COMPOSED_REPORTS[key], outcome, time.monotonic() - start_time)

    def _routes_to_all_experts(self, stage: Stage) -> bool:
        """Return whether `stage` has a router whose top-k keeps every expert, and so has no ranking to score."""
        routing = find_stage_spec(self._source, stage).config.routing if stage.kind == "expert_input" else None
        return routing is not None and routing.top_k == routing.experts

    def _compare_stage(
        self,
        graph_runner: StageRunner,
        results: Mapping[StageRunner, StageVerificationResult],
        user_inputs: Array | None,
        name: str,
    ) -> None:
        """Compare each runner's scenarios with the references, whose weights are released on return."""
        files, graph_result = graph_runner.files, results[graph_runner]
        stage = files.stage
        if stage.records:  # each sampled expert has its own references
            references, mismatched_names = None, find_mismatched_weights(self._source, files)
        else:
            references, mismatched_names = create_stage_references(self._source, self._manifest.options, files)
        if stage.kind == "engram":
            mismatched_names += find_mismatched_tables(
                self._export_directory, self._manifest, self._source, stage.layer
            )
        graph_count = len(graph_runner.stage.all_graphs)
        total, unit = (graph_count, "graph") if user_inputs is None else (user_inputs.shape[1], "token")
        with create_progress_bar(total, name, unit) as bar, np.errstate(all="ignore"):  # NaNs become failures
            for runner, result in results.items():
                for scenario_result, (reference, original) in self._run_stage(runner, references, user_inputs):
                    original = original if result is graph_result else None  # a kernel has the same weights
                    result.add(
                        scenario_result, compare_outputs(reference, scenario_result.run, result.tolerance, original)
                    )
                    progress = graph_result.executed_graph_count if user_inputs is None else scenario_result.end
                    bar.update(progress - bar.n)
        graph_result.report_mismatched_weights(mismatched_names)  # last, since a numerical failure has a location

    def _run_stage(
        self, runner: StageRunner, references: References | None, user_inputs: Array | None
    ) -> Iterator[tuple[ScenarioResult, References]]:
        stage, rng = runner.stage, np.random.default_rng(runner.stage.layer)
        scenario_runner = ScenarioRunner(runner, rng, generate_shared_inputs(self._source, self._manifest, stage, rng))
        if references:
            yield from ((x, references) for x in self._run_scenarios(runner, scenario_runner, rng, user_inputs))
        else:
            for scenario, expert_references in generate_expert_scenarios(self._source, runner.files, stage, rng):
                yield from ((x, expert_references) for x in scenario_runner.run(scenario))

    def _run_scenarios(
        self, runner: StageRunner, scenario_runner: ScenarioRunner, rng: np.random.Generator, user_inputs: Array | None
    ) -> Iterator[ScenarioResult]:
        stage, source = runner.stage, self._source
        if not stage.has_token_inputs:
            shapes = {value.name: value.shape for value in stage.graphs[0].inputs}
            cases = source.family.generate_cases(source.layers[stage.layer], shapes, rng)
            yield from run_stateless_cases(runner, stage.graphs[0], cases)
        elif not stage.is_attention:
            assert source.decoder
            generate_inputs = partial(source.decoder.generate_inputs, find_stage_spec(source, stage), rng=rng)
            scenario = create_stateless_scenario("random tokens", stage.graphs, generate_inputs, {})
            (result,) = scenario_runner.run(scenario)
            runner.files.release_pages()  # the reference is about to read the checkpoint's copy
            yield result
        elif user_inputs is not None:
            for scenario in generate_user_scenarios(stage, user_inputs):
                yield from scenario_runner.run(scenario)
        else:
            for scenario in generate_standard_scenarios(stage, stage.batch_size, rng):
                yield from scenario_runner.run(scenario)
            if self._cross_layer_scenario.is_applicable:
                yield from self._cross_layer_scenario.run_stage(stage, scenario_runner)

    def create_report(self) -> Report:
        report: dict[str, object] = {
            "passed": bool(self._layer_reports)
            and all(x["passed"] for x in (*self._layer_reports, *self._composed_reports.values())),
            "provider": self._execution_config.provider,
            "method": self._method,
            "shards": self._manifest.options.shards,
            "tolerance": Tolerance.for_stage(self._manifest, self._manifest.stages[0], self._max_error)._asdict(),
            "layers": self._layer_reports,
        }
        return cast(Report, report | self._composed_reports)

    def raise_if_failed(self) -> None:
        if not (report := self.create_report())["passed"]:
            raise VerificationError(report)


def _has_top_k(model: onnx.ModelProto) -> bool:
    return any(node.op_type == "TopK" for node in model.graph.node)


def _has_integer_scores(model: onnx.ModelProto) -> bool:
    """Return whether `model` computes top-k scores in integers. Any other MatMulInteger has an initializer operand."""
    initializer_names = {tensor.name for tensor in model.graph.initializer}
    return any(node.op_type == "MatMulInteger" and node.input[1] not in initializer_names for node in model.graph.node)
