"""The attention core as a family. It has a config and no weights."""

from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np

from ...graphs import CoreAttention, CoreConfig, Settings
from ...graphs.block import TensorLoader
from ..checkpoints.config_fields import ConfigFields
from ..reference.core import compute_core_attention
from ..reference.results import Arrays, Reference
from .base import Family

_PRESET = {
    "model_type": "csa_core",
    "n_heads": 16,
    "qk_head_dim": 128,
    "v_head_dim": 96,
    "n_raw": 128,
    "n_compressed": 16384,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "top_k": 512,
}


class CoreFamily(Family):
    model_types = ("csa_core", "hca_core")
    presets = {"core": _PRESET}  # noqa: RUF012
    block = CoreAttention

    def read_layer_configs(self, fields: ConfigFields) -> list[CoreConfig]:
        names = ["n_heads", "qk_head_dim", "v_head_dim"]
        if fields.get("model_type") == "csa_core":
            names += ["index_n_heads", "index_head_dim", "top_k"]
        sizes = {name: fields.read_integer(name) for name in names}
        return [
            CoreConfig(**sizes, **{name: fields.read_integer(name, minimum=0) for name in ("n_raw", "n_compressed")})
        ]

    def create_reference(self, config: CoreConfig, settings: Settings, read_weight: TensorLoader) -> Reference:
        return partial(compute_core_attention, config)

    def generate_cases(
        self, config: CoreConfig, shapes: Mapping[str, tuple[int, ...]], rng: np.random.Generator
    ) -> Iterator[tuple[str, Arrays]]:
        """Yield cases with decreasing valid lengths. Entries beyond the valid length are NaN."""
        batch_size = shapes["q"][0]
        inputs = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
        raw_lengths, compressed_lengths = np.full(batch_size, config.n_raw), np.full(batch_size, config.n_compressed)
        yield "full", inputs | {"raw_length": raw_lengths, "compressed_length": compressed_lengths}
        for name in ("raw_v", "compressed_v", "indexer_keys"):
            inputs.get(name, np.zeros(1))[..., 0] *= 100
        fill_ratio = rng.uniform(0.5, 1, batch_size)
        raw_lengths = np.ceil(raw_lengths * fill_ratio).astype(int)
        compressed_lengths = np.ceil(compressed_lengths * fill_ratio).astype(int)
        for case_name, lengths in (
            ("partly filled, with outliers", (raw_lengths, compressed_lengths)),
            ("fewer than top-k", (raw_lengths, np.minimum(compressed_lengths, max(config.top_k // 2, 1)))),
            ("raw only", (raw_lengths, 0 * compressed_lengths)),
            ("nothing visible", (0 * raw_lengths, 0 * compressed_lengths)),
        ):
            for name in inputs.keys() & {"raw_k", "raw_v", "compressed_k", "compressed_v", "indexer_keys"}:
                for batch_index, length in enumerate(lengths[not name.startswith("raw")]):
                    inputs[name][batch_index, length:] = np.nan
            yield case_name, inputs | {"raw_length": lengths[0], "compressed_length": lengths[1]}

    def get_tensor_shapes(self, config: CoreConfig) -> Mapping[str, tuple[int, ...]]:
        return {}
