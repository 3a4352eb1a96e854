import copy

import pytest
import torch
from transformers import DeepseekV4ForCausalLM

from benchmarks.transformers_layer import (
    SMALL_MODEL_OVERRIDES,
    TransformersLayer,
    create_transformers_config,
    read_transformers_weights,
)
from csaport.export import export, swap_attention
from csaport.export.source import open_source
from csaport.export.swap.weights import check_weights
from csaport.runtime import InputError
from csaport.runtime.format.manifest import Manifest
from csaport.runtime.format.stage_files import StageFiles

from ..helpers import ROOT, TINY, generate_v4_tensors, write_checkpoint

GREEDY_OPTIONS = {"max_new_tokens": 24, "min_new_tokens": 24, "do_sample": False, "pad_token_id": 0}
PROMPTS = torch.randint(2, 64, (3, 150), generator=torch.Generator().manual_seed(0))  # top-k discards from 68 tokens


@pytest.fixture(scope="module")
def model_and_export(tmp_path_factory):
    """Return a model whose generated tokens depend on its attention, and an export of its `save_pretrained` output."""
    directory, config = tmp_path_factory.mktemp("swap"), TINY | {"index_n_heads": 32}
    source = open_source(write_checkpoint(directory / "weights", config, generate_v4_tensors(config)))
    torch.manual_seed(0)
    model = DeepseekV4ForCausalLM(create_transformers_config(config, **SMALL_MODEL_OVERRIDES)).eval()
    for index, layer in enumerate(model.model.layers):
        layer.self_attn.load_state_dict(read_transformers_weights(source, index))
    model.save_pretrained(directory / "saved")
    export(directory / "saved", directory / "out", max_context=256, batch_size=3)
    return model, directory / "out"


def generate_with_logits(model, prompts, **options):
    result = model.generate(prompts, **GREEDY_OPTIONS, **options, output_logits=True, return_dict_in_generate=True)
    return result.sequences, torch.stack(result.logits)


def assert_same_generation(actual, expected):
    assert torch.equal(actual[0], expected[0])
    torch.testing.assert_close(actual[1], expected[1], atol=1e-4, rtol=0)


@pytest.mark.parametrize("layers", [None, 0, "1-2"])
@pytest.mark.slow
def test_greedy_generation_is_unchanged_and_swap_is_reverted(model_and_export, layers):
    model, directory = model_and_export
    mask = (torch.arange(150) >= torch.tensor([[0], [61], [147]])).long()
    calls = [(PROMPTS[:1], {}), (PROMPTS * mask, {"attention_mask": mask}), (PROMPTS[1:, :5], {"use_cache": False})]
    expected, modules = (
        [generate_with_logits(model, prompts, **options) for prompts, options in calls],
        list(model.modules()),
    )
    assert len(expected[0][0][0, 150:].unique()) > 3
    with swap_attention(model, directory, layers=layers):
        for (prompts, options), original in zip(calls, expected, strict=True):
            assert_same_generation(generate_with_logits(model, prompts, **options), original)
        swapped = [layer.self_attn for layer in model.model.layers if hasattr(layer.self_attn, "stack")]
        assert [attention.stack.positions for attention in swapped] == [[28, 28, 0]] * {None: 3, 0: 1, "1-2": 2}[layers]
    assert list(model.modules()) == modules and "generate" not in vars(model)


def test_swap_accepts_sharded_export(model_and_export, tmp_path):
    model, directory = model_and_export
    export(directory.parent / "saved", tmp_path / "out", layers=1, max_context=256, shards=2, verify=False)
    expected = generate_with_logits(model, PROMPTS[:1])
    with swap_attention(model, tmp_path / "out"):
        assert_same_generation(generate_with_logits(model, PROMPTS[:1]), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_beams": 2}, "beam search"),
        ({"prompt_lookup_num_tokens": 3}, "assisted generation"),
        ({"cache_implementation": "static"}, "StaticCache"),
        ({"max_new_tokens": 200, "min_new_tokens": 200}, "capacity of 256"),
        ({"num_return_sequences": 4, "do_sample": True}, "--batch-size 4"),
    ],
)
def test_unsupported_generation_options_are_rejected(model_and_export, options, message):
    with swap_attention(*model_and_export), pytest.raises(InputError, match=message):
        model_and_export[0].generate(PROMPTS[:1], **GREEDY_OPTIONS | options)


