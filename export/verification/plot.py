"""Plots a verification: error against position, and the entries that each token selected."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ...runtime.format.files import write_atomically
from ..text import format_layer_name
from .stage_result import ErrorTrace, StageVerificationResult

MAX_PLOTTED_LAYERS = 8
_MAX_HISTOGRAM_BINS = 512


def plot_verification(stage_results: Sequence[StageVerificationResult], shard_count: int, path: Path) -> None:
    """Save a plot of up to `MAX_PLOTTED_LAYERS` layers to `path`, preferring failed ones, then the largest errors."""
    ranked = sorted(stage_results, key=lambda result: (not result.failure, -max(t.errors.max() for t in result.traces)))
    plotted = [result for result in stage_results if any(result is other for other in ranked[:MAX_PLOTTED_LAYERS])]
    top_k_flags = [any(trace.selected is not None for trace in result.traces) for result in plotted]
    figure = Figure(figsize=(12 if any(top_k_flags) else 8, 0.3 + 3.5 * len(plotted)), layout="constrained")
    grid = figure.add_gridspec(len(plotted), 2)
    if len(plotted) < len(stage_results):
        figure.suptitle(f"The {len(plotted)} worst of {len(stage_results)} layers")
    for row, (result, has_top_k) in enumerate(zip(plotted, top_k_flags, strict=True)):
        name = format_layer_name(result.stage.layer, result.stage.kind, result.stage.shard, shard_count)
        _plot_errors(figure.add_subplot(grid[row, 0] if has_top_k else grid[row, :]), result, name)
        if has_top_k:
            _plot_selection(figure.add_subplot(grid[row, 1]), result, name)
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path, format=path.suffix[1:].lower(), dpi=110)


def _plot_errors(axes: Axes, result: StageVerificationResult, name: str) -> None:
    tolerance, min_error = result.tolerance, result.tolerance.median / 1e4
    traces_by_label: dict[str, list[ErrorTrace]] = {}
    for trace in result.traces:
        traces_by_label.setdefault(
            "filled state" if trace.scenario.startswith("filled") else trace.scenario, []
        ).append(trace)
    for label, traces in traces_by_label.items():
        positions, errors = np.concatenate([t.positions for t in traces]), np.concatenate([t.errors for t in traces])
        axes.plot(positions, np.clip(errors, min_error, 10), ".", markersize=4, alpha=0.7, label=label)
    positions, errors = result.get_metric_values("output", "own error")
    if len(errors):
        style: dict[str, Any] = {"markersize": 3, "markeredgewidth": 0.6, "color": "tab:purple", "zorder": 1}
        axes.plot(positions, np.clip(errors, min_error, 10), "x", label="end-to-end (reference top-k)", **style)
    median = np.clip(np.median(result.get_metric_values("output", "error")[1]), min_error, 10)
    axes.axhline(tolerance.token, color="tab:red", linestyle="--", linewidth=1, label="limit for a token")
    axes.axhline(tolerance.median, color="tab:red", linestyle=":", linewidth=1, label="limit for the median")
    axes.axhline(median, color="black", linewidth=1, label="median")
    if len(traces_by_label) > 1:
        axes.set_xscale("symlog", linthresh=100)
    status = f"FAILED at stage '{result.failure['stage']}'" if result.failure else "passed"
    axes.set(yscale="log", xlabel="position", ylabel="relative error of the output", title=f"{name}: {status}")
    axes.set_xlim(left=0)
    axes.legend(fontsize=7, ncols=4, loc="upper center", bbox_to_anchor=(0.5, -0.2))


def _plot_selection(axes: Axes, result: StageVerificationResult, name: str) -> None:
    """Plot the first scenario in which top-k discards entries, since single entries are still visible at its scale."""
    traces = [trace for trace in result.traces if trace.selected is not None]
    sparse_traces = [t for t in traces if t.selected is not None and t.selected.max() >= t.selected.shape[1]]
    first_trace = (sparse_traces or traces)[0]
    scenario_traces = [t for t in traces if (t.scenario, t.row) == (first_trace.scenario, first_trace.row)]
    positions = np.concatenate([t.positions for t in scenario_traces])
    selected = np.concatenate([t.selected for t in scenario_traces])
    tokens, slots = np.nonzero(selected >= 0)
    entry_count = max(int(selected.max()) + 1, 1)
    extent = ((-0.5, entry_count - 0.5), (positions.min() - 0.5, positions.max() + 0.5))
    bins = (min(entry_count, _MAX_HISTOGRAM_BINS), min(len(positions), _MAX_HISTOGRAM_BINS))
    axes.hist2d(selected[tokens, slots], positions[tokens], bins=bins, range=extent, cmap="Blues", vmin=0)
    axes.invert_yaxis()
    axes.set(xlabel="compressed entry", ylabel="position", title=f"{name}: selected entries, {first_trace.scenario}")
