"""What V4.1's Engram needs and its checkpoint does not store: the hash constants, and the map from tokens to keys."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from tokenizers import Regex, normalizers

from ....runtime.format.options import validate_integer
from ....runtime.format.stages import Array
from ...checkpoints.config_fields import ConfigFields
from ..decoder_family import NgramSpec, TableSpec

MAX_NGRAM_SIZE, MAX_HEADS, MAX_ROWS = 8, 64, 2**32
_SEED_FACTOR = 10007


def read_ngram_spec(fields: ConfigFields, layer_count: int, vocab_size: int) -> NgramSpec | None:
    name = f"{fields.prefix}engram_layer_ids"
    layers = [
        validate_integer(f"each of {name}", x, 0, layer_count - 1) for x in fields.read_list("engram_layer_ids", [])
    ]
    if not layers:
        return None
    row_counts = fields.read_list("engram_num_embeddings")
    if len(set(layers)) != len(layers) or len(row_counts) != len(layers):
        raise ValueError(f"{name} must be distinct, and engram_num_embeddings must have an entry for each of {layers}")
    ngram_size = fields.read_integer("engram_max_ngram_size", minimum=2, maximum=MAX_NGRAM_SIZE)
    column_count = (ngram_size - 1) * fields.read_integer("engram_n_heads", maximum=MAX_HEADS)
    key_count = fields.read_integer("engram_compressed_vocab_size", maximum=vocab_size)
    primes, tables = _iter_primes(fields.read_integer("engram_vocab_size", maximum=MAX_ROWS)), []
    for layer, row_count in zip(layers, row_counts, strict=True):
        moduli = tuple(itertools.islice(primes, column_count))
        row_count = validate_integer(f"engram_num_embeddings of layer {layer}", row_count, sum(moduli), MAX_ROWS)
        draws = np.random.default_rng(_SEED_FACTOR * layer).integers(0, (2**63 - 1) // key_count // 2, ngram_size)
        multipliers = tuple((2 * draws + 1).tolist())
        tables.append(TableSpec(layer, row_count, fields.read_integer("engram_head_dim"), multipliers, moduli))
    pad_id = fields.read_integer("engram_pad_token_id", minimum=0, maximum=vocab_size - 1)
    return NgramSpec(key_count, pad_id, tuple(tables))


def _iter_primes(start: int) -> Iterator[int]:
    for number in itertools.count(max(start, 2)):
        if (number % np.arange(2, math.isqrt(number) + 1)).all():
            yield number


def compute_token_map(tokenizer: Any) -> Array:
    """Number the tokens so that those get one number that differ only in case, accents or whitespace."""
    steps = [normalizers.NFKC(), normalizers.NFD(), normalizers.StripAccents(), normalizers.Lowercase()]
    normalizer = normalizers.Sequence([*steps, normalizers.Replace(Regex("[ \t\r\n]+"), " ")])
    strip, numbers_by_key, token_map = normalizers.Strip(), dict[str, int](), []
    for token_id in range(tokenizer.get_vocab_size()):
        if "\ufffd" in (text := tokenizer.decode([token_id], skip_special_tokens=False)):
            key = tokenizer.id_to_token(token_id)
        elif (key := normalizer.normalize_str(text)) != " ":
            key = strip.normalize_str(key) or text
        token_map.append(numbers_by_key.setdefault(key, len(numbers_by_key)))
    return np.array(token_map, np.int64)
