"""The functions with which a model.onnx for a CPU looks up its n-gram rows, as `Model` does on the host."""

import itertools
from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from ...runtime.format.ngrams import FP8_VALUES, SCALE_BLOCK_SIZE, SCALE_VALUES, NgramTable


def _format_integers(values: Iterable[int]) -> str:
    values = list(values)
    return f"Constant<value = int64[{len(values)}] {{{', '.join(map(str, values))}}}>()"


def format_ngram_keys(history_length: int, ngram_size: int, pad_id: int) -> str:
    """From `history` [B, history_length, 1] and the step's ids to `keys` [B, T, ngram_size], latest first."""
    return f"""
NgramKeys (token_ids, positions, lengths, history, token_map) => (keys, next_history) {{
    zero = Constant<value = int64 {{0}}>()
    one = Constant<value = int64 {{1}}>()
    history_length = Constant<value = int64 {{{history_length}}}>()
    pad_id = Constant<value = int64 {{{pad_id}}}>()
    axis_1 = {_format_integers([1])}
    axis_2 = {_format_integers([2])}
    axes = {_format_integers([1, 2])}
    distances = {_format_integers(range(ngram_size))}
    history_indices = {_format_integers(range(history_length))}
    earlier_ids = Squeeze(history, axis_2)
    all_ids = Concat<axis = 1>(earlier_ids, token_ids)
    length_column = Unsqueeze(lengths, axis_1)
    kept_indices = Add(length_column, history_indices)
    kept_ids = GatherElements<axis = 1>(all_ids, kept_indices)
    next_history = Unsqueeze(kept_ids, axis_2)
    shape = Shape(token_ids)
    token_count = Gather(shape, one)
    token_indices = Range(zero, token_count, one)
    token_column = Unsqueeze(token_indices, axis_1)
    offsets = Sub(token_column, distances)
    ngram_indices = Add(offsets, history_length)
    ngram_ids = Gather<axis = 1>(all_ids, ngram_indices)
    starts = Unsqueeze(positions, axes)
    ngram_positions = Add(starts, offsets)
    is_before_start = Less(ngram_positions, zero)
    padded_ids = Where(is_before_start, pad_id, ngram_ids)
    keys = Gather(token_map, padded_ids)
}}"""


def format_table_rows(table: NgramTable, dtype: ir.DataType) -> str:
    """From `keys` to each token's rows of `records`, concatenated. FP8 is decoded with `create_decoding_tables`."""
    ngram_size, column_count = len(table.multipliers), len(table.moduli)
    hash_statements = "".join(
        f"""
    index_{k} = {_format_integers([k])}
    product_{k} = Gather<axis = 2>(products, index_{k})
    hash_{k} = {f"BitwiseXor(hash_{k - 1}, product_{k})" if k else "Identity(product_0)"}"""
        for k in range(ngram_size)
    )
    column_hashes = (f"hash_{1 + column * (ngram_size - 1) // column_count}" for column in range(column_count))
    decoding = f"values = Cast<to = {ir.DataType.FLOAT.value}>(elements)"
    if table.dtype == "fp8":
        decoding = f"""codes = Cast<to = {ir.DataType.INT32.value}>(elements)
    scale_columns = {_format_integers(table.width + np.arange(table.width) // SCALE_BLOCK_SIZE)}
    scale_bytes = Gather<axis = 3>(selected_records, scale_columns)
    scale_codes = Cast<to = {ir.DataType.INT32.value}>(scale_bytes)
    unscaled_values = Gather(fp8_values, codes)
    scales = Gather(scale_values, scale_codes)
    values = Mul(unscaled_values, scales)"""
    return f"""
TableRows (keys, records{", fp8_values, scale_values" * (table.dtype == "fp8")}) => (rows) {{
    multipliers = {_format_integers(table.multipliers)}
    moduli = {_format_integers(table.moduli)}
    first_rows = {_format_integers(itertools.accumulate(table.moduli[:-1], initial=0))}
    first_column = {_format_integers([0])}
    width = {_format_integers([table.width])}
    axis_3 = {_format_integers([3])}
    shape = {_format_integers([0, 0, column_count * table.width])}
    products = Mul(keys, multipliers){hash_statements}
    hashes = Concat<axis = 2>({", ".join(column_hashes)})
    remainders = Mod(hashes, moduli)
    row_indices = Add(remainders, first_rows)
    selected_records = Gather(records, row_indices)
    elements = Slice(selected_records, first_column, width, axis_3)
    {decoding}
    concatenated = Reshape(values, shape)
    rows = Cast<to = {dtype.value}>(concatenated)
}}"""


def create_decoding_tables() -> dict[str, ir.Value]:
    tables = {"fp8_values": FP8_VALUES, "scale_values": SCALE_VALUES}
    return {name: ir.Value(name=name, const_value=ir.tensor(values, name=name)) for name, values in tables.items()}
