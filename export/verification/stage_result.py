"""Accumulates one stage's metrics, checks them against its tolerance, and creates its report."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, cast

import numpy as np

from ...runtime.format.options import Options
from ...runtime.format.report import Failure, LayerReport
from ...runtime.format.stages import Array, Stage
from .comparator import Metric
from .scenario_runner import ScenarioResult
from .tolerances import Tolerance

_CORRUPTION_REMEDIATION = "Copy the export directory again from its origin, or export it again"
_BUG_REMEDIATION = (
    "The graph or its execution by the provider is incorrect. Export again; if that fails, report it to csaport"
)
_QUANTIZATION_REMEDIATION = (
    "The graphs are correct, but the int8 quantization error is too large: raise --max-error, "
    "or export without --weights int8"
)


class ErrorTrace(NamedTuple):
    """The output errors and top-k indices of one scenario on one batch row, for plots."""

    scenario: str
    row: int
    positions: Array
    errors: Array
    selected: Array | None


class StageVerificationResult:
    def __init__(self, stage: Stage, options: Options, tolerance: Tolerance) -> None:
        self.stage, self.tolerance, self._options = stage, tolerance, options
        self.integer_score_paths: set[str] = set()  # paths of the graphs that compute top-k scores in integers
        self.traces: list[ErrorTrace] = []
        self.failure: Failure | None = None
        self._metrics: list[Metric] = []
        self._executed_paths: set[str] = set()
        self._scored_paths: set[str] = set()

    @property
    def executed_graph_count(self) -> int:
        return len(self._executed_paths)

    def add(self, scenario_result: ScenarioResult, metrics: Iterable[Metric]) -> None:
        self._executed_paths.update(scenario_result.graph_paths)
        for check_name, kind, positions, values in (*metrics, *scenario_result.metrics):
            values = np.where(np.isnan(values), np.inf, values)
            self._metrics.append(Metric(check_name, kind, positions, values))
            if (check_name, kind) == ("output", "error"):
                self.traces.append(
                    ErrorTrace(
                        scenario_result.scenario,
                        scenario_result.row,
                        positions,
                        values,
                        scenario_result.run.results.get("selected"),
                    )
                )
            if kind == "shortfall":
                self._scored_paths.update(map(scenario_result.get_graph_path, positions))
            limits = self._compute_limits(scenario_result, check_name, kind, positions)
            if (values > limits).any():
                first_index = int(np.argmax(values > limits))
                message = f"has {kind} {values[first_index]:.2e}, above {limits[first_index]:.2e}"
                if kind == "fault":
                    message = "is invalid"
                if np.isinf(values[first_index]):
                    message = "is not finite: an overflow, or a NaN from the padding"
                location: dict[str, Any] = {
                    "row": scenario_result.row,
                    "scenario": scenario_result.scenario,
                    "graph": scenario_result.get_graph_path(positions[first_index]),
                }
                remediation = _BUG_REMEDIATION if kind == "fault" else self._suggest_dtype()
                self._record_failure(check_name, message, remediation, position=int(positions[first_index]), **location)

    def _compute_limits(self, scenario_result: ScenarioResult, check_name: str, kind: str, positions: Array) -> Array:
        tolerance = self.tolerance
        if kind == "shortfall":
            has_integer_scores = [
                scenario_result.get_graph_path(position) in self.integer_score_paths for position in positions
            ]
            return np.where(has_integer_scores, tolerance.integer_shortfall or 0, tolerance.shortfall)
        error_limit = tolerance.token if check_name == "output" else tolerance.rounding
        return np.full(len(positions), {"error": error_limit, "excess": tolerance.inputs, "fault": 0}.get(kind, np.inf))

    def report_mismatched_weights(self, names: Iterable[str]) -> None:
        suffix = ", quantized to int8" if self._options.weights == "int8" else ""
        for name in names:
            self._record_failure("weights", f"{name} does not match the checkpoint{suffix}", _BUG_REMEDIATION)

    def add_kernel_result(self, kernel_result: StageVerificationResult) -> None:
        """Record the failure, if any, of the kernel that replaces this stage's graphs."""
        if (failure := kernel_result.create_layer_report()["failure"]) and not self.create_layer_report()["failure"]:
            self.failure = failure | {"stage": f"kernel {failure['stage']}"}

    def report_fault(self, check_name: str, message: str) -> None:
        self._record_failure(check_name, message, _BUG_REMEDIATION)

    def report_overflow(self, message: str) -> None:
        self._record_failure("output", message, self._suggest_dtype())

    def report_corruption(self, message: str) -> None:
        """Record a corrupted file. Its remediation replaces that of any earlier numerical failure."""
        self._record_failure("files", message, _CORRUPTION_REMEDIATION)
        assert self.failure
        if self.failure["stage"] != "files":
            self.failure["cure"] = f"{message}. {_CORRUPTION_REMEDIATION}"

    def require_coverage(self, has_top_k_by_path: Mapping[str, bool]) -> None:
        """Record a failure unless each graph in `has_top_k_by_path` ran and had its top-k, if any, scored."""
        for path, has_top_k in has_top_k_by_path.items():
            if path not in self._executed_paths:
                self._record_failure("coverage", f"{path} never ran", "Report it to csaport")
            elif has_top_k and path not in self._scored_paths:
                self._record_failure("coverage", f"no selection of {path} was scored", "Report it to csaport")

    def get_metric_values(self, check_name: str, kind: str) -> tuple[Array, Array]:
        """Return the positions and values of all metrics of this `check_name` and `kind`."""
        matches = [metric for metric in self._metrics if (metric.check_name, metric.kind) == (check_name, kind)]
        return np.concatenate([[], *(m.positions for m in matches)]), np.concatenate([[], *(m.values for m in matches)])

    def create_layer_report(self) -> LayerReport:
        positions, errors = self.get_metric_values("output", "error")
        score_gaps, recalls = (self.get_metric_values("selection", kind)[1] for kind in ("shortfall", "kept"))
        quantization_errors = self.get_metric_values("output", "loss")[1]
        end_to_end_errors = quantization_errors if len(quantization_errors) else errors
        if len(recalls):
            end_to_end_errors = self.get_metric_values("output", "own error")[1]
        if len(errors) and (median := np.median(errors)) > self.tolerance.median:
            message = f"has median error {median:.2e}, above {self.tolerance.median:.2e}"
            self._record_failure("output", message, self._suggest_dtype(), position=int(positions[errors.argmax()]))
        if len(recalls) and self.tolerance.kept and recalls.mean() < self.tolerance.kept:
            message = f"has top-k recall {recalls.mean():.1%}, below {self.tolerance.kept:.0%}"
            self._record_failure("selection", message, self._suggest_dtype())
        if (
            len(quantization_errors)
            and self.tolerance.loss
            and (quantization_error := np.median(quantization_errors)) > self.tolerance.loss
        ):
            message = f"is {quantization_error:.2%} for the median token, above {self.tolerance.loss:.2%}"
            self._record_failure("loss", message, _QUANTIZATION_REMEDIATION)
        return {
            "layer": self.stage.layer,
            "shard": self.stage.shard,
            "kind": self.stage.kind,
            "passed": self.failure is None,
            "graphs": self.executed_graph_count,
            "tokens": len(errors),
            "last_position": int(positions.max(initial=0)),
            "max_error": _compute_statistic(np.max, errors),
            "median_error": _compute_statistic(np.median, errors),
            "max_loss": _compute_statistic(np.max, quantization_errors),
            "median_loss": _compute_statistic(np.median, quantization_errors),
            "own_max_error": _compute_statistic(np.max, end_to_end_errors),
            "own_median_error": _compute_statistic(np.median, end_to_end_errors),
            "selections_scored": len(recalls),
            "selection_kept": _compute_statistic(np.mean, recalls),
            "selection_shortfall": _compute_statistic(np.max, score_gaps),
            "failure": self.failure,
        }

    def _record_failure(self, check_name: str, message: str, remediation: str, **location: Any) -> None:
        """Record a failure unless one is already recorded, since errors propagate to later checks."""
        self.failure = self.failure or cast(
            Failure, {"stage": check_name, "problem": message, "cure": remediation, **location}
        )

    def _suggest_dtype(self) -> str:
        alternatives = {"fp16": "bf16 (for range) or fp32", "bf16": "fp16 (for precision) or fp32"}
        if self._options.dtype not in alternatives:
            return _BUG_REMEDIATION
        return f"Try --dtype {alternatives[self._options.dtype]}. csaport verify --plot shows the error by position"


def _compute_statistic(statistic: Callable[[Array], Any], values: Array) -> float | None:
    """Return `statistic(values)`, or None if `values` is empty or the result is not finite (invalid in JSON)."""
    return float(statistic(values)) if len(values) and np.isfinite(statistic(values)) else None
