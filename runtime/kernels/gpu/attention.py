"""The kernel for an attention layer of V4 or V4.1, which `graphs.v4.windowed` and its subclasses define."""

from collections.abc import Mapping

import numpy as np

from ...backends.gpu.tensors import DeviceTensor
from .fake_quantization import QUANTIZERS_BY_VERSION, Quantizer
from .functions import Rows
from .indexer import Candidates, Index, add_index_queries, add_selection
from .matmul import add_matmul, add_projection
from .plan import FLOAT32, INT64, GpuKernel, Plan, Step, Tensors
from .rope import Rope
from .sparse_attention import Entries, Heads, add_sparse_attention
from .state_update import Cache, Compressor, Latents, RecurrentState, add_state_update
from .top_k import add_full_selection
from .weights import StageWeights


class _Projections:
    """The products of `wx`, whose matrices may have different formats, read from left to right."""

    def __init__(self, products: list[DeviceTensor]) -> None:
        self._products = products

    def take_columns(self, width: int) -> DeviceTensor:
        products, *others = self._products
        self._products = [products[:, width:], *others] if width < products.shape[1] else others
        return products[:, :width]

    def take_rows(self, width: int) -> Rows:
        columns = self.take_columns(width)
        return Rows(columns, columns.row_bytes // columns.dtype.itemsize)


class AttentionKernel(GpuKernel):
    """The ports `selected`, `rounded_kv` and `rounded_index_q` are optional outputs.

    Without `output`, it only updates the state.
    """

    def __init__(self, attributes: Mapping[str, float], weights: StageWeights) -> None:
        self._weights, self._eps = weights, attributes["eps"]
        self._ratio, self._top_k = int(attributes["ratio"]), int(attributes["top_k"])
        self._candidate_block_size = int(attributes.get("candidate_block_size", 1))
        self._makes_candidates = bool(attributes.get("makes_candidates"))
        self._quantizers = QUANTIZERS_BY_VERSION[attributes["rounding"]]
        self._wx = [weights.read_matrix(name) for name in (("wx.0", "wx.1") if "wx.0" in weights else ("wx",))]
        sinks, (head_dim,) = weights["attn_sink"], weights["kv_norm"].shape
        self._heads = Heads(sinks.shape[0], head_dim, weights.get("head_norm"), sinks, self._eps)

    def add_launches(self, plan: Plan, step: Step, tensors: Tensors) -> None:
        x, weights = tensors["hidden_states"], self._weights
        projections = _Projections([add_projection(plan, f"wx_{i}", x, wx) for i, wx in enumerate(self._wx)])
        (pair_count,) = weights["rope"].shape
        rope = Rope(weights["rope"], plan.get_scratch("rope", (x.shape[0], 2, pair_count), FLOAT32), pair_count)
        latents = self._describe_latents(plan, projections, tensors)
        compressors = self._describe_compressors(projections, tensors)
        add_state_update(plan, step, latents, compressors, rope, self._ratio, self._eps)

        if "output" not in tensors:
            return
        entries = None
        if self._ratio:
            selected = tensors.get("selected")
            if "indexer" in weights:
                selected = self._add_indexer(plan, step, tensors, latents.q_latent, projections, rope)
            cache, top_k = _get_updated_cache(tensors, "compressed"), selected.shape[1] if selected else 0
            entries = Entries(cache, np.int32(cache.shape[-2]), self._ratio, selected, top_k)
        q = add_projection(plan, "queries", latents.q_latent, weights.read_matrix("wq_b"))
        head_outputs = add_sparse_attention(plan, step, self._heads, rope, q, latents.kv, latents.window, entries)
        groups = add_projection(plan, "groups", head_outputs, weights.read_grouped_matrix("wo_a"))
        add_matmul(plan, groups, weights.read_matrix("wo_b"), tensors["output"])

    def _describe_latents(self, plan: Plan, projections: _Projections, tensors: Tensors) -> Latents:
        x, q_gain, head_dim = tensors["hidden_states"], self._weights["q_norm"], self._heads.width
        (rank,), row_count = q_gain.shape, x.shape[0]
        q = projections.take_rows(rank), q_gain, plan.get_scratch("q_latent", (row_count, rank), x.dtype), rank
        kv = tensors.get("rounded_kv") or plan.get_scratch("kv", (row_count, head_dim), x.dtype)
        window = _describe_recurrent_state(tensors, "window")
        return Latents(
            *q, projections.take_rows(head_dim), self._weights["kv_norm"], kv, self._quantizers.window, window
        )

    def _describe_compressors(self, projections: _Projections, tensors: Tensors) -> list[Compressor]:
        weights, quantizers, compressors = self._weights, self._quantizers, []

        def describe_cache(port: str, norm: str, quantizer: Quantizer | None) -> Cache:
            entries = tensors[f"next_{port}"]
            return Cache(entries, np.int32(entries.shape[-2]), entries.shape[-1], weights[norm], quantizer)

        for module, cache_port, tail_port, quantizer in (
            ("compressor", "compressed", "tail", quantizers.entries),
            ("indexer.compressor", "index_keys", "index_tail", quantizers.index_keys),
        ):
            if module in weights:
                cache = describe_cache(cache_port, f"{module}.norm", quantizer)
                tail = _describe_recurrent_state(tensors, tail_port) if tail_port in tensors else None
                keys = describe_cache("index_keys", "k_norm", quantizers.index_keys) if "wk" in weights else None
                rows, gate_bias = projections.take_rows((tail or cache).width), weights.get(f"{module}.ape")
                compressors.append(Compressor(rows, tail, gate_bias, cache, weights.get("wk"), keys))
        return compressors

    def _add_indexer(
        self, plan: Plan, step: Step, tensors: Tensors, q_latent: DeviceTensor, projections: _Projections, rope: Rope
    ) -> DeviceTensor | None:
        """Return the selection, or None if it has every visible entry."""
        selected, candidates, entry_count = tensors.get("selected"), None, step.context // self._ratio
        dense_count = self._top_k
        if blocks := tensors.get("candidates"):
            candidates = Candidates(blocks, self._candidate_block_size, self._makes_candidates)
            dense_count = min(dense_count, blocks.shape[1] * self._candidate_block_size)
        if entry_count <= dense_count:
            if selected:
                add_full_selection(plan, step.tokens, self._ratio, 1, selected)
            if blocks and self._makes_candidates:
                add_full_selection(plan, step.tokens, self._ratio, self._candidate_block_size, blocks)
            return None
        keys = _get_updated_cache(tensors, "index_keys")
        products = add_projection(plan, "index_products", q_latent, self._weights.read_matrix("indexer.wq_b"))
        queries = tensors.get("rounded_index_q") or plan.get_scratch("index_queries", products.shape, products.dtype)
        add_index_queries(plan, step.tokens, products, queries, keys.shape[-1], rope, self._quantizers.index_keys)
        index = Index(queries, projections.take_columns(queries.shape[1] // keys.shape[-1]), keys, self._ratio)
        selected = selected or plan.get_scratch("selected", (queries.shape[0], self._top_k), INT64)
        add_selection(plan, step.tokens, index, entry_count, candidates, selected)
        return selected


def _describe_recurrent_state(tensors: Tensors, port: str) -> RecurrentState:
    return RecurrentState(tensors[port], tensors[f"next_{port}"], *tensors[port].shape[1:])


def _get_updated_cache(tensors: Tensors, port: str) -> DeviceTensor:
    """A layer's own cache is written in place, and an earlier layer's is only an input."""
    return tensors.get(f"next_{port}", tensors[port])
