"""Benchmarks a whole model through `Model.run`."""

import statistics
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...runtime import Model, Snapshot
from ...runtime.format.manifest import Manifest
from .snapshots import create_random_snapshot

ROUND_COUNT = 3
DECODE_CALL_COUNT = 8  # two of CSA's compression groups


def create_model_snapshot(model: Model, manifest: Manifest, position: int) -> Snapshot:
    """Return a random state at `position` for every row of `model`."""
    snapshot = model.snapshot(0)
    row_state = {**snapshot.rows[0], **create_random_snapshot(manifest, manifest.layers, position).rows[0]}
    return Snapshot(snapshot.stages, (position,) * model.batch_size, (row_state,) * model.batch_size)


def time_model(model: Model, manifest: Manifest, contexts: Sequence[int]) -> list[dict[str, Any]]:
    """Every call has new random tokens, and so other experts. The first round of each step is a warm-up."""
    rng, capacity, steps = np.random.default_rng(0), model.max_context, []
    step_kinds = (
        ("prefill", min(manifest.options.chunk_size, capacity), 1),
        ("decode", 1, min(DECODE_CALL_COUNT, capacity)),
    )
    for context in contexts:
        for name, token_count, call_count in step_kinds:
            start = min(context, capacity - token_count * call_count)
            snapshot, round_seconds = create_model_snapshot(model, manifest, start), []
            for _ in range(ROUND_COUNT + 1):
                model.restore(snapshot)
                calls = rng.integers(model.vocabulary, size=(call_count, model.batch_size, token_count))
                start_time = time.perf_counter()
                for token_ids in calls:
                    model.run(token_ids)
                round_seconds.append((time.perf_counter() - start_time) / call_count)
            seconds = statistics.median(round_seconds[1:])
            speed = {"ms": 1e3 * seconds, "tokens_per_second": model.batch_size * token_count / seconds}
            steps.append({"step": name, "context": start, "tokens": token_count, **speed})
    return steps
