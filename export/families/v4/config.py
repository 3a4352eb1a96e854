"""DeepSeek-V4's config.json, as DeepSeek publishes it and as transformers saves it."""

import re
from typing import Any

from ....graphs import V4Config
from ...checkpoints.config_fields import ConfigFields
from .rope import read_rope

MAX_LAYERS = 1024
_KIND_BY_RATIO = {0: "window", 4: "csa", 128: "hca"}
_LAYER_TYPES = {
    "window": "sliding_attention",
    "csa": "compressed_sparse_attention",
    "hca": "heavily_compressed_attention",
}
_SIZE_FIELDS = (
    "hidden_size",
    "num_attention_heads",
    "head_dim",
    "q_lora_rank",
    "o_groups",
    "o_lora_rank",
    "sliding_window",
)
_INDEX_SIZE_FIELDS = ("index_n_heads", "index_head_dim", "index_topk")
# The attention-related fields that are parsed, or that cannot change the attention output.
COMMON_FIELDS = (
    "|".join((*_SIZE_FIELDS, *_INDEX_SIZE_FIELDS))
    + "|compress_(ratios|rope_theta)|rms_norm_eps|qk_rope_head_dim"
    + "|rope_(theta|scaling|parameters)|partial_rotary_factor|(original_)?max_position_embeddings|compression_config"
    + "|attention_dropout|output_attentions|_?attn_implementation.*|(vision|image|audio|mtp|dspark|hc|mlp)_.*"
)
_KNOWN_FIELD_PATTERN = re.compile(f"{COMMON_FIELDS}|compress_(rates|rate_csa|rate_hca)|layer_types")
_ATTENTION_FIELD_PATTERN = re.compile(
    "att(n|ention)|index|compress|window|(?<![a-z])(rope|lora)|rotary|yarn|alibi|position|sink|causal"
    "|norm_eps|qk|kv|softmax|query|key_value|head_dim|n_heads|layer_(config|types)|beta_(fast|slow)|mscale"
    "|(csa|hca|nsa|dsa|swa)_",
    re.IGNORECASE,
)


def read_v4_layer_configs(fields: ConfigFields) -> list[V4Config]:
    kinds = _read_layer_kinds(fields)
    configs = {kind: _read_layer_config(fields, kind) for kind in dict.fromkeys(kinds)}
    reject_unsupported_variants(fields, configs[kinds[0]])
    return [configs[kind] for kind in kinds]


def reject_unsupported_variants(
    fields: ConfigFields, config: V4Config, known_pattern: re.Pattern[str] = _KNOWN_FIELD_PATTERN
) -> None:
    """Raise ValueError for any attention-related field that is not known to leave the output unchanged. Serving engines
    and fine-tunes add such fields."""
    supported_values: dict[str, Any] = {
        "attention_bias": False,
        "is_causal": True,
        "num_key_value_heads": 1,
        "per_layer_config": {},
        "rope_interleave": True,
        "use_sliding_window": True,
        # IndexCache, with which a layer reuses an earlier one's selection.
        "use_index_cache": False,
        "index_topk_freq": 1,
        # Aliases of fields that are already parsed.
        "norm_eps": config.rms_norm_eps,
        "qk_nope_head_dim": config.head_dim - config.qk_rope_head_dim,
        "rope_head_dim": config.qk_rope_head_dim,
        "v_head_dim": config.head_dim,
        "window_size": config.sliding_window,
    }
    for name in fields:
        if name in supported_values:
            if (value := fields.get(name)) != supported_values[name]:
                raise ValueError(
                    f"{name} is {value!r}, but csaport supports only {supported_values[name]!r}: "
                    "remove the field to export with that value"
                )
        elif _ATTENTION_FIELD_PATTERN.search(name) and not known_pattern.fullmatch(name):
            raise ValueError(
                f"{name} is an unknown attention setting that may change the output: "
                "to export DeepSeek's own attention, remove the field"
            )


def _read_layer_kinds(fields: ConfigFields) -> list[str]:
    layer_count, kind_lists = fields.read_integer("num_hidden_layers", maximum=MAX_LAYERS), []
    kind_by_layer_type = {layer_type: kind for kind, layer_type in _LAYER_TYPES.items()}
    for name, kind_by_entry in (("compress_ratios", _KIND_BY_RATIO), ("layer_types", kind_by_layer_type)):
        if name in fields:
            entries = fields.read_list(name)[:layer_count]  # any additional entries are draft layers
            if len(entries) < layer_count:
                raise ValueError(f"{name} has {len(entries)} entries, but num_hidden_layers is {layer_count}")
            for entry in entries:
                if entry not in list(kind_by_entry):
                    raise ValueError(f"{name} contains {entry!r}, expected one of {', '.join(map(str, kind_by_entry))}")
            kind_lists.append([kind_by_entry[entry] for entry in entries])
    if not kind_lists:
        raise ValueError("compress_ratios (or layer_types) is missing")
    if kind_lists[0] != kind_lists[-1]:
        raise ValueError("compress_ratios and layer_types disagree")
    return kind_lists[0]


def _read_layer_config(fields: ConfigFields, kind: str) -> V4Config:
    ratio = next(ratio for ratio, name in _KIND_BY_RATIO.items() if name == kind)
    if ratio:
        ratio = fields.read_section("compress_rates").read_integer(_LAYER_TYPES[kind], ratio)
        ratio = fields.read_integer(f"compress_rate_{kind}", ratio)
    return V4Config(kind=kind, **read_common_settings(fields, ratio, kind == "csa", 1e-6))


def read_common_settings(fields: ConfigFields, ratio: int, has_indexer: bool, default_eps: float) -> dict[str, Any]:
    """Return the layer config arguments that V4 and V4.1 share."""
    rope = read_rope(fields, is_compressed=ratio > 0)
    return {
        "ratio": ratio,
        **{name: fields.read_integer(name) for name in _SIZE_FIELDS},
        **{name: fields.read_integer(name) if has_indexer else 0 for name in _INDEX_SIZE_FIELDS},
        "qk_rope_head_dim": rope.rotary_dim,
        "rms_norm_eps": fields.read_float("rms_norm_eps", default_eps),
        "rope_theta": rope.theta,
        "yarn": rope.yarn,
    }
