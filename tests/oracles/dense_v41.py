"""DeepSeek-V4.1 attention written directly in PyTorch, with a dense mask and no cache rounding. One sequence."""

import torch
import torch.nn.functional as F

from csaport.graphs.parts.rope import compute_rope_frequencies

QUERY_CHUNK_SIZE = 16  # tokens whose logits are materialized at a time


class DenseStack:
    """Derives cross-layer sharing from the config. Run the layers in order; the last one advances `position`."""

    def __init__(self, source, capacity):
        self.fields, self.position, self.shared = source.config["text_config"], 0, {}
        self.layers = [_Layer(source, layer_index, capacity) for layer_index in range(len(source.layers))]

    @torch.inference_mode()
    def run(self, layer_index, x):
        layer, fields, shared = self.layers[layer_index], self.fields, self.shared
        x = torch.from_numpy(x[0])
        positions = torch.arange(self.position, self.position + len(x))
        q_latent = layer.normalize(layer.project(x, "wq_a"), "q_norm")
        if layer_index in fields["kv_source_layer_ids"]:
            shared["entries"], shared["keys"] = layer.update_compressed_cache(x, positions)
        if layer_index in fields["index_source_layer_ids"]:
            scores = layer.compute_scores(x, q_latent, positions, shared["keys"])
            if layer_index == fields["candidate_source_layer_id"]:
                shared["candidates"] = self._select_candidates(scores, (positions + 1) // layer.config.ratio)
            elif (
                0 <= fields["candidate_source_layer_id"] < layer_index
                and layer_index not in fields["kv_source_layer_ids"]
            ):
                scores.masked_fill_(~shared["candidates"], -torch.inf)
            shared["selected"] = _create_top_k_mask(scores, fields["index_topk"])
        cache_inputs = (shared["entries"], shared["selected"]) if layer.config.ratio else ()
        y = layer.compute_attention(x, q_latent, positions, *cache_inputs)
        self.position += len(x) * (layer_index == len(self.layers) - 1)
        return y[None].numpy()

    def _select_candidates(self, scores, visible_counts):
        block_size, entry_count = self.fields["candidate_block_size"], scores.shape[1]
        padded = F.pad(scores, (0, -entry_count % block_size), value=-torch.inf)
        blocks = padded.reshape(len(scores), padded.shape[1] // block_size, block_size).amax(2)
        blocks.masked_fill_(torch.arange(blocks.shape[1]) == (visible_counts[:, None] - 1) // block_size, torch.inf)
        return _create_top_k_mask(blocks, self.fields["candidate_topk_blocks"]).repeat_interleave(block_size, 1)[
            :, :entry_count
        ]


def _create_top_k_mask(scores, k):
    indices = scores.topk(min(k, scores.shape[1]), sorted=False).indices
    return torch.zeros_like(scores, dtype=torch.bool).scatter_(1, indices, True) & (scores > -torch.inf)


class _Layer:
    def __init__(self, source, layer_index, capacity):
        self.config = config = source.layers[layer_index]
        read_tensor = source.get_layer_weights(layer_index).read
        self.weights = {name.removesuffix(".weight"): read_tensor(name) for name in config.get_tensor_shapes()}
        self.frequencies = compute_rope_frequencies(config.qk_rope_head_dim, config.rope_theta, config.yarn)
        self.kv = torch.zeros(capacity, config.head_dim)
        if "indexer.wk" in self.weights:
            self.values, self.gates, self.entries = torch.zeros(3, capacity, config.head_dim)
            self.keys = torch.zeros(capacity, config.index_head_dim)

    def project(self, x, name):
        return F.linear(x, self.weights[name])

    def normalize(self, x, name):
        return F.rms_norm(x, x.shape[-1:], self.weights[name], self.config.rms_norm_eps)

    def apply_rope(self, x, positions):
        """Rotate `x` in place by the angles of `positions`, and return it."""
        angle = (positions[:, None] * self.frequencies).reshape(
            len(positions), *[1] * (x.dim() - 2), len(self.frequencies)
        )
        pairs = x[..., -2 * len(self.frequencies) :].unflatten(-1, (len(self.frequencies), 2))
        torch.view_as_complex(pairs).mul_(torch.polar(torch.ones(()), angle))
        return x

    def update_compressed_cache(self, x, positions):
        ratio = self.config.ratio
        self.values[positions] = self.project(x, "compressor.wkv")
        if ratio > 1:
            self.gates[positions] = self.project(x, "compressor.wgate")
        entry_indices = torch.arange(positions[0] // ratio, entry_count := (positions[-1] + 1) // ratio)
        token_indices = entry_indices[:, None] * ratio + torch.arange(ratio)
        pooled = self.normalize(
            (self.gates[token_indices].softmax(1) * self.values[token_indices]).sum(1), "compressor.norm"
        )
        self.keys[entry_indices] = self.apply_rope(
            self.normalize(self.project(pooled, "indexer.wk"), "indexer.k_norm"), entry_indices * ratio
        )
        self.entries[entry_indices] = self.apply_rope(pooled, entry_indices * ratio)
        return self.entries[:entry_count], self.keys[:entry_count]

    def compute_scores(self, x, q_latent, positions, keys):
        q = self.apply_rope(
            self.project(q_latent, "indexer.wq_b").unflatten(1, (self.config.index_n_heads, -1)), positions
        )
        pairs = zip(
            q.split(QUERY_CHUNK_SIZE), self.project(x, "indexer.weights_proj").split(QUERY_CHUNK_SIZE), strict=True
        )
        scores = torch.cat([(weights[:, None] @ (q_chunk @ keys.T).relu_())[:, 0] for q_chunk, weights in pairs])
        return scores.masked_fill_(torch.arange(len(keys)) >= (positions[:, None] + 1) // self.config.ratio, -torch.inf)

    def compute_attention(self, x, q_latent, positions, entries=None, selected=None):
        config, window = self.config, self.config.sliding_window
        self.kv[positions] = self.apply_rope(self.normalize(self.project(x, "wkv"), "kv_norm"), positions)
        window_positions = torch.arange(max(positions[0] - window + 1, 0), positions[-1] + 1)
        keys = [self.kv[window_positions]]
        visible = (window_positions <= positions[:, None]) & (window_positions > positions[:, None] - window)
        if entries is not None:
            keys, visible = [*keys, entries], torch.cat([visible, selected], 1)
        mask = F.pad(torch.where(visible, 0, -torch.inf), (0, 1))[:, None]
        q = self.apply_rope(self.project(q_latent, "wq_b").unflatten(1, (-1, config.head_dim)), positions).mul_(
            config.head_dim**-0.5
        )
        heads = []
        for q_chunk, mask_chunk in zip(q.split(QUERY_CHUNK_SIZE), mask.split(QUERY_CHUNK_SIZE), strict=True):
            sink = self.weights["attn_sink"][:, None].expand(len(q_chunk), -1, 1)
            weights = torch.cat([*(q_chunk @ segment.T for segment in keys), sink], 2).add_(mask_chunk).softmax(2)
            segment_weights = weights.flatten(0, 1).split([*map(len, keys), 1], 1)
            heads.append(
                sum(
                    probabilities @ segment for probabilities, segment in zip(segment_weights, keys, strict=False)
                ).reshape(q_chunk.shape)
            )
        groups = self.apply_rope(torch.cat(heads), -positions).reshape(len(x), config.o_groups, -1)
        pairs = zip(groups.unbind(1), self.weights["wo_a"].chunk(config.o_groups), strict=True)
        return self.project(torch.cat([F.linear(*pair) for pair in pairs], 1), "wo_b")
