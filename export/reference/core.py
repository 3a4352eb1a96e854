"""The attention core: one softmax over raw and compressed entries."""

import numpy as np

from ...graphs import CoreConfig
from .formulas import ReferenceValues, softmax
from .results import Arrays, Past, Results
from .selection import Ranking, resolve_selection


def compute_core_attention(config: CoreConfig, inputs: Arrays, past: Past, overrides: Arrays) -> Results:
    sample = {name: values[0] for name, values in inputs.items()}
    entry_count = int(sample["compressed_length"])
    raw_indices = np.arange(sample["raw_length"])
    entry_indices = np.arange(entry_count)
    position = np.array([entry_count])
    results: Results = {}
    if config.top_k and config.n_compressed:
        q, weights = (inputs[name].astype(np.float64) for name in ("indexer_q", "indexer_weights"))
        ranking = Ranking(
            position, config.top_k, q, weights, sample["indexer_keys"][:entry_count].astype(np.float64), 0 * weights
        )
        results["selected"] = selected = resolve_selection(position, ranking, overrides.get("selected"))
        (entry_indices,) = selected.get_valid_entries()

    output = np.zeros((config.n_heads, config.v_head_dim))
    for head in range(config.n_heads if len(raw_indices) + len(entry_indices) else 0):
        k, v = (
            np.concatenate(
                [sample[f"raw_{name}"][raw_indices, head], sample[f"compressed_{name}"][entry_indices, head]]
            ).astype(np.float64)
            for name in "kv"
        )
        output[head] = softmax(k @ sample["q"][head].astype(np.float64) / np.sqrt(config.qk_head_dim)) @ v
    return results | {"output": ReferenceValues(position, output.reshape(1, -1))}