@torch.no_grad()
def test_cache_or_positions_inconsistent_with_session_state_are_rejected(model_and_export):
    model, _ = model_and_export
    with swap_attention(*model_and_export):
        cache = model(PROMPTS[:, :9], use_cache=True).cache
        with pytest.raises(InputError, match="cache of its last call"):
            model(PROMPTS[:, 9:10], cache=copy.deepcopy(cache))
        cache.reorder_cache(torch.tensor([1, 0, 2]))
        with pytest.raises(InputError, match="reordered"):
            model(PROMPTS[:, 9:10], cache=cache)
        with pytest.raises(InputError, match="position_ids"):
            model(PROMPTS[:1, :9], position_ids=torch.arange(5, 14)[None])
        with pytest.raises(InputError, match="already swapped"):
            swap_attention(*model_and_export)


def test_export_of_a_different_model_is_rejected(model_and_export, create_export):
    for directory, layers, message in [
        (create_export(), 0, "different weights"),
        (create_export(), 1, "different config"),
        (create_export("latent"), 0, "latent_attention"),
    ]:
        with pytest.raises(InputError, match=message):
            swap_attention(model_and_export[0], directory, layers=layers)


@pytest.mark.parametrize("options", [{}, {"weights": "int8", "shards": 2}, {"dtype": "fp16"}], ids=str)
@torch.no_grad()
@pytest.mark.slow
def test_every_weight_is_compared_and_lower_precision_model_is_accepted(model_and_export, tmp_path, options):
    directory, model = tmp_path / "out", copy.deepcopy(model_and_export[0])
    export(model_and_export[1].parent / "saved", directory, layers=1, max_context=99, verify=False, **options)
    for dtype in (torch.bfloat16, torch.float16):
        swap_attention(copy.deepcopy(model).to(dtype), directory)
    attention = model.model.layers[1].self_attn
    for weight in attention.parameters():
        original = weight.clone()
        weight.view(-1)[-1] += 0.2 * weight.abs().max()
        with pytest.raises(InputError, match="different weights"):
            swap_attention(model, directory)
        weight.copy_(original)
    attention.o_b_proj.bias = torch.nn.Parameter(torch.ones(128))
    with pytest.raises(InputError, match=r"o_b_proj\.bias"):
        swap_attention(model, directory)


@pytest.mark.parametrize("sample", ["v1", "v1-int8", "v2-int8"])
def test_stored_exports_are_compared_with_lower_precision_model(sample):
    directory, source = ROOT / "tests" / "stored" / sample / "export", open_source("preset:tiny")
    manifest, attention = Manifest.load(directory), TransformersLayer(source, 1, torch.bfloat16).attention
    args = (attention, source.fields, source.layers[1], [StageFiles(directory, manifest.layers[0])], manifest.options)
    check_weights(*args)
    attention.kv_proj.weight.data[3, 5] += 0.05
    with pytest.raises(InputError, match=r"wkv\.weight differs"):
        check_weights(*args)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="CUDA is not available in PyTorch")
def test_gpu_generation_is_unchanged(model_and_export):
    model, mask = (
        copy.deepcopy(model_and_export[0]).cuda(),
        (torch.arange(150) >= torch.tensor([[0], [61], [147]])).long(),
    )
    prompts, options = (PROMPTS * mask).cuda(), {"attention_mask": mask.cuda()}
    expected = generate_with_logits(model, prompts, **options)
    with swap_attention(model, model_and_export[1], provider="cuda"):
        assert_same_generation(generate_with_logits(model, prompts, **options), expected)
