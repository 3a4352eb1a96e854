"""Formats the commands' results as text."""

from collections.abc import Iterator, Mapping
from typing import Any

from ..runtime.format.report import COMPOSED_REPORTS
from .text import format_layer_name, format_size, format_table

Report = Mapping[str, Any]

DECODER_KINDS = ("embedding", "engram", "attention_input", "expert_input", "shared_expert", "experts", "head")


def format_failures(report: Report) -> str:
    lines, composed = [], [(name, report[key]) for key, name in COMPOSED_REPORTS.items() if key in report]
    for name, layer in (*((None, layer) for layer in report["layers"]), *composed):
        if failure := layer["failure"]:
            location = [format_layer_name(layer["layer"], layer["kind"], layer["shard"], report["shards"])]
            if name:  # the report names no stage if the model did not run
                location = [name, *(location if layer["tokens"] else ())]
            location += [f"{key} {failure[key]}" for key in ("position", "row") if key in failure]
            context = f" ({failure['graph']}, scenario '{failure['scenario']}')" if "graph" in failure else ""
            lines.append(f"{', '.join(location)}, stage '{failure['stage']}': {failure['problem']}{context}")
            lines += [f"  {failure['cure']}."] if failure["cure"] else []
    if (text := report.get("text")) and not text["passed"]:
        lines += [
            f"the text's mean KL divergence is {text['kl_divergence']:.2e}, above {text['kl_divergence_limit']:.2e}",
            "  Export with a wider --dtype, and without --weights int8 or --rounding. If that fails too, report it.",
        ]
    return "\n".join(lines)


def format_verification(report: Report | None) -> str:
    if report is None:
        return "Not verified: run csaport verify."
    tolerance = report["tolerance"]
    columns = {"max error": "max_error", "median": "median_error", "top-k recall": "selection_kept"}
    notes = [
        f"Limits on relative error, given the graph's top-k indices: {tolerance['token']:.1e} for a token, "
        f"{tolerance['median']:.1e} for the median."
    ]
    if quantization_limit := tolerance.get("loss"):
        columns["median quantization error"] = "median_loss"
        notes.append(
            "Those errors are against the int8 weights. "
            f"The quantization error is against the original weights: limit {quantization_limit:.2%}."
        )
    columns |= {"e2e max": "own_max_error", "e2e median": "own_median_error"}
    notes.append("End-to-end (e2e) errors use the reference's top-k indices, where top-k discards. They have no limit.")
    rows = [["", "graphs", "tokens", "last position", *columns, ""]]
    for name, layer in _select_report_rows(report):
        rows.append(
            [
                name,
                *(layer[key] for key in ("graphs", "tokens", "last_position")),
                *(_format_number(layer[key], ".1e" if key.endswith("error") else ".2%") for key in columns.values()),
                "passed" if layer["passed"] else "FAILED",
            ]
        )
    headline = f"Verification {'passed' if report['passed'] else 'FAILED'}: {report['method']}, against float64."
    lines = [headline, format_table(rows, "  "), *(f"  {note}" for note in notes)]
    if text := report.get("text"):
        lines += [
            f"On {text['tokens']} tokens of the text: perplexity {text['perplexity']:.3f}, "
            f"and the reference's {text['reference_perplexity']:.3f}.",
            f"  KL divergence {text['kl_divergence']:.1e}, at most {text['max_kl_divergence']:.1e} for a token. "
            f"The limit on the mean is {text['kl_divergence_limit']:.1e}. "
            f"Top-1 agreement is {text['top_1_agreement']:.2%}.",
        ]
    return "\n".join(lines)


def _select_report_rows(report: Report) -> Iterator[tuple[str, Report]]:
    """Yield the name and report of each table row. Passing decoder stages are represented by each kind's worst."""
    worst_by_kind: dict[str, Report] = {}
    for layer in report["layers"]:
        if layer["kind"] not in DECODER_KINDS or not layer["passed"]:
            yield format_layer_name(layer["layer"], layer["kind"], layer["shard"], report["shards"]), layer
        elif layer["max_error"] >= worst_by_kind.get(layer["kind"], layer)["max_error"]:
            worst_by_kind[layer["kind"]] = layer
    for kind in filter(worst_by_kind.get, DECODER_KINDS):
        count = sum(layer["kind"] == kind and layer["passed"] for layer in report["layers"])
        yield kind + f", the worst of {count}" * (count > 1), {**worst_by_kind[kind], "last_position": "-"}
    yield from (
        (name, {**report[key], "last_position": "-"}) for key, name in COMPOSED_REPORTS.items() if key in report
    )


def _format_number(value: float | None, format_spec: str) -> str:
    return "-" if value is None else format(value, format_spec)


def format_build(report: Report) -> str:
    engines = report["engines"]
    rows = [["engine", "size", "scratch", "seconds"]]
    for engine in engines:
        scratch = "-" if engine["scratch_bytes"] is None else format_size(engine["scratch_bytes"])
        rows.append([engine["path"], format_size(engine["bytes"]), scratch, f"{engine['seconds']:.1f}"])
    total_size = format_size(sum(engine["bytes"] for engine in engines))
    summary = (
        f"Built {len(engines)} engines, {total_size}, "
        f"with {report['backend']} {report['version']} for {report['target']}."
    )
    if report["verification"]:
        return f"{format_table(rows, '  ')}\n{summary}\n{format_verification(report['verification'])}"
    return (
        f"{format_table(rows, '  ')}\n{summary}\nThey were built but not run: {report['not_run']}.\n"
        "On the target GPU, check their numbers with csaport verify --provider tensorrt."
    )


def format_generation(report: Report) -> str:
    rates = (
        f"{report[f'{phase}_tokens']} {phase} tokens, "
        f"{report[f'{phase}_tokens'] / report[f'{phase}_seconds']:.1f} tokens/s"
        for phase in ("prompt", "new")
    )
    return "; ".join(rates) + (". It stopped at the export's capacity." if report["at_capacity"] else ".")


def format_benchmark(report: Report) -> str:
    lines = [f"{report['method']}, {report['threads'] or 'default'} threads, batch {report['batch_size']}"]
    for layer in report["layers"]:
        rows = [["step", "context", "tokens", "ms", "tokens/s", "roofline ms", "graph"]]
        for step in layer["steps"]:
            roofline = "-" if step["floor_ms"] is None else f"{step['floor_ms']:.2f}"
            speed = (f"{step['ms']:.2f}", f"{step['tokens_per_second']:.0f}")
            rows.append([step["step"], step["context"], step["tokens"], *speed, roofline, step["graph"]])
        name = format_layer_name(layer["layer"], layer["kind"], layer["shard"], report["shards"])
        lines += ["", f"{name}: peak memory {format_size(layer['peak_memory_bytes'])}", format_table(rows, "  ")]
        for step, fractions in layer["operators"].items():
            breakdown = ", ".join(
                f"{operator} {fraction:.0%}" for operator, fraction in fractions.items() if fraction >= 0.01
            )
            lines.append(f"  {step} by operator: {breakdown}")
    if report["model"]:
        rows = [["step", "context", "tokens", "ms", "tokens/s"]]
        for step in report["model"]:
            speed = (f"{step['ms']:.2f}", f"{step['tokens_per_second']:.0f}")
            rows.append([step["step"], step["context"], step["tokens"], *speed])
        lines += ["", "the whole model", format_table(rows, "  ")]
    return "\n".join(lines)
