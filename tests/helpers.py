import inspect
import json
import re
import shutil
import textwrap
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch
from safetensors.torch import save_file

from csaport.export.checkpoints.config_fields import ConfigFields
from csaport.export.checkpoints.tokenizer import build_byte_tokenizer
from csaport.export.cli import main
from csaport.export.families import PRESETS, get_family
from csaport.export.families.v4.decoder_tensors import get_checkpoint_keys
from csaport.export.source import CheckpointSource, PresetSource
from csaport.runtime.backends.base import Backend
from csaport.runtime.format.manifest import Manifest
from csaport.runtime.format.options import Options

ROOT = Path(__file__).parent.parent
LAYER_KINDS = [pytest.param(0, id="window"), pytest.param(1, id="csa"), pytest.param(2, id="hca")]
TINY = PRESETS["tiny"]
V41 = PRESETS["v41-tiny"]["text_config"]
# A full layer at each ratio, and then the two that the prefill shortcut skips.
SHORT_V41 = V41 | {"num_hidden_layers": 4, "compress_ratios": [2, 1, 1, 1], "sliding_window": 8, "hc_sinkhorn_iters": 2}
SHORT_V41 |= {"kv_source_layer_ids": [0, 1], "index_source_layer_ids": [0, 1, 2], "candidate_source_layer_id": 1}
SHORT_V41 |= {"n_routed_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "num_attention_heads": 4}
SHORT_V41_OPTIONS = {"whole_model": True, "max_context": 200, "chunk_size": 16, "tune": "gpu", "rounding": "none"}
DRAFT_FIELDS = {"dspark_block_size": 5, "dspark_noise_token_id": 299, "dspark_markov_rank": 16}
DRAFTING_V4 = TINY | DRAFT_FIELDS | {"dspark_target_layer_ids": [1, 2], "num_nextn_predict_layers": 2}
DRAFTING_V4 |= {"hc_sinkhorn_iters": 2, "n_routed_experts": 3, "num_experts_per_tok": 2, "o_groups": 2}
DRAFTING_V41 = SHORT_V41 | DRAFT_FIELDS | {"dspark_target_layer_ids": [1, 3], "num_nextn_predict_layers": 2}
DRAFTING_V41 |= {"dspark_n_routed_experts": 2, "dspark_num_experts_per_tok": 1}
DRAFTING_OPTIONS = SHORT_V41_OPTIONS | {"verify": False}
LATENT = PRESETS["latent"] | {
    "hidden_size": 64,
    "num_attention_heads": 4,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "hca_stride": 4,
}
CORE = PRESETS["core"] | {
    "n_heads": 4,
    "qk_head_dim": 32,
    "v_head_dim": 16,
    "n_raw": 8,
    "n_compressed": 64,
    "index_n_heads": 4,
    "index_head_dim": 16,
    "top_k": 8,
}
GPU_CASES = [
    *(
        (source, {"dtype": dtype})
        for source in ("tiny", "latent", "csa_core", "hca_core")
        for dtype in ("fp32", "fp16", "bf16")
    ),
    *(("v41", {"dtype": dtype, "layers": layers}) for dtype, layers in (("fp32", 2), ("fp16", None), ("bf16", 5))),
    *(("tiny", {"dtype": dtype, "opset": 18, "layers": 1, "batch_size": 2}) for dtype in ("fp32", "fp16", "bf16")),
    *(("tiny", {"dtype": dtype, "weights": "int8", "layers": 1}) for dtype in ("fp32", "fp16", "bf16")),
    *(
        ("tiny", {"dtype": "fp16", "layers": 1, name: value})
        for name, value in {
            "form": "mask",
            "batch_size": 3,
            "rounding": "deepseek",
            "shards": 2,
            "max_context": 2**20,
            "tune": "cpu",
        }.items()
    ),
]
TENSOR_INDICES = [
    *(np.s_[:, -1:], np.s_[1:], np.s_[1:2, 2:4], np.s_[:, 3:3], np.s_[::2], np.s_[::-1, ::2]),
    *(np.s_[:, -1], np.s_[1], np.s_[-1, 1:], np.s_[2, ::-2], np.s_[0, 4]),
]


def require_reference_case(name):
    directory = ROOT.parent / "shared" / "cases" / name
    if not directory.is_dir():
        pytest.skip(f"reference case {name} not found at {directory}")
    return directory


def sample_normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def compute_token_errors(actual, expected):
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)


def assert_close(actual, expected, tolerance=1e-5):
    errors = compute_token_errors(actual, expected)
    assert errors.max() <= tolerance, (
        f"relative error {errors.max():.2e} at {np.unravel_index(errors.argmax(), errors.shape)} exceeds {tolerance}"
    )


