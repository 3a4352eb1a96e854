"""The cost model of a step on nominal hardware, and the selection of graphs for GPUs that follows from it."""

from typing import NamedTuple

from msgspec.structs import replace

from .stages import Graph, Stage


class HardwareProfile(NamedTuple):
    """Nominal throughput and per-step overhead. Only ratios of its estimates are used."""

    bytes_per_second: float
    flops_per_second: float
    seconds_per_step: float

    def estimate_step_seconds(self, flops: float, byte_count: int) -> float:
        return self.seconds_per_step + self.estimate_compute_seconds(flops, byte_count)

    def estimate_compute_seconds(self, flops: float, byte_count: int) -> float:
        return byte_count / self.bytes_per_second + flops / self.flops_per_second


CPU, CPU_CORE_COUNT = HardwareProfile(50e9, 300e9, 3e-4), 2  # server cores
HOST_TO_GPU_BYTES_PER_SECOND = 12e9  # from pageable memory
GPU = HardwareProfile(1e12, 40e12, 2e-4)  # a large desktop GPU, well below its peak in half precision
GPU_MIN_SPEEDUP = 1.1  # a graph for a smaller context is kept if the next larger one costs this many times as much
GPU_STEP_TOKENS = 2048  # in a captured prefill step. It reads every expert, so each needs dozens of tokens.


def specialize_stage_for_gpu(stage: Stage, tune: str) -> Stage:
    """Return `stage` with GPU costs and only the graphs that a GPU runs, which omits most CPU-tuned graphs."""
    graphs = [replace(graph, cost=GPU.estimate_step_seconds(graph.flops, graph.bytes_read)) for graph in stage.graphs]
    return replace(stage, graphs=graphs if tune == "gpu" else _select_gpu_graphs(graphs), row_graphs=[])


def _select_gpu_graphs(graphs: list[Graph]) -> list[Graph]:
    selected = []
    for token_count in sorted({1, max(graph.tokens for graph in graphs)}, reverse=True):
        largest_graph, *smaller_graphs = sorted(
            (graph for graph in graphs if graph.tokens == token_count), key=lambda g: -g.context
        )
        selected.append(largest_graph)
        for graph in smaller_graphs:
            if selected[-1].cost >= GPU_MIN_SPEEDUP * graph.cost:
                selected.append(graph)
    return selected
