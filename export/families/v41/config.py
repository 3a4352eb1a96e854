"""DeepSeek-V4.1's config.json."""

import re
from collections.abc import Sequence
from typing import Any

from ....graphs import V41Config
from ....runtime.format.options import validate_integer
from ...checkpoints.config_fields import MAX_DIMENSION, ConfigFields
from ..v4.config import COMMON_FIELDS, MAX_LAYERS, read_common_settings, reject_unsupported_variants

_KV_FIELD, _INDEX_FIELD, _CANDIDATE_FIELD = "kv_source_layer_ids", "index_source_layer_ids", "candidate_source_layer_id"
_BLOCK_FIELDS = ("candidate_topk_blocks", "candidate_block_size")
_FIELD_BY_PORT = {
    "compressed": _KV_FIELD,
    "index_keys": _KV_FIELD,
    "selected": _INDEX_FIELD,
    "candidates": _CANDIDATE_FIELD,
}
_KNOWN_FIELD_PATTERN = re.compile(
    "|".join((COMMON_FIELDS, _KV_FIELD, _INDEX_FIELD, _CANDIDATE_FIELD, *_BLOCK_FIELDS, "engram_.*"))
)


def get_text_fields(fields: ConfigFields) -> ConfigFields:
    return fields.read_section("text_config") if "text_config" in fields else fields


def read_v41_layer_configs(root_fields: ConfigFields) -> list[V41Config]:
    fields = get_text_fields(root_fields)
    layer_count = fields.read_integer("num_hidden_layers", maximum=MAX_LAYERS)
    ratios = fields.read_list("compress_ratios")
    if len(ratios) < layer_count:
        raise ValueError(
            f"{fields.prefix}compress_ratios has {len(ratios)} entries, but num_hidden_layers is {layer_count}"
        )
    ratios = [validate_integer(f"each of {fields.prefix}compress_ratios", ratio, 0, 2) for ratio in ratios]
    kinds = _read_layer_kinds(fields, ratios)[:layer_count]
    candidate_layer = fields.read_integer(_CANDIDATE_FIELD, -1, minimum=-MAX_DIMENSION)
    if candidate_layer >= 0 and candidate_layer not in fields.read_list(_INDEX_FIELD, []):
        raise ValueError(
            f"{fields.prefix}{_CANDIDATE_FIELD} is {candidate_layer}, which has no indexer: it is not in {_INDEX_FIELD}"
        )

    layers, uses_candidates = list[V41Config](), False
    for layer, kind in enumerate(kinds):
        if kind in ("full", "reindex"):
            uses_candidates = kind == "reindex" and 0 <= candidate_layer < layer
        candidate_role = (
            "made" if layer == candidate_layer else "kept to" if uses_candidates and kind != "window" else "none"
        )
        layers.append(_read_layer_config(fields, kind, ratios[layer], candidate_role, candidate_layer >= 0))
        _validate_producers(fields, layers)
    for section in (fields, root_fields):
        reject_unsupported_variants(section, layers[0], _KNOWN_FIELD_PATTERN)
    _reject_conflicting_fields(root_fields, fields)
    return layers


def find_v41_producer_layers(layers: Sequence[V41Config], layer: int) -> dict[str, int]:
    """Map each shared input of `layer` to the nearest earlier layer that produces it, or to -1 if there is none."""
    return {
        port: next(
            (
                earlier_layer
                for earlier_layer in reversed(range(layer))
                if port in layers[earlier_layer].get_shared_output_names()
            ),
            -1,
        )
        for port in layers[layer].takes()
    }


def _read_layer_kinds(fields: ConfigFields, ratios: Sequence[int]) -> list[str]:
    """Return the kind of each layer in `ratios`, including any draft layers."""
    kv_layers, index_layers = (_read_layer_ids(fields, name, ratios) for name in (_KV_FIELD, _INDEX_FIELD))
    if missing_layers := kv_layers - index_layers:
        raise ValueError(
            f"layer {min(missing_layers)} is in {fields.prefix}{_KV_FIELD}, so it must also be in {_INDEX_FIELD}"
        )
    return [
        "full" if layer in kv_layers else "reindex" if layer in index_layers else "reuse" if ratio else "window"
        for layer, ratio in enumerate(ratios)
    ]


def _read_layer_ids(fields: ConfigFields, name: str, ratios: Sequence[int]) -> set[int]:
    layers = {
        validate_integer(f"each of {fields.prefix}{name}", layer, 0, len(ratios) - 1)
        for layer in fields.read_list(name, [])
    }
    if uncompressed_layers := [layer for layer in sorted(layers) if not ratios[layer]]:
        raise ValueError(
            f"{fields.prefix}{name} has layer {uncompressed_layers[0]}, whose ratio in compress_ratios is 0"
        )
    return layers


def _validate_producers(fields: ConfigFields, layers: Sequence[V41Config]) -> None:
    """Raise ValueError unless each shared input of `layers[-1]` has a producer with the same ratio."""
    layer, ratio = len(layers) - 1, layers[-1].ratio
    for port, producer in find_v41_producer_layers(layers, layer).items():
        name = fields.prefix + _FIELD_BY_PORT[port]
        if producer < 0:
            raise ValueError(f"layer {layer} has ratio {ratio}, but {name} has no layer before it")
        if (producer_ratio := layers[producer].ratio) != ratio:
            raise ValueError(
                f"layer {layer} has ratio {ratio}, but its producer in {name}, layer {producer}, "
                f"has ratio {producer_ratio}"
            )


def _read_layer_config(
    fields: ConfigFields, kind: str, ratio: int, candidate_role: str, has_candidate_blocks: bool
) -> V41Config:
    block_settings: dict[str, Any] = {
        name: fields.read_integer(name) if has_candidate_blocks and ratio else 1 for name in _BLOCK_FIELDS
    }
    return V41Config(
        kind=kind, **read_common_settings(fields, ratio, ratio > 0, 1e-20), candidates=candidate_role, **block_settings
    )


def _reject_conflicting_fields(root_fields: ConfigFields, fields: ConfigFields) -> None:
    for name in root_fields:
        if _KNOWN_FIELD_PATTERN.fullmatch(name) and name in fields and root_fields.get(name) != fields.get(name):
            raise ValueError(
                f"{name} ({root_fields.get(name)!r}) and {fields.prefix}{name} ({fields.get(name)!r}) disagree: "
                "remove one"
            )