def sample_chunk_sizes(rng, token_count):
    sizes = []
    while sum(sizes) < token_count:
        sizes.append(min(int(rng.choice([1, 1, 2, 3, 5, 8, 31, 70, 140])), token_count - sum(sizes)))
    return sizes


def run_in_chunks(session, sizes, **inputs):
    ends = np.cumsum(sizes)
    chunks = (
        {name: x[:, end - size : end] for name, x in inputs.items()} for size, end in zip(sizes, ends, strict=True)
    )
    return np.concatenate([session.run(**chunk) for chunk in chunks], 1)


def run_passes(stack, x, sizes):
    """Run one forward pass per chunk size in `sizes`. `x` [layers, batch, tokens, hidden] is indexed by layer."""
    chunks = np.split(x[:, :, : sum(sizes)], np.cumsum(sizes)[:-1], 2)
    return np.concatenate([[stack.run(layer, chunk[layer]) for layer in stack.layers] for chunk in chunks], 2)


def create_v41_config(text_config):
    return {"model_type": "deepseek_v41", "text_config": text_config}


def write_v41_checkpoint(directory, get_shard_name=None, **changes):
    config = create_v41_config(V41 | changes)
    return write_checkpoint(directory, config, generate_v4_tensors(config), get_shard_name)


def generate_v4_tensors(config=TINY, seed=0):
    """Return non-uniform random attention weights for `config`, keyed by the published tensor names."""
    family, rng = get_family(config["model_type"]), np.random.default_rng(seed)
    return {
        f"layers.{index}.attn.{name}": torch.from_numpy(family.generate_tensor(layer, name, rng))
        for index, layer in enumerate(family.read_layer_configs(ConfigFields(config)))
        for name in layer.get_tensor_shapes()
    }


