"""The DeepSeek-V4.1 attention layer, expressed as its differences from V4."""

from functools import partial

import ml_dtypes
import numpy as np

from ...graphs import V41Config
from ...runtime.format.stages import Array
from .fake_quantization import FP4, FP8, QuantizationFormat, fake_quantize_all
from .formulas import ReferenceValues
from .results import Arrays, Past, Results
from .selection import SelectionResult, resolve_selection
from .v4 import (
    TokenProjections,
    V4Layer,
    compress_tokens,
    compute_index_ranking,
    compute_output,
    project_tokens,
    rotate_entries,
)

fake_quantize_window = partial(fake_quantize_all, quantization_format=FP8._replace(block_size=32))
fake_quantize_index = partial(fake_quantize_all, quantization_format=FP4)
fake_quantize_v41_entries = partial(
    fake_quantize_all,
    quantization_format=QuantizationFormat(ml_dtypes.float4_e2m1fn, 16, 6.0, 6 * 2.0**-9, uses_fp8_scales=True),
)


def compute_v41_attention(layer: V4Layer, inputs: Arrays, past: Past, overrides: Arrays) -> Results:
    """Compute the layer's results. A shared cache is in `past.state`, and already has the rows of this step."""
    config, (tokens, results) = layer.config, project_tokens(layer, inputs, past, overrides, fake_quantize_window)
    assert isinstance(config, V41Config)
    no_entries = np.zeros((0, config.head_dim))
    if config.kind == "window":
        return results | compute_output(
            layer, tokens, no_entries, no_entries, map(np.arange, tokens.visible_counts), overrides
        )
    if config.kind == "reuse":
        attended_indices = [row[row >= 0] for row in inputs["selected"]]
        return results | compute_output(
            layer, tokens, past.state["compressed"], no_entries, attended_indices, overrides
        )

    new_entries, keys = no_entries, [past.state["index_keys"]]
    if config.kind == "full":
        results |= _compute_entries_and_keys(layer, tokens, past, overrides)
        new_entries, keys = results["compressed"].values, [*keys, results["index_keys"].values]
    query_results, ranking = compute_index_ranking(layer, tokens, keys, overrides, fake_quantize_index)
    results |= query_results
    if config.candidates == "made":
        block_ranking = ranking._replace(top_k=config.candidate_topk_blocks, block_size=config.candidate_block_size)
        results["candidates"] = resolve_selection(tokens.positions, block_ranking, overrides.get("candidates"))
    elif config.candidates == "kept to":
        pairs = zip(inputs["candidates"], tokens.visible_counts, strict=True)
        ranking = ranking._replace(
            allowed_entries=[_expand_blocks(*pair, config.candidate_block_size) for pair in pairs]
        )
    selected: SelectionResult = resolve_selection(tokens.positions, ranking, overrides.get("selected"))
    results["selected"] = selected
    return results | compute_output(
        layer, tokens, past.state["compressed"], new_entries, selected.get_valid_entries(), overrides
    )


def _compute_entries_and_keys(layer: V4Layer, tokens: TokenProjections, past: Past, overrides: Arrays) -> Results:
    results = Results()
    if layer.config.ratio == 1:
        pooled = ReferenceValues(
            tokens.positions, layer.apply_norm(layer.apply_projection(tokens.x, "compressor.wkv"), "compressor.norm")
        )
    else:
        results["tail"], pooled = compress_tokens(layer, "compressor", tokens.x, tokens.positions, past.state["tail"])
    projected, sensitivity = layer.apply_projection(pooled.values, "indexer.wk"), None
    if pooled.sensitivity is not None:
        gain = np.abs(layer.weights["indexer.k_norm.weight"]) / np.sqrt(np.mean(projected**2, 1, keepdims=True) + 1e-30)
        sensitivity = np.sqrt(pooled.sensitivity**2 @ layer.weights["indexer.wk.weight"].T ** 2) * gain
    entries = rotate_entries(layer, pooled)
    keys = rotate_entries(
        layer, ReferenceValues(pooled.positions, layer.apply_norm(projected, "indexer.k_norm"), sensitivity)
    )
    if not layer.uses_fake_quantization:
        return results | {"compressed": entries, "index_keys": keys}
    return results | {
        "compressed": fake_quantize_v41_entries("compressed", entries, override=overrides.get("compressed")),
        "index_keys": fake_quantize_index("index_keys", keys, override=overrides.get("index_keys")),
    }


def _expand_blocks(block_indices: Array, visible_count: int, block_size: int) -> Array:
    entries = (block_indices[block_indices >= 0, None] * block_size + np.arange(block_size)).ravel()
    return entries[entries < visible_count]
