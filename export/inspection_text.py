"""Formats the output of `csaport inspect`: a summary, and then each requested layer."""

import itertools
from collections.abc import Iterator, Sequence

from .reports import Report, format_verification
from .text import format_layer_name, format_size, format_table


def format_inspection(report: Report, show_layers: bool = False) -> str:
    stages = [*report["layers"], *report["decoder"]]
    lines = [*_format_summary(report), "", format_table(list(_generate_kind_rows(stages)))]
    lines += [f"PROBLEM: {problem}" for layer in (report, *stages) for problem in layer["problems"]]
    lines += ["", *report["placement"]["summary"]] if report["placement"] else []
    if not show_layers:
        return "\n".join([*lines, "", "--layers shows a layer's graphs, inputs, outputs and errors."])
    for layer in stages:
        lines += ["", *_format_layer(layer, report["options"]["shards"])]
    return "\n".join([*lines, "", format_verification(report["verification"])])


def _format_summary(report: Report) -> Iterator[str]:
    source, memory, verification = report["source"], report["device_memory"], report["verification"]
    layer_count, commit = len({layer["layer"] for layer in report["layers"]}), source["commit"]
    yield f"{report['model_type']}{', the whole model,' * bool(report['decoder'])} from {source['location']}" + (
        f" at {commit}" if commit else ""
    )
    size, version = format_size(report["bytes"]), report["format_version"]
    yield f"{layer_count} layer{'s' * (layer_count > 1)}, {size}, format version {version}"
    yield ", ".join(f"{name} {value}" for name, value in report["options"].items())
    if report["qmoe"]:
        yield "The experts use QMoE, which is not standard ONNX."
    if verification:
        yield f"Verification {'passed' if verification['passed'] else 'FAILED'}: {verification['method']}"
    else:
        yield format_verification(None)
    if memory:
        breakdown = ", ".join(f"{name} {format_size(size)}" for name, size in memory.items() if name != "total")
        yield f"On a GPU, about {format_size(memory['total'])} beside CUDA's own: {breakdown}"


def _generate_kind_rows(layers: Sequence[Report]) -> Iterator[list[object]]:
    """Yield a table row per layer kind. Sizes are for one layer or shard, and state sizes for one batch row."""
    yield ["kind", "layers", "weights each", "state per token", "fixed state", "graphs each", "engines"]
    groups: dict[tuple[str, float], list[Report]] = {}
    for layer in layers:
        groups.setdefault((layer["kind"], layer["state_bytes_per_token"]), []).append(layer)
    for (kind, _), group in groups.items():
        first, engine_count = group[0], sum(bool(graph["engine"]) for layer in group for graph in layer["graphs"])
        sizes = (format_size(first[key]) for key in ("weights_bytes", "state_bytes_per_token", "fixed_state_bytes"))
        layer_numbers = sorted({layer["layer"] for layer in group})
        yield [
            kind,
            _format_layer_numbers(layer_numbers),
            *sizes,
            len(first["graphs"]) + len(first["row_graphs"]),
            engine_count,
        ]


def _format_layer_numbers(layer_numbers: Sequence[int]) -> str:
    is_evenly_spaced = len(layer_numbers) > 4 and len({b - a for a, b in itertools.pairwise(layer_numbers)}) == 1
    return ",".join(map(str, [*layer_numbers[:2], "...", layer_numbers[-1]] if is_evenly_spaced else layer_numbers))


def _format_layer(layer: Report, shard_count: int) -> Iterator[str]:
    first_graph = layer["graphs"][0]
    graph_rows = [
        [x["path"], x["tokens"], x["context"], format_size(x["bytes"]), _format_engine(x["engine"])]
        for x in (*layer["graphs"], *layer["row_graphs"])
    ]
    port_rows = [
        [direction[:-1], x["name"], x["dtype"], x["shape"]]
        for direction in ("inputs", "outputs")
        for x in first_graph[direction]
    ]
    yield format_layer_name(layer["layer"], layer["kind"], layer["shard"], shard_count)
    if shared_inputs := layer.get("takes"):
        yield "  shared inputs: " + ", ".join(
            f"{port} from layer {producer}" for port, producer in shared_inputs.items()
        )
    yield format_table([["graph", "tokens", "context", "size", "engine"], *graph_rows], "  ")
    yield f"  {first_graph['path']}:"
    yield format_table(port_rows, "    ")


def _format_engine(engine: Report | None) -> str:
    if engine is None:
        return "-"
    status = {True: "verified", False: "FAILED verification", None: "built, not run"}[engine["verified"]]
    return f"{format_size(engine['bytes'])}, {engine['backend']} {engine['version']}, {engine['target']}, {status}"
