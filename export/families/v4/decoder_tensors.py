"""The checkpoint keys of the decoder's tensors, in DeepSeek's published scheme and in transformers' scheme."""

import re
from collections.abc import Collection, Container
from dataclasses import dataclass
from typing import Any

from ....runtime.errors import InputError
from ...checkpoints.checkpoint import Checkpoint
from ...checkpoints.stored_tensor import StoredTensor
from ...checkpoints.tensor_file import TensorHeader
from ..checkpoint_tensor import CheckpointTensor
from ..decoder_family import DecoderStageSpec
from .expert_formats import DeclaredFormat, ExpertMatrix
from .tensors import ScaledTensor, find_scale_key, find_unique_key

_PROJECTIONS = {"w1.weight": "gate_proj", "w3.weight": "up_proj", "w2.weight": "down_proj"}
_GATE_NAMES = {"gate.weight": "weight", "gate.bias": "e_score_correction_bias", "gate.tid2eid": "tid2eid"}
_SUBLAYERS = {"attention_input": ("attn", "input"), "expert_input": ("ffn", "post_attention")}
_EMBEDDING_KEYS = ["embed.weight", "embed_tokens.weight"]
_MARKOV_NAMES = {"embed.weight": ("embed", "markov_w1"), "head.weight": ("head", "markov_w2")}  # V4.1's and V4's
_GROUP_PATTERN = re.compile(r"wo_a\.(\d+)\.weight")


def locate_decoder_tensors(
    checkpoint_keys: Collection[str],
    spec: DecoderStageSpec,
    expert_index: int,
    block_shape: tuple[int, int],
    has_tied_embeddings: bool,
    declared_format: DeclaredFormat,
) -> dict[str, CheckpointTensor]:
    """Find the tensors of `spec`. If `has_tied_embeddings`, a missing head falls back to the embedding."""
    tensors: dict[str, CheckpointTensor] = {}
    for name, shape in spec.config.get_tensor_shapes().items():
        keys, is_expert = _add_key_prefixes(get_checkpoint_keys(spec, expert_index, name)), name in _PROJECTIONS
        key = find_unique_key([*keys, *(f"{key}_packed" for key in keys if is_expert)], checkpoint_keys)
        if key is None and (spec.kind, name) == ("head", "head.weight") and has_tied_embeddings:
            key = find_unique_key(_add_key_prefixes(_EMBEDDING_KEYS), checkpoint_keys)
        if key is not None and (group := _GROUP_PATTERN.fullmatch(name)):
            group_count, scale_key = spec.config.attention.o_groups, find_scale_key(key, checkpoint_keys)
            matrix = ScaledTensor(key, scale_key, (group_count * shape[0], shape[1]), block_shape, group_count)
            tensors[name] = _RowSlice(matrix, slice(int(group[1]) * shape[0], (int(group[1]) + 1) * shape[0]))
        elif key is not None:
            tensor = ScaledTensor(
                key, find_scale_key(key, checkpoint_keys) if len(shape) == 2 else None, shape, block_shape
            )
            tensors[name] = (
                ExpertMatrix.from_scaled_tensor(tensor, declared_format, checkpoint_keys) if is_expert else tensor
            )
        elif spec.kind == "experts" and (
            stacked := _locate_stacked_expert(checkpoint_keys, spec, expert_index, name, block_shape, declared_format)
        ):
            tensors[name] = stacked
        else:
            hint = _describe_other_format(checkpoint_keys, keys) if len(shape) == 2 else ""
            raise InputError(f"tensor {keys[0]} ({keys[-1]}) is missing from the checkpoint{hint}")
    return tensors


def _describe_other_format(checkpoint_keys: Collection[str], keys: list[str]) -> str:
    """Describe the tensors of the module of `keys`, or of its stacked experts, which indicate its storage format."""
    modules = [key.removesuffix("weight") for key in keys]
    stacked_prefixes = [re.sub(r"experts\.\d+\..*", "experts.", key) for key in keys]
    siblings = [key for key in checkpoint_keys if key.startswith(tuple(modules))] or [
        key for key in checkpoint_keys if key.startswith(tuple(stacked_prefixes)) and not re.search(r"experts\.\d", key)
    ]
    if not siblings:
        return ""
    return f". It has {', '.join(sorted(siblings)[:4])}, which is not a complete supported format"


def _add_key_prefixes(names: list[str]) -> list[str]:
    return [prefix + name for name in names for prefix in ("", "model.")]


