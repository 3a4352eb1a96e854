"""Parses a config's RoPE fields. Rejects any form that transformers and DeepSeek's model interpret differently."""

import math
from typing import NamedTuple

from ....graphs import Yarn
from ...checkpoints.config_fields import ConfigFields

_BASE_KEYS = {"type", "rope_type", "rope_theta", "partial_rotary_factor"}
_YARN_KEYS = {"factor", "original_max_position_embeddings", "beta_fast", "beta_slow", "attention_factor", "truncate"}
_IGNORED_KEYS = {"mscale", "mscale_all_dim"}  # by both implementations, once attention_factor is determined


class RopeConfig(NamedTuple):
    rotary_dim: int
    theta: float
    yarn: Yarn | None


def read_rope(fields: ConfigFields, is_compressed: bool) -> RopeConfig:
    rope = fields.read_section("rope_scaling" if fields.get("rope_scaling", {}) else "rope_parameters")
    return (
        _read_nested_rope(fields, rope, is_compressed)
        if "main" in rope and "compress" in rope
        else _read_flat_rope(fields, rope, is_compressed)
    )


def _read_theta(fields: ConfigFields, is_compressed: bool) -> tuple[str, float]:
    name, default = ("compress_rope_theta", 16e4) if is_compressed else ("rope_theta", 1e4)
    return name, fields.read_float(name, default, exclusive_minimum=1)


def _read_flat_rope(fields: ConfigFields, rope: ConfigFields, is_compressed: bool) -> RopeConfig:
    """Parse DeepSeek's flat format, in which scaling applies only to compressed layers."""
    thetas = dict(_read_theta(fields, use_compressed) for use_compressed in (False, True))
    if "rope_theta" in rope and rope.read_float("rope_theta") not in thetas.values():
        raise ValueError(
            f"{rope.prefix}rope_theta is ignored in that section: set {' or '.join(thetas)} at the top level"
        )
    if "qk_rope_head_dim" not in fields and "partial_rotary_factor" not in fields:
        raise ValueError("qk_rope_head_dim (or partial_rotary_factor) is missing")
    yarn = _read_yarn(fields, rope, has_implicit_factor=not rope.is_null("attention_factor"))
    return RopeConfig(
        _read_rotary_dim(fields, rope), _read_theta(fields, is_compressed)[1], yarn if is_compressed else None
    )


def _read_nested_rope(fields: ConfigFields, nested_fields: ConfigFields, is_compressed: bool) -> RopeConfig:
    """Parse transformers' nested format, in which missing fields get generic defaults, not DeepSeek-V4's."""
    _reject_unknown_keys(nested_fields, {"main", "compress", *_BASE_KEYS})
    rope = nested_fields.read_section("compress" if is_compressed else "main")
    name, theta = _read_theta(fields, is_compressed)
    if "rope_theta" not in rope and theta != (fallback_theta := _read_theta(fields, False)[1]):
        raise ValueError(
            f"{rope.prefix}rope_theta is missing, so transformers uses {fallback_theta:g} and DeepSeek {theta:g}: "
            f"set it to the value that the model was trained with"
        )
    section_theta = rope.read_float("rope_theta", theta, exclusive_minimum=1)
    if name in fields and section_theta != theta:
        raise ValueError(
            f"{rope.prefix}rope_theta ({section_theta:g}) and {name} ({theta:g}) disagree: set both to the same value"
        )
    if not is_compressed and _read_scaling_type(rope) == "yarn":
        raise ValueError(
            f"{rope.prefix}rope_type is 'yarn', as transformers 5.8.0 saved it, but DeepSeek-V4's window layers have "
            "no scaling: keep only its rope_theta and partial_rotary_factor"
        )
    rotary_dim = _read_rotary_dim(fields, rope)
    is_factor_missing = all("partial_rotary_factor" not in section for section in (fields, rope))
    if is_factor_missing and rotary_dim != fields.read_integer("head_dim"):
        raise ValueError(
            f"{rope.prefix}partial_rotary_factor is missing, so transformers may rotate every channel: "
            f"set it to {rotary_dim / fields.read_integer('head_dim')}"
        )
    return RopeConfig(rotary_dim, section_theta, _read_yarn(fields, rope, has_implicit_factor=False))


def _read_rotary_dim(fields: ConfigFields, rope: ConfigFields) -> int:
    rotary_dims: set[float] = {fields.read_integer("qk_rope_head_dim")} if "qk_rope_head_dim" in fields else set()
    for section in (fields, rope):
        if "partial_rotary_factor" in section:  # rounded down, as transformers does
            rotary_dims.add(math.floor(fields.read_integer("head_dim") * section.read_float("partial_rotary_factor")))
    if len(rotary_dims) > 1:
        raise ValueError(
            f"qk_rope_head_dim and partial_rotary_factor disagree: they imply {sorted(rotary_dims)} channels"
        )
    if not any(rotary_dims):
        raise ValueError("qk_rope_head_dim (or partial_rotary_factor) is missing")
    return int(rotary_dims.pop())


def _read_scaling_type(rope: ConfigFields) -> object:
    scaling_type = rope.get("rope_type", rope.get("type", "" if "factor" in rope else "default"))
    if rope.get("type", scaling_type) != scaling_type:
        raise ValueError(
            f"{rope.prefix}type ({rope.get('type')!r}) and {rope.prefix}rope_type ({scaling_type!r}) "
            "disagree: remove one"
        )
    return scaling_type


def _read_yarn(fields: ConfigFields, rope: ConfigFields, has_implicit_factor: bool) -> Yarn | None:
    if (scaling_type := _read_scaling_type(rope)) == "default":
        _reject_unknown_keys(rope, _BASE_KEYS)
        return None
    if scaling_type != "yarn":
        raise ValueError(f"{rope.prefix}type is {scaling_type!r}, expected 'yarn' or 'default'")
    _reject_unknown_keys(rope, _BASE_KEYS | _YARN_KEYS | _IGNORED_KEYS)
    if "attention_factor" not in rope and not has_implicit_factor:
        raise ValueError(
            f"{rope.prefix}attention_factor is missing, so transformers scales cos and sin and DeepSeek does "
            "not: set it to 1.0"
        )
    if rope.read_float("attention_factor", 1) != 1 or rope.get("truncate", True) is not True:
        raise ValueError(
            f"DeepSeek-V4's YaRN requires {rope.prefix}attention_factor 1 and {rope.prefix}truncate true, "
            f"got {rope.get('attention_factor', 1)!r} and {rope.get('truncate', True)!r}"
        )
    original_length = rope.read_integer(name := "original_max_position_embeddings")
    if fields.read_integer(name, original_length) != original_length:
        raise ValueError(
            f"{name} ({fields.read_integer(name)}) and {rope.prefix}{name} ({original_length}) disagree: "
            "set both to the same value"
        )
    return Yarn(
        rope.read_float("factor"), original_length, rope.read_float("beta_fast", 32), rope.read_float("beta_slow", 1)
    )


def _reject_unknown_keys(rope: ConfigFields, known_keys: set[str]) -> None:
    for name in rope:
        if name not in known_keys:
            raise ValueError(f"{rope.prefix}{name} is not a field of this RoPE type: remove it if it is unused")
