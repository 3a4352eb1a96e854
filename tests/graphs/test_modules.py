"""The blocks as PyTorch modules, and the guarantees of the exported graphs."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch

from csaport.export import verify
from csaport.export.options import make_block
from csaport.export.source import open_source
from csaport.export.verification import verifier
from csaport.graphs import LatentAttention, Settings
from csaport.graphs.parts.fake_quantization import FP4, FP8, fake_quantize_entries, fake_quantize_index
from csaport.graphs.parts.selection import Selection
from csaport.runtime import Session
from csaport.runtime.backends.providers import ExecutionConfig, open_backend
from csaport.runtime.format.manifest import Manifest
from csaport.runtime.format.stage_files import StageFiles
from csaport.runtime.format.stages import DTYPES
from csaport.runtime.steps.loading import open_runners

from ..helpers import (
    LAYER_KINDS,
    StockBackend,
    assert_close,
    compute_token_errors,
    copy_directory,
    create_stock_session,
    create_zero_feeds,
    find_graph_by_name,
    open_stored_weight,
    sample_normal,
)


def run_pytorch_block(export_directory, layer, inputs, device="cpu", chunk_size=37):
    """Run the block that `layer` of the export was traced from on `inputs`, and return its output."""
    manifest = Manifest.load(export_directory)
    source = open_source(manifest.source.location)
    read_tensor = source.get_layer_weights(layer).read
    block = (
        make_block(source, source.family.complete_config(source.layers[layer], read_tensor), manifest.options, 0)
        .load(read_tensor)
        .to(device)
    )
    state, outputs, select = block.empty_state(device), [], getattr(block, "select_entries", None)
    for start in range(0, inputs["hidden_states"].shape[1], chunk_size):
        step_inputs = {name: torch.tensor(x[:, start : start + chunk_size]).to(device) for name, x in inputs.items()}
        if (indices := step_inputs.pop("selection", None)) is not None:
            block.select_entries = lambda *x, indices=indices: (
                select(*x) and Selection(indices.clamp(min=0), indices >= 0)
            )
        step_inputs = {name: x.to(block.settings.dtype) for name, x in step_inputs.items()}
        step_metadata = {"positions": [start], "lengths": [step_inputs["hidden_states"].shape[1]]}
        results = block(
            **step_inputs, **{name: torch.tensor(x, device=device) for name, x in step_metadata.items()}, **state
        )
        updated = {name: results[f"next_{name}"] for name in state}
        assert all(updated[port.name] is state[port.name] for port in block.state() if port.stride)
        state |= updated
        outputs.append(results["output"].float().cpu())
    return torch.cat(outputs, 1).numpy()


@pytest.mark.parametrize("layer", LAYER_KINDS)
@pytest.mark.parametrize(
    ("options", "median_tolerance", "max_tolerance"),
    [
        ({}, 1e-5, 1e-5),
        ({"form": "mask"}, 1e-5, 1e-5),
        ({"rounding": "deepseek"}, 1e-5, 1e-5),
        ({"weights": "int8"}, 1e-5, 0.02),  # a value on a rounding boundary may quantize either way
        ({"weights": "int8", "tune": "gpu"}, 1e-5, 1e-5),
        ({"dtype": "fp16"}, 2e-3, 2**-7),
        ({"dtype": "bf16"}, 0.016, 2**-4),
    ],
    ids=str,
)
@pytest.mark.slow
def test_modules_agree_with_their_graphs_on_every_token(create_export, layer, options, median_tolerance, max_tolerance):
    """Reduced precision may reorder nearly tied scores, so in those cases the module uses the graph's top-k indices."""
    export_directory, x = create_export(**options), sample_normal(1, 128 if layer == 1 else 280, 128)
    inputs, expected = {"hidden_states": x}, Session(export_directory, layer).run(x)
    if layer == 1 and max_tolerance > 1e-5:
        assert (
            np.median(compute_token_errors(run_pytorch_block(export_directory, layer, inputs), expected))
            < median_tolerance
        )
        inputs["selection"] = get_graph_selection(export_directory, x)
    errors = compute_token_errors(run_pytorch_block(export_directory, layer, inputs), expected)
    assert np.median(errors) < median_tolerance and errors.max() < max_tolerance


def get_graph_selection(export_directory, x):
    manifest = Manifest.load(export_directory)
    (runner,) = open_runners(
        open_backend([StageFiles(export_directory, manifest.find_layer(1, 0))], manifest, ExecutionConfig(threads=1)),
        manifest,
    )
    feeds = {"hidden_states": x.astype(DTYPES[runner.caller_inputs[0].dtype])}
    graph = next(graph for graph in runner.stage.graphs if graph.path.endswith("prefill.onnx"))
    return runner.run_graph(graph, feeds, {"positions": [0], "lengths": [128]}, ["selected"])["selected"].copy()


def test_the_latent_module_agrees_with_its_graphs(create_export):
    export_directory = create_export("latent")
    inputs = {
        "hidden_states": sample_normal(1, 90, 64),
        "latent": sample_normal(1, 90, 32),
        "key_rope": sample_normal(1, 90, 8),
    }
    assert_close(run_pytorch_block(export_directory, 0, inputs), Session(export_directory).run(**inputs))


def run_prefill(export_directory, x, length=128, **state):
    graph = find_graph_by_name(export_directory, 1, "prefill")
    feeds = create_zero_feeds(graph) | {"hidden_states": x, "lengths": np.array([length])} | state
    return dict(
        zip(
            (value.name for value in graph.outputs),
            create_stock_session(export_directory / graph.path).run(None, feeds),
            strict=True,
        )
    )


