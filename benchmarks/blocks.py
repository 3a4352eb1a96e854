"""The core against scaled_dot_product_attention, and latent attention against its formula in PyTorch."""

import numpy as np
import onnxruntime as ort
import torch
import torch.nn.functional as F

from csaport.export.timing.benchmark import create_random_inputs
from csaport.graphs import csa_attention

from .common import (
    CHUNK_SIZE,
    THREAD_COUNT,
    BenchmarkCase,
    export_layer,
    format_token_count,
    print_table,
    time_interleaved,
)


@torch.inference_mode()
def run(tmp_path):
    _benchmark_core(tmp_path)
    _benchmark_latent(tmp_path)


def _benchmark_core(tmp_path):
    with export_layer(tmp_path, "preset:core", 0) as exported_layer:
        config, feeds = (
            exported_layer.source.layers[0],
            create_random_inputs(exported_layer.manifest.layers[0].graphs[0]),
        )
        x = {name: torch.from_numpy(array) for name, array in feeds.items() if not name.endswith("length")}
        # The baseline's keys and values are concatenated beforehand, in head-major layout.
        k, v = (torch.cat([x[f"raw_{part}"], x[f"compressed_{part}"]], 1).transpose(1, 2).contiguous() for part in "kv")

        def run_masked_sdpa():
            scores = (x["indexer_weights"][:, None] @ (x["indexer_q"] @ x["indexer_keys"].mT).relu_())[:, 0]
            visible = torch.zeros_like(scores, dtype=torch.bool).scatter_(1, scores.topk(config.top_k).indices, True)
            visible = F.pad(visible, (config.n_raw, 0), value=True)
            return F.scaled_dot_product_attention(x["q"][:, :, None], k, v, visible[:, None, None])[:, :, 0]

        np.testing.assert_allclose(exported_layer.session.run(**feeds), run_masked_sdpa(), atol=1e-5)
        options = ort.SessionOptions()
        options.intra_op_num_threads = THREAD_COUNT
        stock_session = ort.InferenceSession(exported_layer.directory / "model.onnx", options, ["CPUExecutionProvider"])
        functions = {
            "scaled_dot_product_attention with the combined mask": run_masked_sdpa,
            "`Session.run`": lambda: exported_layer.session.run(**feeds),
            "`model.onnx` in stock ONNX Runtime": lambda: stock_session.run(None, feeds),
            "`csa_attention` in PyTorch": lambda: csa_attention(**x, top_k=config.top_k),
        }
        times_ms = time_interleaved({name: BenchmarkCase(call, call_count=8) for name, call in functions.items()})
    baseline_ms = next(iter(times_ms.values()))
    print_table(
        "The core",
        ["`preset:core`", "ms", "Speed-up"],
        [[name, ms, f"{baseline_ms / ms:.1f}x"] for name, ms in times_ms.items()],
    )


class DirectLatent:
    """The latent attention formula implemented directly, with dense weights and preallocated compressed caches."""

    def __init__(self, source, capacity):
        self.config = config = source.layers[0]
        read_tensor = source.get_layer_weights(0).read
        self.weights = {name: read_tensor(name) for name in config.get_tensor_shapes()}
        self.wk, self.wv = (
            self.weights["wkv_b"].unflatten(0, (config.num_attention_heads, -1)).split(config.qk_nope_head_dim, 1)
        )
        rotary_dim = config.qk_rope_head_dim
        self.frequencies = 1 / config.rope_theta ** (torch.arange(0, rotary_dim, 2) / rotary_dim)
        self.caches = {"csa": torch.zeros(capacity, config.csa_dim), "hca": torch.zeros(capacity, config.hca_dim)}
        self.keys, self.position = torch.zeros(capacity, rotary_dim), 0

    def run(self, hidden_states, latent, key_rope):
        config, weights, x = self.config, self.weights, torch.from_numpy(hidden_states[0])
        start, self.position = self.position, self.position + len(x)
        positions = torch.arange(start, self.position)
        q = F.linear(F.rms_norm(x, x.shape[1:], weights["wq_norm.weight"], config.rms_norm_eps), weights["wq"])
        q = q.unflatten(1, (config.num_attention_heads, -1))
        qn, qr = (q * q.shape[-1] ** -0.5).split([config.qk_nope_head_dim, config.qk_rope_head_dim], -1)
        rotation = torch.polar(torch.ones(()), positions[:, None, None] * self.frequencies)
        qr = torch.view_as_real(torch.view_as_complex(qr.unflatten(-1, (-1, 2)).contiguous()) * rotation).flatten(-2)
        q = torch.cat([torch.einsum("thn,hnc->thc", qn, self.wk), qr], -1)
        self.keys[positions], pooled = torch.from_numpy(key_rope[0]), 0
        for name, stride in (("csa", 1), ("hca", config.hca_stride)):
            self.caches[name][positions] = F.linear(torch.from_numpy(latent[0]), weights[f"{name}_compress"])
            rows = slice(0, self.position, stride)
            latents = F.linear(self.caches[name][rows], weights[f"{name}_decompress"])
            logits = q @ torch.cat([latents, self.keys[rows]], 1).T
            logits.masked_fill_(torch.arange(0, self.position, stride) > positions[:, None, None], -torch.inf)
            pooled = pooled + logits.softmax(-1) @ latents
        return F.linear(torch.einsum("thc,hvc->thv", pooled, self.wv).flatten(1), weights["wo"])[None]


def _benchmark_latent(tmp_path):
    rows, capacity = [], 65536 + CHUNK_SIZE
    with export_layer(tmp_path, "preset:latent", 0, max_context=capacity) as exported_layer:
        baseline = DirectLatent(exported_layer.source, capacity)
        chunk = create_random_inputs(exported_layer.manifest.layers[0].graphs[0])
        np.testing.assert_allclose(exported_layer.session.run(**chunk), baseline.run(**chunk), atol=1e-4)
        for cache in (*baseline.caches.values(), baseline.keys):
            cache.normal_()
        for context in (1024, 65536):
            snapshot = exported_layer.create_snapshot(context)
            for step, token_count, call_count in (("decode", 1, 32), ("prefill", CHUNK_SIZE, 1)):
                x = {name: array[:, :token_count] for name, array in chunk.items()}
                cases = {
                    "csaport": BenchmarkCase(
                        lambda x=x: exported_layer.session.run(**x),
                        lambda snapshot=snapshot: exported_layer.session.restore(snapshot),
                        call_count,
                    ),
                    "baseline": BenchmarkCase(
                        lambda x=x: baseline.run(**x),
                        lambda context=context: setattr(baseline, "position", context),
                        call_count,
                    ),
                }
                times_ms = time_interleaved(cases, rounds=5)
                rows.append(
                    [
                        f"{step} at {format_token_count(context)}",
                        times_ms["csaport"],
                        times_ms["baseline"],
                        f"{times_ms['baseline'] / times_ms['csaport']:.1f}x",
                    ]
                )
    print_table("Latent attention", ["`preset:latent`", "csaport ms", "PyTorch ms", "Speed-up"], rows)
