"""The non-attention fields of DeepSeek-V4's config.json."""

from typing import Any, NamedTuple

from ....graphs.decoder import stages
from ....graphs.decoder.config import (
    EmbeddingConfig,
    ExpertConfig,
    HeadConfig,
    HyperConnectionConfig,
    InputConfig,
    RoutingConfig,
)
from ...checkpoints.config_fields import ConfigFields
from ...reference import decoder as reference
from ..decoder_family import DecoderStageSpec

MAX_STREAMS, MAX_ITERATIONS, MAX_EXPERTS = 16, 256, 4096
# Any other value describes an architecture that csaport does not implement.
_SUPPORTED_VALUES: dict[str, Any] = {
    "hidden_act": "silu",
    "scoring_func": "sqrtsoftplus",
    "topk_method": "noaux_tc",
    "norm_topk_prob": True,
    "n_shared_experts": 1,
    "mlp_bias": False,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 0,
    "moe_layer_freq": 1,
    "final_logit_softcapping": 0,
}


class DecoderVariant(NamedTuple):
    """Where a model's decoder may differ from V4's."""

    streams_class: type[HyperConnectionConfig] = HyperConnectionConfig
    routing_class: type[RoutingConfig] = RoutingConfig
    default_norm_eps: float = 1e-6
    default_hash_layer_count: int = 3


def build_stage_specs(fields: ConfigFields, variant: DecoderVariant) -> list[DecoderStageSpec]:
    """Return the specs in execution order. The embedding belongs to the first layer, and the head to the last."""
    for name, supported_value in _SUPPORTED_VALUES.items():
        if fields.get(name, supported_value) != supported_value:
            raise ValueError(f"{name} is {fields.get(name)!r}, but csaport supports only {supported_value!r}")
    hidden_size, vocab_size = fields.read_integer("hidden_size"), fields.read_integer("vocab_size")
    streams = variant.streams_class(
        hidden_size,
        fields.read_integer("hc_mult", 4, maximum=MAX_STREAMS),
        fields.read_integer("hc_sinkhorn_iters", 20, maximum=MAX_ITERATIONS),
        fields.read_float("hc_eps", 1e-6),
        fields.read_float("rms_norm_eps", variant.default_norm_eps),
    )
    expert_config = ExpertConfig(hidden_size, fields.read_integer("moe_intermediate_size"), _read_swiglu_limit(fields))
    expert_count = fields.read_integer("n_routed_experts", maximum=MAX_EXPERTS)
    top_k = fields.read_integer("num_experts_per_tok")
    scaling_factor = fields.read_float("routed_scaling_factor", 1.5)
    hash_routing_flags = _read_hash_routing_flags(fields, variant.default_hash_layer_count)

    specs = [
        DecoderStageSpec(
            0, "embedding", stages.Embedding, EmbeddingConfig(streams, vocab_size), reference.compute_embedding
        )
    ]
    for layer, uses_hash_routing in enumerate(hash_routing_flags):
        routed_config = InputConfig(
            streams,
            variant.routing_class(expert_count, top_k, scaling_factor, vocab_size if uses_hash_routing else None),
        )
        specs += [
            DecoderStageSpec(
                layer, "attention_input", stages.SublayerInput, InputConfig(streams), reference.compute_sublayer_input
            ),
            DecoderStageSpec(
                layer, "expert_input", stages.SublayerInput, routed_config, reference.compute_sublayer_input
            ),
            DecoderStageSpec(layer, "shared_expert", stages.SharedExpert, expert_config, reference.compute_expert),
            DecoderStageSpec(
                layer, "experts", stages.RoutedExpert, expert_config, reference.compute_expert, expert_count
            ),
        ]
    return [
        *specs,
        DecoderStageSpec(
            len(hash_routing_flags) - 1, "head", stages.Head, HeadConfig(streams, vocab_size), reference.compute_head
        ),
    ]


def _read_swiglu_limit(fields: ConfigFields) -> float:
    """Return `swiglu_limit`, or 0 for no clamping, as in DeepSeek's model."""
    return (
        0.0
        if fields.is_null("swiglu_limit") or fields.get("swiglu_limit", 1) == 0
        else fields.read_float("swiglu_limit", 10)
    )


def _read_hash_routing_flags(fields: ConfigFields, default_count: int) -> list[bool]:
    layer_count = fields.read_integer("num_hidden_layers")
    flags_from_count = [
        layer < fields.read_integer("num_hash_layers", default_count, minimum=0) for layer in range(layer_count)
    ]
    if "mlp_layer_types" not in fields:
        return flags_from_count
    layer_types = fields.read_list("mlp_layer_types")[:layer_count]
    if len(layer_types) < layer_count or any(kind not in ("hash_moe", "moe") for kind in layer_types):
        raise ValueError(
            f"mlp_layer_types must be hash_moe or moe for each of the {layer_count} layers, got {layer_types}"
        )
    flags_from_types = [kind == "hash_moe" for kind in layer_types]
    if "num_hash_layers" in fields and flags_from_types != flags_from_count:
        raise ValueError("num_hash_layers and mlp_layer_types disagree")
    return flags_from_types
