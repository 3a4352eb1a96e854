"""Describes the steps of a stage that runs on a GPU kernel, which needs no graph of each size."""

from pathlib import PurePosixPath

from msgspec.structs import replace

from ...format.costs import GPU
from ...format.stages import Graph, Stage, Value

STEP_SIZE_FACTOR = 4  # between consecutive step sizes, each of which is captured on its first use


def describe_kernel_steps(stage: Stage) -> Stage:
    """Return `stage` with a step of each size for each context bucket of its decode graphs."""
    chunk_size = max(graph.tokens for graph in stage.graphs)
    sizes = {min(STEP_SIZE_FACTOR**power, chunk_size) for power in range(chunk_size.bit_length() + 1)}
    decode_graphs = [graph for graph in stage.graphs if graph.tokens == 1]
    graphs = [resize_graph(graph, size) for size in sorted(sizes, reverse=True) for graph in decode_graphs]
    return replace(stage, graphs=graphs)


def resize_graph(graph: Graph, token_count: int) -> Graph:
    def resize_ports(ports: list[Value]) -> list[Value]:
        return [
            replace(x, shape=(x.shape[0], token_count, *x.shape[2:])) if x.role in ("token", "check") else x
            for x in ports
        ]

    flops = graph.flops * token_count // graph.tokens
    return replace(
        graph,
        path=str(PurePosixPath(graph.path).with_name(f"kernel{token_count}-{graph.context}")),
        tokens=token_count,
        flops=flops,
        cost=GPU.estimate_step_seconds(flops, graph.bytes_read),
        inputs=resize_ports(graph.inputs),
        outputs=resize_ports(graph.outputs),
    )
