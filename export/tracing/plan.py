"""Chooses a stage's graphs: its step sizes, and the context buckets of each."""

from typing import NamedTuple

from ...graphs import Block
from ...runtime.format.costs import CPU, GPU, GPU_MIN_SPEEDUP

INTEGER_SPEEDUP = 2  # over float32: between AVX2's 1.5 and VNNI's 3

# Each size is four times the previous one, so no step is more than three quarters padding.
SHORT_STEP_SIZES = (2, 8, 32, 128)
MAX_DRAFT_TOKENS = 8
HALF_STEP_MIN_SPEEDUP = 1.3  # for which a step of half of MAX_DRAFT_TOKENS gets graphs too

# A context bucket is kept if it is estimated to be this many times as fast as the next larger one. The `buckets`
# benchmark compares these estimates with measured times.
DECODE_MIN_SPEEDUP = 1.03  # the most frequent step, whose adjacent buckets differ by 4% to 15% in time
PREFILL_MIN_SPEEDUP = 1.05  # ten times the nodes of decode
DRAFT_MIN_SPEEDUP = 1.07  # steps that verify draft tokens are as frequent as decode, but have several sizes
REMAINDER_MIN_SPEEDUP = 1.15  # a call takes few of the other short steps

MIN_BUCKET_CONTEXT = 1024  # below this, the window and the weights are nearly all of a step's cost
HEADROOM = 9 / 8  # so that a prompt of a round length can be continued in the same bucket
CONTEXT_BUCKET_MULTIPLIERS = (1, 1.25, 1.5, 1.75)  # within each doubling
# Above this context, graphs are slow to load and to verify, and only prefill and decode use every multiplier.
MAX_FINE_BUCKET_CONTEXT = 2**16


class PlannedGraph(NamedTuple):
    name: str
    tokens: int
    context: int


def estimate_step_seconds(block: Block, token_count: int, context: int) -> float:
    cost = block.estimate_cost(token_count, context)
    flops = cost.flops - cost.integer_flops + cost.integer_flops / INTEGER_SPEEDUP
    return (GPU if block.settings.tune == "gpu" else CPU).estimate_step_seconds(flops, cost.bytes)


def plan_graphs(block: Block) -> list[PlannedGraph]:
    """A stage whose cost does not depend on the context gets one graph for each step size."""
    if not block.has_token_inputs():
        return [PlannedGraph("model", 1, 1)]
    settings, graphs, is_for_gpu = block.settings, [], block.settings.tune == "gpu"
    steps = [("prefill", settings.chunk_size, PREFILL_MIN_SPEEDUP), ("decode", 1, DECODE_MIN_SPEEDUP)]
    for size in _select_short_step_sizes(block):
        steps.append((f"step{size}", size, DRAFT_MIN_SPEEDUP if size <= MAX_DRAFT_TOKENS else REMAINDER_MIN_SPEEDUP))
    for name, token_count, min_speedup in steps:
        graphs.append(PlannedGraph(name, token_count, settings.max_context))
        for context in _list_context_buckets(block, use_all_buckets=name in ("prefill", "decode")):
            larger, smaller = (estimate_step_seconds(block, token_count, x) for x in (graphs[-1].context, context))
            is_faster = larger >= (GPU_MIN_SPEEDUP if is_for_gpu else min_speedup) * smaller
            # At a threshold, a GPU mostly saves top-k and small kernels, which the estimate omits.
            is_faster |= is_for_gpu and context in block.get_context_thresholds()
            if is_faster and context >= token_count:
                graphs.append(PlannedGraph(f"{name}-{context}", token_count, context))
    return graphs


def _select_short_step_sizes(block: Block) -> list[int]:
    settings, default_sizes = block.settings, set[int]()
    if settings.tune == "cpu":
        default_sizes.update(SHORT_STEP_SIZES)
        full, half = (estimate_step_seconds(block, MAX_DRAFT_TOKENS // x, settings.max_context) for x in (1, 2))
        if full >= HALF_STEP_MIN_SPEEDUP * half:
            default_sizes.add(MAX_DRAFT_TOKENS // 2)
    return [size for size in block.get_step_sizes() or sorted(default_sizes) if size < settings.chunk_size]


def _list_context_buckets(block: Block, use_all_buckets: bool) -> list[int]:
    """Return the candidates below the capacity, largest first."""
    capacity, contexts = block.settings.max_context, set(block.get_context_thresholds())
    for doublings in range(capacity.bit_length()):
        context = HEADROOM * MIN_BUCKET_CONTEXT * 2**doublings
        multipliers = CONTEXT_BUCKET_MULTIPLIERS if use_all_buckets or context < MAX_FINE_BUCKET_CONTEXT else (1,)
        contexts.update(int(context * multiplier) for multiplier in multipliers)
    return sorted((context for context in contexts if context < capacity), reverse=True)
