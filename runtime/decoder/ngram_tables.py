"""Looks up the rows of an export's n-gram tables on the host. The tables stay in their mapped files."""

from collections.abc import Container, Sequence
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ..errors import CorruptExportError, InputError
from ..format.files import StrPath
from ..format.manifest import Manifest
from ..format.mapped import MappedFile, read_checked_file
from ..format.ngrams import FP8_VALUES, SCALE_BLOCK_SIZE, SCALE_VALUES, NgramTable, compute_record_checksums
from ..format.stages import Array
from .token_ids import validate_token_ids


def compute_row_indices(ngrams: Array, multipliers: Sequence[int], moduli: Sequence[int]) -> Array:
    """Return the rows [tokens, moduli] for `ngrams` [tokens, n] of mapped tokens, latest first."""
    hashes = np.bitwise_xor.accumulate(ngrams * np.array(multipliers), 1)[:, 1:]
    return hashes.repeat(len(moduli) // hashes.shape[1], 1) % moduli + np.cumsum([0, *moduli[:-1]])


def list_ngrams(history: Array, token_ids: Array, position: int, size: int, pad_id: int) -> Array:
    """Return the `size` ids that end with each of `token_ids`, latest first. `history` has those before `position`."""
    ids = np.concatenate([np.zeros(size - 1, np.int64), history, token_ids])[-(size - 1 + len(token_ids)) :]
    ids[: max(size - 1 - position, 0)] = pad_id
    return sliding_window_view(ids, size)[:, ::-1] if len(token_ids) else np.zeros((0, size), np.int64)


class MappedTable:
    """Hashing a whole table at each open would take minutes, so each row that is read is checked instead."""

    def __init__(self, export_directory: Path, table: NgramTable, has_random_access: bool = True) -> None:
        self.table, self.file = table, MappedFile(export_directory, table)
        if has_random_access:
            self.file.prefer_random_access()
        self._records = self.file.data.reshape(-1, table.record_bytes)

    def read_rows(self, row_indices: Array) -> Array:
        """Return float32 [len(row_indices), width]."""
        self.file.get_modification_time()  # raises if the file has been truncated
        table, records = self.table, self._records[row_indices]
        is_corrupt = compute_record_checksums(records, row_indices) != records.view("<u4")[:, -1]
        if is_corrupt.any():
            raise CorruptExportError(f"checksum mismatch for row {row_indices[is_corrupt][0]} of {self.file.path}")
        values = records.view(table.element_type)[:, : table.width]
        if table.dtype != "fp8":
            return values.astype(np.float32)
        scales = SCALE_VALUES[records[:, table.width : table.width + table.scale_count]]
        return FP8_VALUES.take(values) * scales.repeat(SCALE_BLOCK_SIZE, 1)[:, : table.width]


class NgramTables:
    """The Engram tables of the export in `export_directory`, or only those of `layers`."""

    def __init__(
        self, export_directory: StrPath, manifest: Manifest | None = None, layers: Container[int] | None = None
    ) -> None:
        directory = Path(export_directory).absolute()
        if not (ngrams := (manifest or Manifest.load(directory)).require_decoder(directory).ngrams):
            raise InputError(f"{export_directory} has no Engram tables")
        self._token_map = np.frombuffer(read_checked_file(directory, ngrams.token_map), "<i8")
        self._pad_id, self._size = ngrams.pad_id, len(ngrams.tables[0].multipliers)
        self.tables = [MappedTable(directory, x) for x in ngrams.tables if layers is None or x.layer in layers]

    def read_rows(self, token_ids: Sequence[int], start: int = 0) -> dict[str, Array]:
        """Return each table's float32 rows [tokens, width] for the sequence `token_ids`, from index `start` on."""
        ids = validate_token_ids([token_ids], None, 1, len(self._token_map))[0][0]
        return self.look_up([self.list_ngrams(ids[:start], ids[start:], len(ids[:start]))])

    def list_ngrams(self, history: Array, token_ids: Array, position: int) -> Array:
        return list_ngrams(history, token_ids, position, self._size, self._pad_id)

    def look_up(self, ngram_groups: Sequence[Array]) -> dict[str, Array]:
        """Return each table's rows for all the n-grams, in order."""
        ngrams, rows = self._token_map.take(np.concatenate(ngram_groups), mode="clip"), {}
        for mapped in self.tables:
            table = mapped.table
            indices = compute_row_indices(ngrams, table.multipliers, table.moduli)
            rows[table.value_name] = mapped.read_rows(indices.ravel()).reshape(
                len(ngrams), indices.shape[1] * table.width
            )
        return rows
