"""The interface between the export pipeline and the non-attention stages of a whole model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from ...graphs.decoder.model import StageFactory
from ...runtime.format.manifest import ChatVersion
from ...runtime.format.stages import Array, Stage
from ..checkpoints.stored_tensor import StoredTensor, StoredTensorLoader
from ..reference.results import Arrays
from ..stored_rows import StoredRows
from .checkpoint_tensor import CheckpointTensor


class DecoderStageSpec(NamedTuple):
    """A non-attention stage with `expert_count` sets of weights.

    `reference` takes the config and the weights, followed by the arguments of a `Reference`. A stage of a draft layer
    has that layer's `draft_index`.
    """

    layer: int
    kind: str
    block: Any
    config: Any
    reference: Callable[..., Any]
    expert_count: int = 1
    draft_index: int | None = None


class DraftSpec(NamedTuple):
    """The draft reads the streams that enter each of `tap_layers`. The layer after the last stands for the head."""

    stage_specs: list[DecoderStageSpec]
    layers: range
    tap_layers: list[int]
    block_size: int
    noise_id: int
    window_size: int


class TableSpec(NamedTuple):
    """A table whose rows go to the "engram" stage of `layer`. The constants are those of an `NgramTable`."""

    layer: int
    row_count: int
    width: int
    multipliers: tuple[int, ...]
    moduli: tuple[int, ...]


class NgramSpec(NamedTuple):
    """The token map must have `key_count` distinct values."""

    key_count: int
    pad_id: int
    tables: tuple[TableSpec, ...]

    def get_table(self, layer: int) -> TableSpec:
        return next(table for table in self.tables if table.layer == layer)


class DecoderFamily(ABC):
    """Constructed from a config's fields. The constructor raises ValueError if they are invalid."""

    stage_specs: list[DecoderStageSpec]
    vocab_size: int
    bos: int | None
    eos: list[int]
    declares_fp4: bool
    """Whether the config declares the routed experts as FP4. The tensors' actual format takes precedence."""
    ngram_spec: NgramSpec | None = None
    chat_version: ChatVersion = "v4"

    def compute_token_map(self, tokenizer: Any) -> Array:
        """Return the key that each token has in n-gram hashes. This and `locate_table` go with an `ngram_spec`."""
        raise NotImplementedError

    def locate_table(self, checkpoint_keys: Collection[str], table: TableSpec) -> CheckpointTensor:
        raise NotImplementedError

    def create_draft_spec(self, list_keys: Callable[[], Collection[str] | None], is_rounded: bool) -> DraftSpec | None:
        """Return the draft layers, if there are any. `list_keys` returns the checkpoint's keys, or None for a preset.

        Raise ValueError if their config is invalid.
        """
        return None

    @abstractmethod
    def create_module(self, create_stage: StageFactory, producer_layers: Sequence[Mapping[str, int]]) -> nn.Module:
        """Return the model whose `forward(token_ids, positions, lengths)` calls each stage once and gives logits.

        `producer_layers` has the result of `Family.get_producer_layers` for each layer.
        """

    @abstractmethod
    def locate_tensors(
        self, checkpoint_keys: Collection[str], spec: DecoderStageSpec, expert_index: int
    ) -> dict[str, CheckpointTensor]: ...

    @abstractmethod
    def is_unused_tensor(self, key: str) -> bool:
        """Return whether the checkpoint tensor `key` is known to be unused by the model."""

    @abstractmethod
    def generate_tensor(self, spec: DecoderStageSpec, name: str, rng: np.random.Generator) -> StoredTensor:
        """Generate the tensor `name` for a preset."""

    @abstractmethod
    def complete_spec(self, spec: DecoderStageSpec, expert_loaders: Iterable[StoredTensorLoader]) -> DecoderStageSpec:
        """Return `spec` with the config fields that depend on the weight values filled in."""

    @abstractmethod
    def with_qmoe(self, spec: DecoderStageSpec) -> DecoderStageSpec:
        """Return the routed experts' `spec` as one QMoE operator. Its reference names expert k's tensors `k.NAME`."""

    @abstractmethod
    def open_stored_tensors(
        self, spec: DecoderStageSpec, stage: Stage, arrays: Arrays, is_fp4: bool
    ) -> Mapping[str, StoredRows]:
        """Return the matrices and lookup tables among `arrays`, the weights of `stage` or of one of its experts, by
        their checkpoint names. Sample tokens do not exercise every value of these.

        `is_fp4` is whether the checkpoint stores these weights in FP4, which a stage without `records` does not record.
        """

    @abstractmethod
    def generate_inputs(
        self, spec: DecoderStageSpec, shapes: Mapping[str, tuple[int, ...]], rng: np.random.Generator
    ) -> Arrays:
        """Generate verification inputs for `spec` with the specified `shapes` [tokens, ...]."""