def generate_latent_tensors(config=LATENT, seed=0):
    rng, tensors = np.random.default_rng(seed), {}
    for name, shape in (
        get_family("latent_attention").read_layer_configs(ConfigFields(config))[0].get_tensor_shapes().items()
    ):
        if len(shape) == 1:
            tensors[name] = torch.from_numpy(rng.uniform(0.3, 1.7, shape)).float()
        else:
            scale_shape = (shape[0], -(-shape[1] // config["ternary_group_size"]))
            tensors[f"{name}.ternary"] = torch.from_numpy(rng.integers(-1, 2, shape, np.int8))
            tensors[f"{name}.scale"] = torch.from_numpy(rng.uniform(0.6, 1.8, scale_shape) / shape[1] ** 0.5).float()
    return tensors


def write_checkpoint(directory, config, tensors=None, get_shard_name=None):
    """Write a checkpoint to `directory`. `get_shard_name` maps a tensor name to the name of its shard file."""
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "config.json").write_text(json.dumps(config))
    weight_map = {name: get_shard_name(name) if get_shard_name else "model.safetensors" for name in tensors or ()}
    for file_name in set(weight_map.values()):
        save_file(
            {name: tensors[name].contiguous() for name in weight_map if weight_map[name] == file_name},
            directory / file_name,
        )
    if get_shard_name:
        (directory / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return directory


def get_layer_shard_name(name):
    return f"layer-{name.split('.')[1]}.safetensors"


def read_directory_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def copy_directory(directory, tmp_path):
    return Path(shutil.copytree(directory, tmp_path / "copy"))


def run_cli(capsys, *arguments):
    """Run the CLI in this process, and return (exit status, stdout, stderr)."""
    status = main([str(argument) for argument in arguments])
    return status, *capsys.readouterr()


def run_failing_command(capsys, *arguments):
    """Run the CLI, assert that it exits with status 2 and exactly one error message, and return that message."""
    status, stdout, stderr = run_cli(capsys, *arguments)
    assert (status, stdout) == (2, "")
    assert stderr.count("csaport: error:") == 1 and "Traceback" not in stderr
    return stderr.split("csaport: error:")[1]


def create_stock_session(path):
    return ort.InferenceSession(path, providers=["CPUExecutionProvider"])


class StockBackend(Backend):
    """A backend that runs each exported ONNX file unmodified, with default session options."""

    method = "stock ONNX Runtime"

    def load(self, stage, graph):
        session = create_stock_session(self.stages[stage].export_directory / graph.path)

        def run(buffers):
            feeds = {x.name: buffers[x.name] for x in graph.inputs}
            for value, result in zip(graph.outputs, session.run(None, feeds), strict=True):
                buffers[value.name][...] = result

        return run


def replace_in_method(patch, owner, name, old, new):
    function, namespace = inspect.unwrap(getattr(owner, name)), {}
    source = textwrap.dedent(inspect.getsource(function))
    assert source.count(old) == 1
    exec(source.replace(old, new), function.__globals__, namespace)
    patch.setattr(owner, name, namespace[name])


def create_zero_feeds(graph):
    return {value.name: np.zeros(value.shape, value.dtype) for value in graph.inputs}


def find_graph_by_name(directory, layer, name):
    return next(
        graph for graph in Manifest.load(directory).find_layer(layer, 0).graphs if Path(graph.path).stem == name
    )


def edit_graphs(directory, transform, pattern="**/*.onnx"):
    for path in directory.glob(pattern):
        model = onnx.load(path, load_external_data=False)
        transform(model.graph)
        path.write_bytes(model.SerializeToString())


@contextmanager
def open_stored_weight(directory, name):
    """Yield a writable memory map of the float32 weight `name` in the layer directory `directory`."""
    graph = onnx.load(directory / "prefill.onnx", load_external_data=False).graph
    tensor = next(tensor for tensor in graph.initializer if tensor.name == name)
    offset = onnx.external_data_helper.ExternalDataInfo(tensor).offset
    values = np.memmap(directory / "weights.bin", np.float32, "r+", offset, tuple(tensor.dims))
    yield values
    values.flush()


def assert_same_state(a, b):
    assert a.positions == b.positions
    for row_a, row_b in zip(a.rows, b.rows, strict=True):
        for name in row_a:
            np.testing.assert_array_equal(row_a[name], row_b[name], err_msg=name)


def generate_model_tensors(config=TINY, table_dtype=torch.float8_e4m3fn):
    """Return all weights of a preset model, keyed by the published names. Experts are FP4 if `config` specifies it."""
    source = PresetSource("preset:tiny")
    CheckpointSource.__init__(source, source.identity, dict(config))
    tensors = generate_v4_tensors(config)
    source.enable_whole_model()
    source.enable_draft(Options())
    for stage_spec in source.get_stage_specs(range(len(source.layers))):
        for expert_index in range(stage_spec.expert_count):
            load_stored_tensor = source.get_stage_weights(stage_spec, expert_index).stored
            for name in stage_spec.config.get_tensor_shapes():
                key, tensor = get_checkpoint_keys(stage_spec, expert_index, name)[0], load_stored_tensor(name)
                is_later_group = name.startswith("wo_a.") and key in tensors
                tensors[key] = torch.cat([tensors[key], tensor.raw_values]) if is_later_group else tensor.raw_values
                if tensor.is_fp4:
                    tensors[key.removesuffix("weight") + "scale"] = tensor.scales.to(torch.float8_e8m0fnu)
    for table in source.decoder.ngram_spec.tables if source.decoder.ngram_spec else ():
        rng, prefix = torch.Generator().manual_seed(table.layer), f"layers.{table.layer}.engram.embed"
        tensors[f"{prefix}.weight"] = torch.randn(table.row_count, table.width, generator=rng).to(table_dtype)
        if table_dtype == torch.float8_e4m3fn:
            exponents = torch.randint(-1, 2, (table.row_count, -(-table.width // 32)), generator=rng)
            tensors[f"{prefix}.scale"] = (2.0**exponents).to(torch.float8_e8m0fnu)
    return tensors


def quantize_like_published(tensors, block_size=128, includes_experts=False):
    """Return `tensors` with the matrices in FP8 that DeepSeek publishes so, each with its power-of-two scales."""
    quantized = dict(tensors)
    for key, matrix in tensors.items():
        if (includes_experts and ".experts." in key) or re.search(
            r"(attn\.(indexer\.)?w(q_.|kv|o_.)|shared_experts\.w.|engram\.wkv|main_proj)\.weight", key
        ):
            padding = (0, -matrix.shape[1] % block_size, 0, -matrix.shape[0] % block_size)
            amax = torch.nn.functional.max_pool2d(
                torch.nn.functional.pad(matrix.float().abs(), padding)[None], block_size
            )
            scales = (amax[0] / 448).log2().ceil().exp2()
            expanded = scales.repeat_interleave(block_size, 0).repeat_interleave(block_size, 1)
            quantized[key] = (matrix / expanded[: matrix.shape[0], : matrix.shape[1]]).to(torch.float8_e4m3fn)
            quantized[key.removesuffix("weight") + "scale"] = scales.to(torch.float8_e8m0fnu)
    return quantized


def write_published_checkpoint(directory, config=TINY, extra_tensors=None, table_dtype=torch.float8_e4m3fn):
    """Write a whole model with random weights in DeepSeek's published formats."""
    tensors, is_v41 = generate_model_tensors(config, table_dtype), "text_config" in config
    tensors |= {key: x.bfloat16() for key, x in tensors.items() if ".attn." in key and x.ndim == 2 and "ape" not in key}
    write_checkpoint(directory, config, quantize_like_published(tensors, 32 if is_v41 else 128) | (extra_tensors or {}))
    if is_v41:
        (directory / "tokenizer.json").write_bytes(build_byte_tokenizer())
    return directory


def sample_token_ids(*shape, vocab_size=256, seed=0):
    return np.random.default_rng(seed).integers(2, vocab_size, shape)
