"""The tables whose rows a token selects by hashes of the n-grams that it ends, and the format of their files."""

from typing import Annotated, Literal

import ml_dtypes
import numpy as np
from msgspec import Meta, Struct

from .stages import DTYPES, Array, Buffer, File, Positive

HISTORY_BUFFER = "token_history"
SCALE_BLOCK_SIZE = 32  # channels of an FP8 row that share an E8M0 scale
FP8_VALUES, SCALE_VALUES = (
    np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32)
    for dtype in (ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu)
)
_CHECKSUM_BYTES = 4
_CHECKSUM_FACTOR = 0x9E3779B1  # odd, so that a change of any one word changes the checksum


class NgramTable(File):
    """A record of the file has a row's `width` values, any scales, padding to 4 bytes, and a checksum of those.

    Hash n, for n from 2, is the XOR of the first n mapped tokens times `multipliers`, latest first. Each hash takes an
    equal share of `moduli` in order, and each modulus has its own range of rows.
    """

    layer: int
    dtype: Literal["fp8", "float32", "float16", "bfloat16"]
    width: Positive
    multipliers: Annotated[list[Annotated[int, Meta(ge=0, le=2**63 - 1)]], Meta(min_length=2)]
    moduli: Annotated[list[Positive], Meta(min_length=1)]

    @property
    def value_name(self) -> str:
        """The name of the rows in the program, and in a model.onnx for a GPU."""
        return f"layer_{self.layer}.engram_rows"

    @property
    def scale_count(self) -> int:
        return -(-self.width // SCALE_BLOCK_SIZE) if self.dtype == "fp8" else 0

    @property
    def element_type(self) -> np.dtype[np.generic]:
        return DTYPES["uint8" if self.dtype == "fp8" else self.dtype]

    @property
    def record_bytes(self) -> int:
        size = self.width * self.element_type.itemsize + self.scale_count
        return size + -size % _CHECKSUM_BYTES + _CHECKSUM_BYTES


class Ngrams(Struct):
    """`token_map` has an int64 for each token id. `pad_id` stands for the tokens before a sequence's start."""

    token_map: File
    pad_id: Annotated[int, Meta(ge=0)]
    tables: Annotated[list[NgramTable], Meta(min_length=1)]

    def check_sizes(self, vocab_size: int, history: Buffer | None) -> None:
        """Raise ValueError unless every lookup stays within the token map, the `history` and the tables."""
        ngram_size = len(self.tables[0].multipliers)
        if self.token_map.bytes != 8 * vocab_size or self.pad_id >= vocab_size:
            raise ValueError(f"its token map or pad_id does not fit a vocabulary of {vocab_size}")
        if not history or history.dtype != "int64" or history.shape[1:2] < (ngram_size - 1,):
            raise ValueError(f"its buffer {HISTORY_BUFFER} must hold {ngram_size - 1} int64 token ids")
        for table in self.tables:
            row_count, remainder = divmod(table.bytes, table.record_bytes)
            has_valid_hashes = len(table.multipliers) == ngram_size and len(table.moduli) % (ngram_size - 1) == 0
            if remainder or sum(table.moduli) > row_count or not has_valid_hashes:
                raise ValueError(f"the multipliers and moduli of {table.path} do not fit its size")


def compute_record_checksums(records: Array, row_indices: Array) -> Array:
    """Return the checksum of each of `records` [rows, bytes]. It covers the row's index, so zeros never match."""
    words = records.view("<u4")[:, :-1]
    factors = np.full(words.shape[1] + 1, _CHECKSUM_FACTOR, np.uint32).cumprod(dtype=np.uint32)
    return np.einsum("rw,w->r", words, factors[1:]) + (row_indices + 1).astype(np.uint32) * factors[0]