@pytest.mark.parametrize("form", ["gather", "mask"])
def test_top_k_ties_select_the_lower_index(create_export, tmp_path, form):
    export_directory = copy_directory(create_export(form=form), tmp_path)
    with open_stored_weight(export_directory / "layer_1", "wx.weight") as weight:
        weight[-8:] = 0  # the index heads' weights
    selected = run_prefill(export_directory, sample_normal(1, 128, 128))["selected"][0]
    for position in (2, 3, 40, 127):
        count = min((position + 1) // 4, 16)
        assert selected[position].tolist() == [*range(count), *[-1] * (16 - count)]


@pytest.mark.parametrize("form", ["gather", "mask"])
def test_a_masked_slot_that_is_gathered_has_no_weight(create_export, form):
    export_directory, x = create_export(form=form), sample_normal(1, 128, 128)
    clean = run_prefill(export_directory, x, length=20)
    corrupted = run_prefill(
        export_directory,
        x,
        length=20,
        **{name: np.full_like(clean[f"next_{name}"], 1e4) for name in ("compressed", "index_keys", "window")},
    )
    assert (clean["selected"][0, :20] == -1).any(-1).all()  # every token gathers unfilled slots
    np.testing.assert_array_equal(corrupted["output"], clean["output"])


def test_nan_padding_does_not_propagate_to_output_or_state(create_export):
    x = sample_normal(1, 128, 128)
    clean = run_prefill(create_export(), x, length=77)
    x[:, 77:] = np.nan
    for name, values in run_prefill(create_export(), x, length=77).items():
        np.testing.assert_array_equal(values, clean[name], err_msg=name)
    assert not clean["output"][:, 77:].any() and (clean["selected"][:, 77:] == -1).all()


@pytest.mark.parametrize("source", ["tiny", "latent", "csa_core"])
def test_graphs_are_standard_static_and_free_of_local_paths(create_export, source):
    export_directory = create_export(source)
    for layer in Manifest.load(export_directory).layers:
        for graph in layer.graphs:
            onnx.checker.check_model(export_directory / graph.path, full_check=True)
            model = onnx.load(export_directory / graph.path, load_external_data=False)
            assert [opset.domain for opset in model.opset_import] == [""]
            assert all(dim.dim_value for value in model.graph.input for dim in value.type.tensor_type.shape.dim)
            assert b".py" not in (export_directory / graph.path).read_bytes()
            results = create_stock_session(export_directory / graph.path).run(None, create_zero_feeds(graph))
            assert [result.shape for result in results] == [value.shape for value in graph.outputs]


def test_fp8_quantization_matches_pytorch_float8():
    x = torch.from_numpy(sample_normal(500, 64)) * torch.logspace(-7, 4, 500)[:, None] * torch.logspace(-6, 0, 64)
    scale = 2 ** (x.abs().amax(1, keepdim=True).clamp(min=1e-4).double() / FP8.max_value).log2().ceil().float()
    expected = torch.cat([(x / scale).to(torch.float8_e4m3fn).float() * scale, x[:, :2]], 1)
    assert torch.equal(fake_quantize_entries(torch.cat([x, x[:, :2]], 1), rotary_dim=2), expected)


def test_fp4_quantization_rounds_half_to_even():
    values = torch.tensor([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -2.625, 0.125, *[0] * 22] * 2)
    hadamard = torch.tensor([[(-1) ** (i & j).bit_count() for j in range(64)] for i in range(64)]) / 8  # self-inverse
    assert fake_quantize_index(values @ hadamard)[: FP4.block_size].tolist() == [
        6,
        0,
        1,
        1,
        2,
        2,
        4,
        4,
        -3,
        0,
        *[0] * 22,
    ]
    assert not fake_quantize_index(torch.zeros(1, 32)).any()


@pytest.mark.parametrize("exponent", range(-22, 20))
def test_scale_doubles_just_above_a_power_of_two(exponent):
    """The smallest subnormal is preserved under the correct scale, and rounds to zero under twice that scale."""
    x = torch.zeros(2, 66)
    x[:, 0], x[:, 1] = 448 * 2.0**exponent, 2.0 ** (exponent - 9)
    x[1, 0] = x[1, 0].nextafter(torch.tensor(torch.inf))
    assert fake_quantize_entries(x, rotary_dim=2)[:, :2].tolist() == [
        [448 * 2.0**exponent, 2.0 ** (exponent - 9)],
        [448 * 2.0**exponent, 0],
    ]


def test_invalid_or_unsupported_settings_are_rejected():
    config = open_source("preset:tiny").layers[1]
    for construct, message in [
        (lambda: replace(config, kind="CSA"), "kind must be one of"),
        (lambda: replace(config, kind="window"), "ratio must be 0"),
        (lambda: replace(config, index_topk=0), "index_topk"),
        (lambda: Settings(weights="INT8"), "weights must be one of float, int8"),
        (lambda: Settings(rounding=True), "rounding"),
        (lambda: Settings(dtype="fp16"), "dtype"),
        (lambda: Settings(batch_size=0), "batch-size"),
        (lambda: Settings(shard=1), "below shards"),
        (lambda: LatentAttention(open_source("preset:latent").layers[0], Settings(weights="int8")), "does not apply"),
    ]:
        with pytest.raises(ValueError, match=message):
            construct()


@pytest.mark.parametrize(
    ("source", "options"),
    [("latent", {}), ("latent", {"dtype": "fp16"}), ("tiny", {}), ("tiny", {"weights": "int8"}), ("csa_core", {})],
    ids=str,
)
def test_every_graph_meets_its_tolerance_in_stock_onnxruntime(create_export, monkeypatch, source, options):
    export_directory = create_export(source, **options)
    monkeypatch.setattr(verifier, "open_backend", lambda stages, *_: StockBackend(stages))
    assert verify(export_directory)["method"] == StockBackend.method
