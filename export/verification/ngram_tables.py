"""Compares an export's n-gram tables with the checkpoint's, and reads the reference's rows. No table is in memory."""

import functools
from pathlib import Path

import numpy as np

from ...runtime.decoder.ngram_tables import MappedTable
from ...runtime.format.manifest import Manifest
from ...runtime.format.mapped import read_checked_file
from ...runtime.format.stages import Array
from ..families.decoder_family import TableSpec
from ..ngram_files import iter_row_chunks, read_token_map
from ..reference.engram import list_row_indices
from ..reference.matrices import open_checkpoint_matrix
from ..source import CheckpointSource


def find_mismatched_tables(
    export_directory: Path, manifest: Manifest, source: CheckpointSource, layer: int
) -> list[str]:
    """Return what differs from the checkpoint, of the token map and of the table of `layer`."""
    assert source.decoder and source.decoder.ngram_spec and manifest.decoder and manifest.decoder.ngrams
    spec, ngrams = source.decoder.ngram_spec.get_table(layer), manifest.decoder.ngrams
    mapped = MappedTable(export_directory, next(table for table in ngrams.tables if table.layer == layer), False)
    if read_checked_file(export_directory, ngrams.token_map) != read_token_map(source).astype("<i8").tobytes():
        return ["the token map"]
    for rows in iter_row_chunks(spec):
        tensor = source.read_table_rows(spec, rows)
        expected = tensor.raw_values.float()
        if tensor.scales is not None:
            expected *= tensor.scales.repeat_interleave(tensor.block_shape[1], 1)[:, : spec.width]
        if not np.array_equal(mapped.read_rows(np.arange(rows.start, rows.stop)), expected.numpy()):
            return ["embed.weight"]
        mapped.file.release_pages()
    return []


def read_reference_rows(source: CheckpointSource, token_ids: Array, sequence_indices: Array) -> dict[int, Array]:
    """Return each table's rows [tokens, width] by layer. The tokens with one sequence index are a whole sequence."""
    if not (source.decoder and (spec := source.decoder.ngram_spec)):
        return {}

    @functools.lru_cache(2**12)
    def read_row(table: TableSpec, index: int) -> Array:
        return open_checkpoint_matrix(source.read_table_rows(table, slice(index, index + 1))).read_all()[0]

    token_map, rows_by_layer = read_token_map(source), {}
    for table in spec.tables:
        rows_by_layer[table.layer] = rows = np.empty((len(token_ids), len(table.moduli) * table.width), np.float32)
        for tokens in (np.flatnonzero(sequence_indices == index) for index in np.unique(sequence_indices)):
            keys, pad_key = token_map[token_ids[tokens]].tolist(), int(token_map[spec.pad_id])
            for token, indices in zip(
                tokens, list_row_indices(keys, pad_key, table.multipliers, table.moduli), strict=True
            ):
                rows[token] = np.concatenate([read_row(table, index) for index in indices])
    return rows_by_layer