def get_checkpoint_keys(spec: DecoderStageSpec, expert_index: int, name: str) -> list[str]:
    """Return the candidate checkpoint keys of tensor `name`, with the published key first."""
    suffix = name.removeprefix("hc_")
    if spec.kind == "embedding":
        return _EMBEDDING_KEYS
    if spec.kind == "head":
        if name == "head.weight":
            return [name, "lm_head.weight"]
        names = [name] if name == "norm.weight" else [f"hc_head_{suffix}", f"hc_head.{name}"]
        return names if spec.draft_index is None else [_get_layer_prefix(spec) + name for name in names]
    if spec.kind == "engram":
        names = [f"engram.{name}"]
    elif spec.kind == "draft_input":
        names = [name]
    elif spec.kind == "draft_markov":
        names = [f"markov_head.{module}.weight" for module in _MARKOV_NAMES[name]]
    elif spec.kind in ("draft_keys", "draft_attention"):
        names = [f"attn.{_GROUP_PATTERN.sub('wo_a.weight', name)}"]
    elif name in _PROJECTIONS:
        expert = f"experts.{expert_index}" if spec.kind == "experts" else "shared_experts"
        names = [f"ffn.{expert}.{name}", f"mlp.{expert}.{_PROJECTIONS[name]}.weight"]
    elif name in _GATE_NAMES:
        names = [f"ffn.{name}", f"mlp.gate.{_GATE_NAMES[name]}"]
    else:
        sublayer, norm = _SUBLAYERS[spec.kind]
        names = [f"hc_{sublayer}_{suffix}", f"{sublayer}_hc.{suffix}"]
        names = [f"{sublayer}_norm.weight", f"{norm}_layernorm.weight"] if name == "norm.weight" else names
    return [_get_layer_prefix(spec) + name for name in names]


def _get_layer_prefix(spec: DecoderStageSpec) -> str:
    return f"layers.{spec.layer}." if spec.draft_index is None else f"mtp.{spec.draft_index}."


def _locate_stacked_expert(
    checkpoint_keys: Container[str],
    spec: DecoderStageSpec,
    expert_index: int,
    name: str,
    block_shape: tuple[int, int],
    declared_format: DeclaredFormat,
) -> CheckpointTensor | None:
    """Locate an expert in transformers' layout: two tensors per layer, with w1's rows before w3's."""
    row_count, column_count = spec.config.get_tensor_shapes()[name]
    stem, matrix_count = ("down_proj", 1) if name == "w2.weight" else ("gate_up_proj", 2)
    key = find_unique_key(_add_key_prefixes([f"{_get_layer_prefix(spec)}mlp.experts.{stem}"]), checkpoint_keys)
    if key is None:
        return None
    scale_key = find_unique_key([f"{key}_scale_inv", f"{key}_scale"], checkpoint_keys)
    first_row = row_count * (name == "w3.weight")
    fused_matrix = ExpertMatrix(
        ScaledTensor(key, scale_key, (matrix_count * row_count, column_count), block_shape), declared_format
    )
    return _StackedExpertSlice(fused_matrix, spec.expert_count, expert_index, slice(first_row, first_row + row_count))


@dataclass
class _RowSlice(CheckpointTensor):
    matrix: ScaledTensor
    rows: slice

    @property
    def keys(self) -> tuple[str, ...]:
        return self.matrix.keys

    def validate_checkpoint(self, checkpoint: Checkpoint) -> None:
        self.matrix.validate_checkpoint(checkpoint)

    def load(self, load_tensor: Any) -> StoredTensor:
        return self.matrix.load(load_tensor).slice_rows(self.rows)


@dataclass
class _StackedExpertSlice(CheckpointTensor):
    """The slice `rows` of matrix `expert_index`, in a tensor that stacks `expert_count` matrices on axis 0."""

    matrix: ExpertMatrix
    expert_count: int
    expert_index: int
    rows: slice

    @property
    def keys(self) -> tuple[str, ...]:
        return self.matrix.keys

    def validate_checkpoint(self, checkpoint: Checkpoint) -> None:
        def get_header(name: str, dtypes: Collection[str], *shapes: tuple[int, ...]) -> TensorHeader:
            return checkpoint.get_header(name, dtypes, *((self.expert_count, *shape) for shape in shapes))

        self.matrix.check_headers(get_header)

    def load(self, load_tensor: Any) -> StoredTensor:
        return self.matrix.load(lambda key: load_tensor(key, self.expert_index)).slice_rows(self.rows)
