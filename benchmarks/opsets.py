"""CPU latency of opset 18 relative to opset 24."""

from .common import CHUNK_SIZE, create_step_case, export_layer, format_token_count, print_table, time_interleaved

CASES = {"Flash CSA": ("flash", {}), "Flash CSA, int8": ("flash", {"weights": "int8"}), "Tiny CSA": ("tiny", {})}
STEP_SHAPES = [(context, token_count) for token_count in (CHUNK_SIZE, 1) for context in (1536, 30720)]


def run(tmp_path):
    rows = []
    for name, (preset, options) in CASES.items():
        with (
            export_layer(tmp_path, f"preset:{preset}", 1, opset=24, **options) as opset_24,
            export_layer(tmp_path, f"preset:{preset}", 1, opset=18, **options) as opset_18,
        ):
            rows.append([name])
            for context, token_count in STEP_SHAPES:
                snapshot = opset_24.create_snapshot(context)
                x = opset_24.create_hidden_states(token_count)
                call_count = 16 if token_count == 1 else 1
                cases = {
                    opset: create_step_case(layer.session, snapshot, x, call_count)
                    for opset, layer in ((24, opset_24), (18, opset_18))
                }
                times_ms = time_interleaved(cases, 15)
                rows[-1].append(f"{times_ms[18] / times_ms[24]:.2f}")
    header = [
        f"{'prefill' if token_count > 1 else 'decode'} at {format_token_count(context)}"
        for context, token_count in STEP_SHAPES
    ]
    print_table("Opset 18's time over opset 24's", ["", *header], rows)
