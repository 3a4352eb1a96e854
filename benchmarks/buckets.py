"""What a context bucket saves: each graph of a Flash CSA layer against the next larger one of its step size."""

import itertools
from functools import partial

from csaport.export.timing.benchmark import create_random_inputs

from .common import CHUNK_SIZE, BenchmarkCase, export_layer, print_table, time_interleaved


def run(tmp_path):
    rows = []
    for weights in ("float", "int8"):
        with export_layer(tmp_path, "preset:flash", 1, weights=weights) as layer:
            (runner,) = layer.session._shards[1]
            layer.session.restore(layer.create_snapshot(layer.session.max_context - CHUNK_SIZE))
            for token_count, call_count, rounds in ((1, 8, 15), (CHUNK_SIZE, 1, 9)):
                graphs = sorted((x for x in runner.stage.graphs if x.tokens == token_count), key=lambda x: x.context)
                cases = {x.context: BenchmarkCase(_create_step(runner, x), call_count=call_count) for x in graphs}
                times_ms = time_interleaved(cases, rounds)
                ratios = (
                    f"{times_ms[y.context] / times_ms[x.context]:.2f} ({y.cost / x.cost:.2f})"
                    for x, y in itertools.pairwise(graphs)
                )
                rows.append([weights, token_count, ", ".join(map(str, times_ms)), ", ".join(ratios)])
    print_table("Context buckets", ["Weights", "Tokens", "Buckets", "Time over the previous bucket's (estimate)"], rows)


def _create_step(runner, graph):
    control = {"positions": [graph.context - graph.tokens], "lengths": [graph.tokens]}
    return partial(runner.run_graph, graph, create_random_inputs(graph), control, ())
