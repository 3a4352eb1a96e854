"""Other layers, sizes, batches and call lengths: fp32 against transformers and the roofline, and int8 against fp32."""

from csaport.export.timing.roofline import RooflineBenchmark

from .common import (
    CHUNK_SIZE,
    THREAD_COUNT,
    create_roofline_cases,
    create_step_case,
    export_layer,
    format_token_count,
    log_progress,
    pop_roofline,
    print_table,
    time_interleaved,
)
from .transformers_layer import TransformersLayer

NEAR_1M = 2**20 - 2 * CHUNK_SIZE
ABOVE_BUCKET_BOUNDARY = 18 * 1024
STEP_SIZES = (1, CHUNK_SIZE)
# (preset, layer, batch size, {context: token counts to time})
CASES = (
    ("flash", 0, 1, {8192: STEP_SIZES}),
    ("flash", 1, 1, {8192: (3, 130), ABOVE_BUCKET_BOUNDARY: (CHUNK_SIZE,), 2**17: STEP_SIZES, NEAR_1M: STEP_SIZES}),
    ("flash", 1, 8, {8192: (1,)}),
    ("flash", 2, 1, {8192: STEP_SIZES, NEAR_1M: STEP_SIZES}),
    ("pro", 1, 1, {8192: STEP_SIZES}),
    ("pro", 2, 1, {8192: STEP_SIZES}),
)
MAX_BASELINE_BYTES = 10e9


def run(tmp_path):
    roofline_benchmark, rows = RooflineBenchmark(THREAD_COUNT), []
    for preset, layer, batch_size, contexts in CASES:
        options = {"max_context": 2**20 if NEAR_1M in contexts else 2**15, "batch_size": batch_size}
        with (
            export_layer(tmp_path, f"preset:{preset}", layer, **options) as fp32,
            export_layer(tmp_path, f"preset:{preset}", layer, weights="int8", **options) as int8,
        ):
            baseline, config = TransformersLayer(fp32.source, layer), fp32.source.layers[layer]
            for context, token_counts in contexts.items():
                snapshot = fp32.create_snapshot(context)
                for token_count in token_counts:
                    log_progress(f"{preset} {config.kind}, batch {batch_size}, {token_count} at {context}")
                    x, call_count = fp32.create_hidden_states(token_count), 1 if token_count >= CHUNK_SIZE else 8
                    group_call_count = max(config.ratio, call_count) if token_count == 1 else call_count
                    cases = {
                        "fp32": create_step_case(fp32.session, snapshot, x, group_call_count),
                        **create_roofline_cases(roofline_benchmark),
                    }
                    cases["int8"] = create_step_case(int8.session, int8.create_snapshot(context), x, group_call_count)
                    # transformers holds several tensors of logits for every head, token and entry.
                    logit_bytes = 4 * batch_size * config.num_attention_heads * context // (config.ratio or context)
                    if logit_bytes * max(4 * token_count, config.head_dim // 8) < MAX_BASELINE_BYTES:
                        cases["baseline"] = create_step_case(baseline, snapshot, x, min(call_count, 4))
                    times_ms = time_interleaved(cases, rounds=3 if context > 2**16 else 5)
                    roofline_ms = 1e3 * pop_roofline(roofline_benchmark, times_ms).compute_min_seconds(
                        *fp32.compute_cost(token_count, context)
                    )
                    speedup = f"{times_ms['baseline'] / times_ms['fp32']:.1f}x" if "baseline" in times_ms else "not run"
                    labels = [f"{preset.title()} {config.kind}", batch_size, format_token_count(context), token_count]
                    rows.append(
                        [
                            *labels,
                            times_ms["fp32"],
                            speedup,
                            f"{times_ms['fp32'] / roofline_ms:.2f}",
                            f"{times_ms['fp32'] / times_ms['int8']:.2f}x",
                        ]
                    )
    header = [
        "Layer",
        "Batch",
        "Context",
        "Tokens",
        "ms",
        "Speed-up over transformers",
        "Over the roofline",
        "int8 over fp32",
    ]
    print_table("Other sizes", header, rows)
