"""Stages with shared inputs, and stateless stages, use the same writer and runtime as all other stages."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch

from csaport.export.options import create_block_settings, resolve_options
from csaport.export.source import Weights, open_source
from csaport.export.tracing.stage_writer import StageWriter
from csaport.graphs import Block
from csaport.graphs.block import Cost, Port
from csaport.runtime import InputError, Session, Stack
from csaport.runtime.format.manifest import Manifest

from ..helpers import assert_close, copy_directory, sample_normal

SOURCE = open_source("preset:tiny")


@dataclass(frozen=True)
class EmptyConfig:
    pass


class StatelessBlock(Block):
    """A block without state or positions. Each token's inputs are a matrix and an id."""

    supported_options, kind = frozenset({"max_context", "chunk_size"}), "streams"

    def __init__(self, config, settings):
        super().__init__(settings)
        self.config = config

    def get_input_ports(self, tokens):
        batch_size = self.settings.batch_size
        return [
            Port("streams", (batch_size, tokens, 4, 6), torch.float32),
            Port("ids", (batch_size, tokens), torch.int64),
        ]

    def forward(self, streams, ids, context):
        return {"output": streams.mT + ids[..., None, None] + 1}

    def estimate_cost(self, tokens, context):
        return Cost(10**8 * tokens * self.settings.batch_size, 0)


def write_export(output_directory, create_stages, **options):
    options = resolve_options(SOURCE, {"max_context": 400, "batch_size": 2} | options)
    manifest = Manifest(
        csaport_version="", source=SOURCE.identity, config={}, options=options, session_options={}, layers=[]
    )
    writer = StageWriter(output_directory, options, uses_kernels=False)
    for layer, (block, weights) in enumerate(create_stages(create_block_settings(options, 0))):
        manifest.add_layer(writer.write_stage(Path(f"layer_{layer}"), layer, block, lambda _, weights=weights: weights))
    manifest.save(output_directory)
    return output_directory


def test_a_port_bound_to_an_incompatible_buffer_is_rejected(create_export, tmp_path):
    manifest = Manifest.load(
        export_directory := copy_directory(create_export("v41", tune="gpu", verify=False), tmp_path)
    )
    for buffer, message in [
        ("layer_1.shard_0.index_keys", "does not fit"),
        ("layer_3.shard_0.compressed", "no earlier"),
    ]:
        manifest.layers[2].bindings["compressed"] = buffer
        manifest.save(export_directory)
        with pytest.raises(InputError, match=message):
            Stack(export_directory)


def test_a_stateless_stage_has_step_sizes_and_accepts_inputs_of_any_rank_and_dtype(tmp_path):
    write_export(tmp_path, lambda settings: [(StatelessBlock(EmptyConfig(), settings), Weights([], None, str))])
    assert sorted(graph.tokens for graph in Manifest.load(tmp_path).layers[0].graphs) == [1, 2, 4, 8, 32, 128]
    streams, ids = sample_normal(2, 300, 4, 6), np.arange(600).reshape(2, 300)
    y = Session(tmp_path).run(streams, [300, 7], ids=ids)
    expected = streams.swapaxes(2, 3) + ids[..., None, None] + 1
    assert_close(y[0], expected[0])
    assert_close(y[1, :7], expected[1, :7])
    assert not y[1, 7:].any()
