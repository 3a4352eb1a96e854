"""A batch size and a context that are chosen when a `Model` opens, against an export that was made for them."""

from .common import format_token_count, log_progress, print_table, time_interleaved
from .models import CONTEXTS, FLASH, STEP_SHAPES, ExportedModel, export_model
from .whole_export import register_preset

BATCH_SIZE, SHORT_CAPACITY, CAPACITY = 8, 1024, 32768


def run(tmp_path):
    source, rows = register_preset("flash-two-layers", FLASH), []
    small_export = export_model(source, tmp_path / "small", weights="int8", max_context=SHORT_CAPACITY)
    for batch_size, steps in ((1, STEP_SHAPES), (BATCH_SIZE, {"Decode": STEP_SHAPES["Decode"]})):
        exact_export = export_model(source, tmp_path / "exact", weights="int8", batch_size=batch_size)
        models = {
            "exported": ExportedModel(exact_export),
            "resized": ExportedModel(small_export, batch_size=batch_size, max_context=CAPACITY),
        }
        for step, (token_count, call_count) in steps.items():
            for context in CONTEXTS:
                cases = {name: model.create_case(context, token_count, call_count) for name, model in models.items()}
                log_progress(times_ms := time_interleaved(cases, 5))
                label = f"{step} at {format_token_count(round(context, -2))}"
                rows.append(
                    [batch_size, label, *times_ms.values(), f"{times_ms['resized'] / times_ms['exported']:.2f}"]
                )
        del models, cases
    print_table("Load-time sizes", ["Batch", "Step", "Exported for it, ms", "Chosen at load, ms", "Ratio"], rows)
