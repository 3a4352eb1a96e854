"""A checkpoint's layer, or its whole model, as a PyTorch module."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..graphs import Block
from ..graphs.block import TORCH_DTYPES
from ..graphs.decoder.eager import StackedExperts, StatefulAttention
from ..graphs.decoder.stages import RoutedExpert
from ..runtime.decoder.ngram_tables import compute_row_indices, list_ngrams
from ..runtime.format.files import StrPath
from ..runtime.format.options import Options, validate_integer
from .layer_selection import select_layers
from .ngram_files import read_token_map
from .options import check_tensor_volumes, make_layer_block, make_stage_block, resolve_options
from .source import CheckpointSource, open_source
from .whole_model import validate_whole_model_options


def load_block(
    source: StrPath, layer: int = 0, *, shard: int = 0, revision: str | None = None, **overrides: Any
) -> Block:
    """Return the block that `export` would trace, with its weights loaded, on the CPU. `overrides` are the options of
    `export`."""
    checkpoint_source = open_source(source, revision)
    options = resolve_options(checkpoint_source, overrides)
    (layer,) = selected_layers = select_layers([layer], range(len(checkpoint_source.layers)))
    check_tensor_volumes(checkpoint_source, selected_layers)
    checkpoint_source.validate_layers(selected_layers)
    checkpoint_source.fetch_layers(selected_layers)
    return _load_attention(checkpoint_source, layer, options, validate_integer("shard", shard, 0, options.shards - 1))


def load_model(source: StrPath, *, revision: str | None = None, **overrides: Any) -> nn.Module:
    """Return the model that `export(whole_model=True)` would write, with all its weights in the CPU's memory."""
    checkpoint = open_source(source, revision)
    decoder, layers = checkpoint.enable_whole_model(), range(len(checkpoint.layers))
    validate_whole_model_options(None, overrides)
    options = resolve_options(checkpoint, overrides)
    check_tensor_volumes(checkpoint, layers)
    checkpoint.validate_layers(layers)
    checkpoint.fetch_layers(layers)
    specs = {(spec.kind, spec.layer): spec for spec in decoder.stage_specs}

    def create_stage(kind: str, layer: int) -> nn.Module:
        if kind == "attention":
            return StatefulAttention(_load_attention(checkpoint, layer, options, 0))
        if kind == "ngram_table":
            return _StatefulNgramTable(checkpoint, layer, options)
        block = make_stage_block(checkpoint, spec := specs[kind, layer], options)
        if isinstance(block, RoutedExpert):
            loaders = (checkpoint.get_stage_weights(spec, index).read for index in range(spec.expert_count))
            return StackedExperts(block, (dict(block.pack(load_tensor)) for load_tensor in loaders))
        return block.load(checkpoint.get_stage_weights(spec).read)

    return checkpoint.create_decoder_module(create_stage)


class _StatefulNgramTable(nn.Module):
    """Reads each token's rows from the checkpoint, which may be larger than memory. Its state is the latest ids."""

    history: Tensor

    def __init__(self, source: CheckpointSource, layer: int, options: Options) -> None:
        super().__init__()
        assert source.decoder and source.decoder.ngram_spec
        self._source, self._table = source, source.decoder.ngram_spec.get_table(layer)
        self._token_map, self._pad_id = read_token_map(source), source.decoder.ngram_spec.pad_id
        self._dtype, shape = TORCH_DTYPES[options.dtype], (options.batch_size, len(self._table.multipliers) - 1)
        self.register_buffer("history", torch.zeros(shape, dtype=torch.int64), persistent=False)

    def forward(self, token_ids: Tensor, positions: Tensor, lengths: Tensor) -> Tensor:
        table, history_length = self._table, self.history.shape[1]
        ngrams = [
            list_ngrams(history.numpy(), ids.numpy(), position, history_length + 1, self._pad_id)
            for history, ids, position in zip(self.history, token_ids, positions.tolist(), strict=True)
        ]
        indices = compute_row_indices(self._token_map[np.concatenate(ngrams)], table.multipliers, table.moduli)
        rows = [self._source.read_table_rows(table, slice(x, x + 1)).to_float32() for x in indices.ravel().tolist()]
        self.history = torch.cat([self.history, token_ids], 1).gather(
            1, lengths[:, None] + torch.arange(history_length)
        )
        return torch.cat(rows).reshape(*token_ids.shape, -1).to(self._dtype)


def _load_attention(checkpoint: CheckpointSource, layer: int, options: Options, shard: int) -> Block:
    weights = checkpoint.get_layer_weights(layer)
    return make_layer_block(checkpoint, layer, options, shard, weights).load(weights.read)
