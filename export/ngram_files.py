"""Exports a model's n-gram tables and its token map. A table is copied in chunks, in the checkpoint's format."""

import codecs
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
import xxhash

from ..runtime.errors import InputError
from ..runtime.format.manifest import Manifest
from ..runtime.format.ngrams import HISTORY_BUFFER, Ngrams, NgramTable, compute_record_checksums
from ..runtime.format.stages import Array, Buffer
from ..runtime.text.tokenizer import parse_tokenizer
from .checkpoints.stored_tensor import StoredTensor
from .checkpoints.tokenizer import FILE_NAME as TOKENIZER_NAME
from .families.decoder_family import TableSpec
from .progress import create_progress_bar
from .source import CheckpointSource
from .text_files import write_file
from .tracing.plan import MAX_DRAFT_TOKENS
from .tracing.tensors import is_finite

TOKEN_MAP_NAME, TABLE_NAME = "token_map.bin", "table.bin"
_CHUNK_ELEMENTS = 2**22
_FP8_NAN_BITS = 0x7F


def read_token_map(source: CheckpointSource) -> Array:
    """An id that only pads the vocabulary has no text, and maps like the pad token."""
    decoder, location = source.decoder, source.identity.location
    assert decoder and decoder.ngram_spec
    if (content := source.read_auxiliary_file(TOKENIZER_NAME, is_required=True)) is None:
        raise InputError(
            f"{location} has no {TOKENIZER_NAME}, from which the Engram's token map is computed: add the model's own"
        )
    tokenizer = parse_tokenizer(content.removeprefix(codecs.BOM_UTF8), f"{TOKENIZER_NAME} of {location}")
    token_map = decoder.compute_token_map(tokenizer)
    key_count, spec = len(np.unique(token_map)), decoder.ngram_spec
    if key_count != spec.key_count or not spec.pad_id < len(token_map) <= decoder.vocab_size:
        raise InputError(
            f"{TOKENIZER_NAME} of {location} has {len(token_map)} tokens with {key_count} Engram keys, but config.json "
            f"has vocab_size={decoder.vocab_size}, engram_compressed_vocab_size={spec.key_count} and "
            f"engram_pad_token_id={spec.pad_id}: use the model's own tokenizer"
        )
    return np.pad(token_map, (0, decoder.vocab_size - len(token_map)), constant_values=token_map[spec.pad_id])


def estimate_table_bytes(source: CheckpointSource) -> int:
    """Before a download, the tables are assumed to be FP8, as published."""
    specs = source.decoder.ngram_spec.tables if source.decoder and source.decoder.ngram_spec else ()
    return sum(_describe_table(x, "fp8" if source.download_directory else _find_dtype(source, x)).bytes for x in specs)


def write_ngram_files(source: CheckpointSource, token_map: Array, output_directory: Path, manifest: Manifest) -> None:
    assert source.decoder and source.decoder.ngram_spec and manifest.decoder
    spec = source.decoder.ngram_spec
    tables = [_write_table(source, table, output_directory) for table in spec.tables]
    map_file = write_file(output_directory / TOKEN_MAP_NAME, token_map.astype("<i8").tobytes())
    manifest.decoder.ngrams = Ngrams(map_file, spec.pad_id, tables)
    # The hashes read fewer ids. With these, a step of draft tokens can be shortened without running it again.
    manifest.buffers[HISTORY_BUFFER] = Buffer("carried", "int64", (manifest.options.batch_size, MAX_DRAFT_TOKENS, 1))


def iter_row_chunks(spec: TableSpec) -> Iterator[slice]:
    chunk_rows = max(_CHUNK_ELEMENTS // spec.width, 1)
    with create_progress_bar(spec.row_count, f"Engram table of layer {spec.layer}", "row") as bar:
        for start in range(0, spec.row_count, chunk_rows):
            yield (rows := slice(start, min(start + chunk_rows, spec.row_count)))
            bar.update(rows.stop - start)


def _find_dtype(source: CheckpointSource, spec: TableSpec) -> str:
    tensor = source.read_table_rows(spec, slice(0, 1))
    return "fp8" if tensor.scales is not None else str(tensor.raw_values.dtype).removeprefix("torch.")


def _describe_table(spec: TableSpec, dtype: str) -> NgramTable:
    path, constants = f"layer_{spec.layer}/engram/{TABLE_NAME}", (list(spec.multipliers), list(spec.moduli))
    table = NgramTable(path, 0, "", spec.layer, dtype, spec.width, *constants)  # type: ignore[arg-type]
    table.bytes = spec.row_count * table.record_bytes
    return table


def _write_table(source: CheckpointSource, spec: TableSpec, output_directory: Path) -> NgramTable:
    table, hasher = _describe_table(spec, _find_dtype(source, spec)), xxhash.xxh3_128()
    (path := output_directory / table.path).parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        for rows in iter_row_chunks(spec):
            content = _encode_rows(source.read_table_rows(spec, rows), spec.layer)
            records = np.zeros((len(content), table.record_bytes), np.uint8)
            records[:, : content.shape[1]] = content
            records.view("<u4")[:, -1] = compute_record_checksums(records, np.arange(rows.start, rows.stop))
            file.write(records.data)
            hasher.update(records.data)
    table.digest = hasher.hexdigest()
    return table


def _encode_rows(tensor: StoredTensor, layer: int) -> Array:
    """Return the bytes of each row's values, followed by those of its scales."""
    values, name = tensor.raw_values.view(torch.uint8).numpy(), f"the Engram table of layer {layer}"
    if tensor.scales is None:
        if not is_finite(tensor.raw_values):
            raise InputError(f"{name} contains values that are not finite")
        return values
    scales = tensor.scales.to(torch.float8_e8m0fnu)
    if not torch.equal(scales.float(), tensor.scales) or (values & _FP8_NAN_BITS).max() == _FP8_NAN_BITS:
        raise InputError(f"{name} contains a NaN, or a scale that is not a power of two")
    return np.concatenate([values, scales.view(torch.uint8).numpy()], 1)
