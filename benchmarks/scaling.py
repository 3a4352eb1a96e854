"""Latency of a Flash CSA layer by capacity, batch size, attention form and chunk size."""

from .common import CHUNK_SIZE, create_step_case, export_layer, format_token_count, print_table, time_interleaved

INT8 = {"weights": "int8"}
# (label, context, token counts, variant options, baseline options)
COMPARISONS = (
    ("`--max-context` 1048576 over 8192", 4096, (1, CHUNK_SIZE), {"max_context": 2**20}, {"max_context": 8192}),
    ("`--batch-size` 8 over 1", 8192, (1,), {"batch_size": 8}, {}),
    (
        "`--max-context` 1048576 over 8192, int8",
        4096,
        (1, CHUNK_SIZE),
        {"max_context": 2**20} | INT8,
        {"max_context": 8192} | INT8,
    ),
    ("`--form mask` over gather", 4096, (1, CHUNK_SIZE), {"form": "mask"}, {}),
    ("`--chunk-size` 64 over 128", 8192, (512,), {"chunk_size": 64}, {}),
    ("`--chunk-size` 256 over 128", 8192, (512,), {"chunk_size": 256}, {}),
)


def run(tmp_path):
    rows = []
    for name, context, token_counts, *options in COMPARISONS:
        with (
            export_layer(tmp_path, "preset:flash", 1, **options[0]) as variant,
            export_layer(tmp_path, "preset:flash", 1, **options[1]) as baseline,
        ):
            for token_count in token_counts:
                call_count = 8 if token_count == 1 else 1
                times_ms = time_interleaved(
                    {
                        layer: create_step_case(
                            layer.session,
                            layer.create_snapshot(context),
                            layer.create_hidden_states(token_count),
                            call_count,
                        )
                        for layer in (variant, baseline)
                    }
                )
                rows.append(
                    [name, format_token_count(context), token_count, f"{times_ms[variant] / times_ms[baseline]:.2f}"]
                )
    print_table("Options", ["Time a call", "Context", "Tokens", "Ratio"], rows)
