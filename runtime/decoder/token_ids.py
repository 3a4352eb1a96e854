"""Validates the token ids that a caller passes to a `Model`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..errors import InputError
from ..format.stages import Array
from ..steps.arguments import validate_lengths


def validate_token_ids(
    token_ids: Any, lengths: ArrayLike | None, batch_size: int, vocab_size: int
) -> tuple[Array, list[int]]:
    """Return padded ids [rows, tokens] and each row's length. The caller's padding may have any value."""
    try:
        rows: Sequence[Array] = [np.asarray(row) for row in token_ids]
    except TypeError, ValueError:
        rows = [np.zeros(())]
    if not rows or any(row.ndim != 1 or (row.size and row.dtype.kind not in "iu") for row in rows):
        raise InputError("token_ids must be integers, with a row for each sequence, such as [[5, 17, 3]]")
    if len(rows) > batch_size:
        raise InputError(
            f"token_ids has {len(rows)} rows, and batch_size is {batch_size}: use Model(batch_size={len(rows)})"
        )
    padded_length = max(map(len, rows))
    counts = [len(row) for row in rows] if lengths is None else validate_lengths(lengths, len(rows), padded_length)
    ids = np.zeros((len(rows), padded_length), np.int64)
    for index, (row, count) in enumerate(zip(rows, counts, strict=True)):
        if count > len(row):
            raise InputError(f"row {index} has {len(row)} tokens, and lengths[{index}] is {count}")
        if len(invalid_indices := np.flatnonzero((row[:count] < 0) | (row[:count] >= vocab_size))):
            raise InputError(
                f"token id {row[invalid_indices[0]]} at row {index}, token {invalid_indices[0]} is out of range: "
                f"the vocabulary has 0 to {vocab_size - 1}"
            )
        ids[index, :count] = row[:count]
    return ids, counts
