"""The DeepSeek-V4 attention layer in its three kinds: window only, CSA and HCA."""

from collections.abc import Iterator
from functools import partial

from torch import Tensor

from ..block import Port, Settings, TensorLoader, WeightModule
from ..parts.fake_quantization import FP4, FP8, FakeQuantizer, fake_quantize_entries, fake_quantize_index
from ..parts.selection import Selection
from ..parts.symbolic import onnx_function
from .compressor import Compressor
from .config import V4Config
from .indexer import Indexer
from .windowed import Outputs, TokenProjections, WindowedAttention


class CompressingIndexer(Indexer):
    """An indexer with its own compressor for its keys."""

    def __init__(self, config: V4Config, settings: Settings, fake_quantizer: FakeQuantizer) -> None:
        super().__init__(config, settings, fake_quantizer)
        self.compressor = Compressor(config, settings, config.index_head_dim, fake_quantizer)

    def iter_checkpoint_tensors(self, load_tensor: TensorLoader) -> Iterator[tuple[WeightModule, Tensor]]:
        yield from super().iter_checkpoint_tensors(load_tensor)
        yield from self.compressor.iter_checkpoint_tensors(load_tensor, "indexer.compressor")


class V4Attention(WindowedAttention):
    model_version = 4.0
    indexer: CompressingIndexer | None

    def __init__(self, config: V4Config, settings: Settings) -> None:
        super().__init__(config, settings, partial(fake_quantize_entries, rotary_dim=config.qk_rope_head_dim))
        if self.uses_fake_quantization:
            _validate_fake_quantization(config)
        self.compressor = (
            Compressor(config, settings, config.head_dim, self.window_fake_quantizer) if config.ratio else None
        )
        self.indexer = (
            CompressingIndexer(config, settings, self._resolve_fake_quantizer(fake_quantize_index))
            if config.has_indexer
            else None
        )

    def update_compressed_cache(self, tokens: TokenProjections, state: Outputs, outputs: Outputs) -> Tensor:
        assert self.compressor
        projections = tokens.projected["compressor"]
        cache, tail = self.compressor(projections, tokens.step, self.rope, state["compressed"], state["tail"])
        outputs |= {"next_compressed": cache, "next_tail": tail}
        return cache

    def select_entries(
        self, tokens: TokenProjections, row_count: int, state: Outputs, outputs: Outputs
    ) -> Selection | None:
        if not self.indexer:
            return None
        projections = tokens.projected["indexer.compressor"]
        keys, tail = self.indexer.compressor(
            projections, tokens.step, self.rope, state["index_keys"], state["index_tail"]
        )
        outputs |= {"next_index_keys": keys, "next_index_tail": tail}
        if not self._can_discard_entries(row_count):
            outputs["selected"] = self._select_all_entries(tokens).to_output_indices()
            return None
        selection = self._select_top_k(tokens, keys, row_count, outputs)
        outputs["selected"] = selection.to_output_indices()
        return selection

    @onnx_function("Indexer")
    def _select_top_k(self, tokens: TokenProjections, keys: Tensor, row_count: int, outputs: Outputs) -> Selection:
        assert self.indexer
        query = self._compute_index_query(tokens, outputs)
        return self.indexer.select_top_entries(
            query, keys.flatten(1, 2), row_count, self._count_visible_entries(tokens)
        )

    def _has_cpu_kernel(self) -> bool:
        return self.settings.uses_integer_matmul and not self.uses_fake_quantization

    def state(self) -> list[Port]:
        compressor_ports = self.compressor.create_state_ports("compressed", "tail") if self.compressor else []
        indexer_ports = self.indexer.compressor.create_state_ports("index_keys", "index_tail") if self.indexer else []
        return [*super().state(), *compressor_ports, *indexer_ports]

    def iter_checkpoint_tensors(self, load_tensor: TensorLoader) -> Iterator[tuple[WeightModule, Tensor]]:
        yield from super().iter_checkpoint_tensors(load_tensor)
        if self.compressor:
            yield from self.compressor.iter_checkpoint_tensors(load_tensor, "compressor")
        if self.indexer:
            yield from self.indexer.iter_checkpoint_tensors(load_tensor)


def _validate_fake_quantization(config: V4Config) -> None:
    nope_dim, index_head_dim = config.head_dim - config.qk_rope_head_dim, config.index_head_dim
    if not nope_dim or nope_dim % FP8.block_size:
        raise ValueError(
            f"deepseek rounding needs head_dim - qk_rope_head_dim ({nope_dim}) to be a positive multiple of "
            f"{FP8.block_size}"
        )
    if config.has_indexer and (index_head_dim < FP4.block_size or index_head_dim.bit_count() > 1):
        raise ValueError(
            f"deepseek rounding needs index_head_dim ({index_head_dim}) to be a power of two, at least {FP4.block_size}"
        )
