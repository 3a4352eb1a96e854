"""The interface between the export pipeline and one `model_type`."""

from abc import ABC, abstractmethod
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ...graphs import Settings
from ...graphs.block import TensorLoader
from ...runtime.format.stage_files import StageFiles
from ...runtime.format.stages import Array
from ..checkpoints.config_fields import ConfigFields
from ..reference.results import Arrays, Reference
from .checkpoint_tensor import CheckpointTensor
from .decoder_family import DecoderFamily

Config = Any
"""A family's own frozen dataclass, describing one layer."""


class QuantizedReferences(NamedTuple):
    """A stage's references with the `exported` and the `original` weights, and the names of mismatched weights."""

    exported: Reference
    original: Reference
    mismatched_names: list[str]


class Family(ABC):
    model_types: ClassVar[tuple[str, ...]]
    presets: ClassVar[Mapping[str, Mapping[str, Any]]]
    default_context: ClassVar[int] = Settings.max_context
    default_rounding: ClassVar[str] = Settings.rounding
    block: Any
    """The Block class, built from a config and Settings."""

    @abstractmethod
    def read_layer_configs(self, fields: ConfigFields) -> list[Config]:
        """Return each layer's config. Raise ValueError if `fields` is invalid."""

    @abstractmethod
    def create_reference(self, config: Config, settings: Settings, read_weight: TensorLoader) -> Reference:
        """Return the block's reference implementation, with weights from `read_weight`."""

    def create_quantized_references(
        self, config: Config, settings: Settings, read_weight: TensorLoader, files: StageFiles
    ) -> QuantizedReferences:
        """Return the references for the quantized stage in `files`. Required if the block supports `weights`."""
        raise NotImplementedError

    def generate_cases(
        self, config: Config, shapes: Mapping[str, tuple[int, ...]], rng: np.random.Generator
    ) -> Iterator[tuple[str, Arrays]]:
        """Yield (name, inputs) verification cases for a stateless block."""
        yield from ()

    def get_text_fields(self, fields: ConfigFields) -> ConfigFields:
        """Return the section of the config that describes the language model."""
        return fields

    def get_producer_layers(self, layers: Sequence[Config], layer: int) -> dict[str, int]:
        """Map each shared input of `layer` to the earlier layer that produces it on a port of the same name."""
        return {}

    def generate_shared_input(
        self, config: Config, port: str, positions: Array, slot_count: int, rng: np.random.Generator
    ) -> Array:
        """Generate per-token data [tokens, slot_count] that an earlier layer could output on `port` at `positions`, to
        verify one layer in isolation."""
        raise NotImplementedError

    def get_tensor_shapes(self, config: Config) -> Mapping[str, tuple[int, ...]]:
        return config.get_tensor_shapes()

    def create_decoder_family(self, fields: ConfigFields) -> DecoderFamily | None:
        """Return the non-attention stages' family, or None if unsupported. Raise ValueError if `fields` is invalid."""
        return None

    def get_warnings(self, fields: ConfigFields) -> list[str]:
        """Return a warning for each feature of the model that the exported layers do not support."""
        return []

    def get_layer_index(self, key: str) -> int | None:
        """Return the index of the layer whose prefix `key` has. Exporting that layer fails if it does not use `key`."""
        return 0

    def locate_tensors(
        self, checkpoint_keys: Container[str], fields: ConfigFields, config: Config, layer: int
    ) -> dict[str, CheckpointTensor]:
        """Find each tensor of `get_tensor_shapes(config)` among `checkpoint_keys`."""
        return {}

    def generate_tensor(self, config: Config, name: str, rng: np.random.Generator) -> Array:
        """Generate the float32 tensor `name` for a preset."""
        raise NotImplementedError

    def complete_config(self, config: Config, read_weight: TensorLoader) -> Config:
        """Return `config` with the fields that depend on the weight values filled in."""
        return config
