"""The non-attention stages of the DeepSeek-V4 decoder, as a family."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch

from ....graphs import V4Config
from ....graphs.decoder.config import ExpertConfig, MixtureConfig
from ....graphs.decoder.model import Decoder, LayerStructure, StageFactory
from ....graphs.decoder.qmoe import QmoeExperts
from ....graphs.parts.signed_int8 import ResidualRowCapacity
from ....runtime.format.options import MAX_CONTEXT
from ....runtime.format.stages import Array, Stage
from ...checkpoints.config_fields import ConfigFields
from ...checkpoints.stored_tensor import FP4_BLOCK, StoredTensor, StoredTensorLoader
from ...reference.decoder import compute_expert_mixture
from ...reference.results import Arrays
from ...stored_rows import PackedFp4Rows, StoredRows, open_stored_rows, open_transposed_fp4_rows
from ..checkpoint_tensor import CheckpointTensor
from ..decoder_family import DecoderFamily, DecoderStageSpec, DraftSpec
from . import decoder_tensors
from .draft_config import DraftVariant, build_draft_spec
from .expert_formats import read_declared_format

_DRAFT_KEY_PATTERN = re.compile(r"(?:model\.)?mtp\.(\d{1,9})\.")
# Draft layers, which are optional, and vision modules.
_UNUSED_KEY_PATTERN = re.compile(r"(?:model\.)?(?:(?:mtp|vision\w*|visual|aligner|image\w*)\b|layers\.(\d{1,9})\.)")
# The router bias for image tokens, and the one that Flash-Vision-Exp stores in hash layers, where text does not use it.
_ROUTER_BIAS_PATTERN = re.compile(
    r"(?:model\.)?layers\.(\d{1,9})\.(?:ffn|mlp)\.gate\.(?:e_score_correction_)?bias(_vl)?"
)
_STORED_MODULES = {"embed.weight": "embed", "head.weight": "head", "w1.weight": "w13", "w3.weight": "w13"}
_STORED_MODULES |= {"w2.weight": "w2", "gate.weight": "router.gate", "gate.bias": "router.bias"}
_STORED_MODULES |= {"gate.tid2eid": "router.table", "wkv.weight": "wkv"}
_DRAFT_MATRIX_PATTERN = re.compile(r"(main_proj|wq_a|wq_b|wo_a\.\d+|wo_b)\.weight")
_UNIFORM_RANGES = {"norm.weight": (0.3, 1.7), "hc_base": (-1, 1), "hc_scale": (0.5, 1.5), "gate.bias": (-0.1, 0.1)}
_UNIFORM_RANGES |= {f"{name}_norm.weight": (0.3, 1.7) for name in ("main", "q", "kv")} | {"attn_sink": (-1.5, 2.5)}


class V4Decoder(DecoderFamily):
    draft_variant = DraftVariant(4.0, V4Config, 1)

    def __init__(self, fields: ConfigFields, stage_specs: list[DecoderStageSpec], block_shape: tuple[int, int]) -> None:
        self.stage_specs, self.vocab_size = stage_specs, fields.read_integer("vocab_size")
        self.bos = next(iter(fields.read_token_ids("bos_token_id", [0], self.vocab_size)), None)
        self.eos = fields.read_token_ids("eos_token_id", [1], self.vocab_size)
        self._fields = fields
        self._declared_format = read_declared_format(fields)
        self.declares_fp4 = self._declared_format == (True, None)
        self._block_shape, self._has_tied_embeddings = block_shape, fields.get("tie_word_embeddings", False)

    def create_draft_spec(self, list_keys: Callable[[], Collection[str] | None], is_rounded: bool) -> DraftSpec | None:
        """The tensors give the number of layers: V4-Flash-0731 has three, and a `num_nextn_predict_layers` of 1."""
        if not self._fields.get("dspark_block_size", 0):
            return None
        if (keys := list_keys()) is None:
            layer_count = self._fields.read_integer("num_nextn_predict_layers")
        elif {"mtp.0.main_proj.weight", "model.mtp.0.main_proj.weight"}.isdisjoint(keys):
            return None
        else:
            layer_count = 1 + max(int(match[1]) for match in map(_DRAFT_KEY_PATTERN.match, keys) if match)
        return build_draft_spec(self._fields, self.draft_variant, self.stage_specs, layer_count, is_rounded)

    def create_module(self, create_stage: StageFactory, producer_layers: Sequence[Mapping[str, int]]) -> Decoder:
        configs = {(spec.kind, spec.layer): spec.config for spec in self.stage_specs}
        structures = [
            LayerStructure(
                bool(configs["expert_input", layer].routing.vocabulary), ("engram", layer) in configs, producers
            )
            for layer, producers in enumerate(producer_layers)
        ]
        return Decoder(create_stage, structures)

    def locate_tensors(
        self, checkpoint_keys: Collection[str], spec: DecoderStageSpec, expert_index: int
    ) -> dict[str, CheckpointTensor]:
        return decoder_tensors.locate_decoder_tensors(
            checkpoint_keys, spec, expert_index, self._block_shape, self._has_tied_embeddings, self._declared_format
        )

    def is_unused_tensor(self, key: str) -> bool:
        if bias := _ROUTER_BIAS_PATTERN.fullmatch(key):
            routers = (spec for spec in self.stage_specs if (spec.kind, spec.layer) == ("expert_input", int(bias[1])))
            return bool(bias[2]) or all(router.config.routing.vocabulary for router in routers)
        match = _UNUSED_KEY_PATTERN.match(key)
        return match is not None and (match[1] is None or int(match[1]) > self.stage_specs[-1].layer)

    def generate_tensor(self, spec: DecoderStageSpec, name: str, rng: np.random.Generator) -> StoredTensor:
        """Generate the tensor `name` in the dtype of the published checkpoint."""
        shape = spec.config.get_tensor_shapes()[name]
        if name in _UNIFORM_RANGES:
            return StoredTensor(torch.from_numpy(rng.uniform(*_UNIFORM_RANGES[name], shape)).float())
        if name == "gate.tid2eid":
            first_expert, offsets = rng.integers(spec.config.routing.experts, size=(shape[0], 1)), np.arange(shape[1])
            return StoredTensor(torch.from_numpy((first_expert + offsets) % spec.config.routing.experts))
        std = 1 if name == "embed.weight" else shape[1] ** -0.5
        if spec.kind == "experts" and self.declares_fp4:
            packed_values = np.frombuffer(bytearray(rng.bytes(shape[0] * shape[1] // 2)), np.int8).reshape(shape[0], -1)
            exponents = np.round(np.log2(std / 3)) + rng.integers(-1, 2, (shape[0], shape[1] // FP4_BLOCK[1]))
            return StoredTensor(
                torch.from_numpy(packed_values), torch.from_numpy(2**exponents).float(), FP4_BLOCK, is_fp4=True
            )
        matrix = torch.empty(shape, dtype=torch.bfloat16)
        for chunk in matrix.split(2048):
            chunk.copy_(torch.from_numpy(rng.standard_normal(chunk.shape, np.float32)).mul_(std))
        return StoredTensor(matrix)

    def complete_spec(self, spec: DecoderStageSpec, expert_loaders: Iterable[StoredTensorLoader]) -> DecoderStageSpec:
        """Keep a stage's experts in FP4 if all are FP4, using the largest residual row capacity that any needs."""
        if not isinstance(spec.config, ExpertConfig):
            return spec
        capacities = []
        for load_tensor in expert_loaders:
            scales = [tensor.get_fp4_scales() for tensor in map(load_tensor, ("w1.weight", "w3.weight", "w2.weight"))]
            w1, w3, w2 = scales
            if w1 is None or w3 is None or w2 is None:
                return spec
            capacities.append([ResidualRowCapacity.from_scales(w1, w3), ResidualRowCapacity.from_scales(w2)])
        w13_capacity, w2_capacity = (ResidualRowCapacity(*map(int, capacity)) for capacity in np.max(capacities, 0))
        return spec._replace(config=replace(spec.config, fp4=(w13_capacity, w2_capacity)))

    def with_qmoe(self, spec: DecoderStageSpec) -> DecoderStageSpec:
        top_k = self._fields.read_integer("num_experts_per_tok")
        if spec.draft_index is not None:
            top_k = self._fields.read_integer("dspark_num_experts_per_tok", top_k)
        config = MixtureConfig(spec.config, spec.expert_count, top_k)
        return spec._replace(block=QmoeExperts, config=config, reference=compute_expert_mixture)

    def open_stored_tensors(
        self, spec: DecoderStageSpec, stage: Stage, arrays: Arrays, is_fp4: bool
    ) -> Mapping[str, StoredRows]:
        if stage.uses_qmoe:
            return _split_fp4_expert(*(PackedFp4Rows(arrays[x], arrays[f"{x}_scale"]) for x in ("w13", "w2")))
        if "w2.fp4" in arrays:
            w13, w2 = (open_transposed_fp4_rows(arrays[f"{x}.fp4"], arrays[f"{x}.exponents"]) for x in ("w13", "w2"))
            return _split_fp4_expert(w13, w2)
        shapes = spec.config.get_tensor_shapes()
        is_exact = stage.records.exact if stage.records else stage.kind == "shared_expert" and is_fp4
        modules = _STORED_MODULES | {x[0]: x[1] for x in map(_DRAFT_MATRIX_PATTERN.fullmatch, shapes) if x}
        return {
            name: open_stored_rows(arrays, module, shapes[name][0] if name == "w3.weight" else 0, is_exact)
            for name, module in modules.items()
            if name in shapes
        }

    def generate_inputs(
        self, spec: DecoderStageSpec, shapes: Mapping[str, tuple[int, ...]], rng: np.random.Generator
    ) -> Arrays:
        """Generate tokens of varied magnitude: some small enough for epsilon to matter, and some large enough to reach
        an expert's clamp `limit`."""
        inputs: dict[str, Array] = {}
        for name, shape in shapes.items():
            magnitude = rng.choice([1e-3, 1, 3, 12], (shape[0], *[1] * (len(shape) - 1)), p=[0.1, 0.5, 0.2, 0.2])
            if name == "token_ids":
                inputs[name] = rng.integers(self.vocab_size, size=shape)
                inputs[name][0] = rng.choice([0, self.vocab_size - 1])
            elif name == "token_positions":
                starts = rng.integers(rng.choice([4, 256, MAX_CONTEXT // 16], shape[0])).reshape(magnitude.shape)
                inputs[name] = starts + (np.arange(shape[1]) if shape[1:] else 0)
            elif name in ("keys", "window"):
                inputs[name] = rng.standard_normal(shape)
            elif name.startswith("mixing"):
                inputs[name] = rng.uniform(0, 0.6, shape)
            else:
                inputs[name] = rng.standard_normal(shape) * (
                    np.maximum(magnitude, 0.3) if name == "hidden_states" else magnitude
                )
        return inputs


def _split_fp4_expert(w13: PackedFp4Rows, w2: PackedFp4Rows) -> dict[str, StoredRows]:
    """The rows of w1 and w3 are interleaved."""
    w1, w3 = (PackedFp4Rows(w13.packed_values[first_row::2], w13.scales[first_row::2]) for first_row in (0, 1))
    return {"w1.weight": w1, "w3.weight": w3, "w2.weight": w2}
