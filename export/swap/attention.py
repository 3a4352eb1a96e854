"""The module that replaces one layer's attention."""

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from ...runtime import InputError
from .batch_runner import PaddedBatchRunner


class ExportedAttention(nn.Module):
    """The stack holds the state. The model's cache stores only batch indices, which keep its length correct and reveal
    any reordering."""

    def __init__(self, layer: int, batch_runner: PaddedBatchRunner) -> None:
        super().__init__()
        self.layer_idx, self.stack, self._batch_runner = layer, batch_runner.stack, batch_runner
        self._is_first_layer = layer == self.stack.layers[0]
        self._cache: weakref.WeakSet[Any] = weakref.WeakSet()  # the cache that matches the stack's state
        self._cached_token_count = 0

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: dict[str, Tensor],
        position_ids: Tensor,
        cache: Any = None,
        **_: Any,
    ) -> tuple[Tensor, None]:
        (batch_size, token_count, _width), max_batch_size = hidden_states.shape, self.stack.batch_size
        if batch_size > max_batch_size:
            raise InputError(
                f"batch size {batch_size} exceeds the export's batch size {max_batch_size}: "
                f"export with --batch-size {batch_size}"
            )
        if self.training and hidden_states.requires_grad:
            raise InputError("exported attention has no gradients, and cannot be trained: call model.eval()")
        self._track_cache(cache, batch_size)
        if self._is_first_layer:  # all layers get the same mask. A token that cannot attend to itself is padding.
            valid_token_mask = attention_mask["sliding_attention"][:, 0, :, -token_count:].diagonal(0, 1, 2) == 0
            self._batch_runner.begin_pass(
                valid_token_mask.expand(batch_size, -1),
                position_ids.expand(batch_size, -1),
                "compression" in attention_mask,
            )
        y = self._batch_runner.run(self.layer_idx, hidden_states.detach())
        if cache is not None:
            batch_indices = (
                torch.arange(batch_size, dtype=torch.float32)
                .reshape(batch_size, 1, 1, 1)
                .expand(batch_size, 1, token_count, 1)
            )
            cache.update(batch_indices, batch_indices, self.layer_idx)
            self._cached_token_count += token_count
        return y, None

    def _track_cache(self, cache: Any, batch_size: int) -> None:
        """Reset the state if `cache` is empty or None. Otherwise require `cache` to be unchanged since the last
        call."""
        if cache is not None and type(cache).__name__ != "DynamicCache":
            raise InputError(f"exported attention keeps its own state, and does not support a {type(cache).__name__}")
        if cache is None or not cache.get_seq_length(self.layer_idx):
            if self._is_first_layer:
                self.stack.reset()
            self._cache, self._cached_token_count = weakref.WeakSet([] if cache is None else [cache]), 0
        elif (
            cache not in self._cache
            or cache.get_seq_length(self.layer_idx) != self._cached_token_count
            or cache.layers[self.layer_idx].keys[:, 0, -1, 0].tolist() != list(range(batch_size))
        ):
            raise InputError(
                "exported attention can only continue the cache of its last call, unmodified: "
                "not a copied, cropped or reordered one, as in beam search"
            )
