"""The fields of config.json that describe DSpark's draft layers, for V4 and V4.1."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from ....graphs import V4Config
from ....graphs.decoder import draft
from ....graphs.decoder.config import RoutingConfig
from ....graphs.decoder.draft_config import DraftAttentionConfig, DraftInputConfig, DraftKeysConfig, MarkovConfig
from ....runtime.format.options import validate_integer
from ...checkpoints.config_fields import ConfigFields
from ...reference import draft as reference
from ..decoder_family import DecoderStageSpec, DraftSpec
from .config import read_common_settings
from .decoder_config import MAX_EXPERTS

MAX_BLOCK_SIZE, MAX_DRAFT_LAYERS = 64, 16


class DraftVariant(NamedTuple):
    """A target layer's tap is the streams that enter the layer `tap_offset` after it."""

    version: float
    attention_class: type[V4Config]
    tap_offset: int
    routing_classes: Mapping[int, type[RoutingConfig]] = {}  # by top-k, where it is not RoutingConfig


def build_draft_spec(
    fields: ConfigFields, variant: DraftVariant, specs: Sequence[DecoderStageSpec], layer_count: int, is_rounded: bool
) -> DraftSpec:
    """Return the draft of `layer_count` layers for the decoder `specs`. Its layers are numbered after the decoder's."""
    head, first_layer = specs[-1], specs[-1].layer + 1
    templates = {spec.kind: spec for spec in specs if spec.layer == head.layer}
    streams, vocab_size, routing = head.config.streams, head.config.vocabulary, templates["expert_input"].config.routing
    layer_count = validate_integer("the number of draft layers", layer_count, 1, MAX_DRAFT_LAYERS)
    block_size = fields.read_integer("dspark_block_size", maximum=MAX_BLOCK_SIZE)
    tap_layers = [
        validate_integer("each of dspark_target_layer_ids", layer, 0, head.layer) + variant.tap_offset
        for layer in fields.read_list("dspark_target_layer_ids")
    ]
    if not tap_layers:
        raise ValueError("dspark_target_layer_ids is empty")
    expert_count = fields.read_integer("dspark_n_routed_experts", routing.experts, maximum=MAX_EXPERTS)
    top_k = fields.read_integer("dspark_num_experts_per_tok", routing.top_k)
    routing = variant.routing_classes.get(top_k, RoutingConfig)(expert_count, top_k, routing.scaling)
    attention = variant.attention_class(kind="window", **read_common_settings(fields, 0, False, streams.rms_norm_eps))
    keys_config = DraftKeysConfig(attention, variant.version * is_rounded)
    attention_config = DraftAttentionConfig(attention, block_size)
    layer_specs = [
        templates["attention_input"],
        DecoderStageSpec(0, "draft_keys", draft.DraftKeys, keys_config, reference.compute_draft_keys),
        DecoderStageSpec(
            0, "draft_attention", draft.DraftAttention, attention_config, reference.compute_draft_attention
        ),
        templates["expert_input"]._replace(config=replace(templates["expert_input"].config, routing=routing)),
        templates["shared_expert"],
        templates["experts"]._replace(expert_count=expert_count),
    ]
    input_config = DraftInputConfig(streams, len(tap_layers))
    markov_config = MarkovConfig(vocab_size, fields.read_integer("dspark_markov_rank", 256))
    input_spec = DecoderStageSpec(0, "draft_input", draft.DraftInput, input_config, reference.compute_draft_input)
    markov_spec = DecoderStageSpec(0, "draft_markov", draft.MarkovHead, markov_config, reference.compute_markov_head)
    indexed_specs = [
        (0, input_spec),
        *((index, spec) for index in range(layer_count) for spec in layer_specs),
        *((layer_count - 1, spec) for spec in (head, markov_spec)),
    ]
    return DraftSpec(
        [spec._replace(layer=first_layer + index, draft_index=index) for index, spec in indexed_specs],
        range(first_layer, first_layer + layer_count),
        tap_layers,
        block_size,
        fields.read_integer("dspark_noise_token_id", minimum=0, maximum=vocab_size - 1),
        attention.sliding_window,
    )
