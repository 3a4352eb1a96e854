"""Each lowering rule matches PyTorch, or raises an error that names the operator."""

import re
from types import SimpleNamespace

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
import torch.nn.functional as F

from csaport.export.tracing import tracer
from csaport.export.tracing.lowering import RULES
from csaport.export.tracing.lowering.fused import FUSED_FUNCTION_NAMES
from csaport.export.tracing.symbolic_tracer import BATCH_SAMPLES, TOKEN_SAMPLES, SymbolicTracer
from csaport.export.tracing.weights_file import WEIGHTS_FILE_NAME, ByteRange
from csaport.graphs.parts import ops
from csaport.graphs.parts.symbolic import clamp_size, create_size  # noqa: F401 (the cases use clamp_size)

from ..helpers import create_stock_session, sample_normal

INPUTS = {
    "x": torch.from_numpy(sample_normal(2, 3, 8)) * 3,
    "y": torch.from_numpy(sample_normal(2, 3, 8, seed=1)),
    "m": torch.from_numpy(sample_normal(5, 8, seed=2)),
    "half": torch.from_numpy(sample_normal(2, 8, seed=3)).half() * 1000,
    "i": torch.arange(-12, 12).reshape(3, 8),
    "j": torch.tensor([3, -3, 1, -1, 5, -7, 2, 12]),
    "index": torch.tensor([[4, 0, 2], [1, 3, 0]]),
    "cache": torch.from_numpy(sample_normal(2, 1, 6, 8, seed=4)),
    "codes": torch.arange(-20, 20, dtype=torch.int8).reshape(5, 8),
    "bytes": torch.tensor([255, 255, 0, 0, 1, 128, 254, 77], dtype=torch.uint8).repeat(8, 1),
}
PACKED = torch.arange(0, 256, 4, dtype=torch.uint8)  # a weight, not an input


def read_after_write(v):
    ops.write_rows(v.cache, v.x[:, None], v.index[:, 2])
    return v.cache + 1


EXPRESSIONS = """
v.x + v.y; 2 + v.x; v.i + 0.5; v.x - v.i; 1 - v.x; v.x * v.y; v.half * 1e-8; v.half * 0.5; v.half / 1e5
v.half * v.x[0, 0, 0]
v.x / v.y; v.i / v.j; 2 / v.x; v.i // 5; v.i // -5; v.i // v.j; v.i.div(v.j, rounding_mode="trunc")
torch.floor_divide(v.i, 4)
-v.x; v.i.abs(); v.x.relu(); F.relu(v.x); v.x.sin(); v.i.cos(); v.x.abs().log(); torch.pow(2.0, v.x); v.x.pow(2)
v.x.exp(); v.x.abs().sqrt(); v.x.sigmoid()
v.x.floor(); v.x.ceil(); (v.i / 2).round(); v.i.floor()
v.i < 2.5; v.i <= -2.5; v.i > v.x; v.i >= 2; 2.5 < v.i; (v.x > 0) & (v.y > 0)
v.x.to(torch.int64); v.x.to(dtype=torch.float16); v.i.float(); (v.x > 0).float()
torch.where(v.x > 0, v.x, v.y); torch.where(v.x > 0, 1.0, v.i); v.x.where(v.y > 0, v.y)
torch.where(v.i > 0, v.i, other=-1)
v.x.clamp(min=0); v.x.clamp(max=1); v.x.clamp(-1, 2); v.i.clamp(min=-1.5, max=2.5); v.x.clamp(min=v.y); v.x.clamp(2, 1)
v.x.sum(1); v.x.sum(); v.x.sum((0, -1), keepdim=True); (v.x > 0).sum(-1); v.x.amax(-1, keepdim=True); v.x.amax((0, 1))
v.x.reshape(6, -1); v.x.flatten(); v.x.flatten(start_dim=1); v.x[:, :0].reshape(0, 5); v.m.expand(3, 5, 8)
v.m.expand(1, -1, 8)
torch.arange(2000) + v.j[0]; torch.arange(2, 9000, 3)[:8] + v.j
v.x[:, -1]; v.x[1]; v.x[0, ..., -3]; v.x[:, None, 1:]; v.x[..., -5:-1]; v.x[:, 2:1]; v.x[:, :100]; v.x[1, 2, 3]
v.x.mT; v.x.transpose(0, 2); v.x[:, :1].transpose(0, 1); torch.cat([v.x, v.y]); torch.cat([v.x, v.y], dim=-1)
torch.cat([v.m, v.i])
v.x.split([3, 5], -1); v.x.split(3, dim=-1); v.x.split(9, 2); v.x.chunk(3, -1); v.x.chunk(2); v.x.chunk(5, 2)
F.embedding(v.index, v.m); v.m[:2].scatter(1, v.index, v.m[2:4, :3])
v.x @ v.m.mT; v.x @ v.m[0]; F.linear(v.x[0], v.m); F.linear(v.x[0], v.m, v.m[:, 0]); v.x.softmax(1); v.x.softmax(dim=-1)
torch.rms_norm(v.x, [8], v.m[0], 0.1); torch.rms_norm(v.x, [3, 8], v.y[0], 0.1)
ops.rotate(v.x, v.y[..., :4].cos(), v.y[..., :4].sin()); ops.rotate(v.x[:, :, None], v.y[..., :2], v.y[..., 2:4])
ops.select_top_indices(v.x.round(), 5); ops.write_rows(v.cache, v.x[:, None], v.index[:, 2]); read_after_write(v)
ops.dequantize_int8(v.codes, v.m[0]); ops.dequantize_int8(v.codes, v.half[0])
ops.dequantize_int4(v.packed, v.m[:2, :4], 16)
ops.quantize(v.m, v.m[:, 0].abs() / 50); ops.quantize(v.i / 2, torch.ones(3))
ops.matmul_integer(v.bytes, v.bytes.mT, v.bytes[0]); ops.matmul_integer(v.bytes[None], v.codes.mT, v.codes[2, 4])
"""
CASES = [case for line in EXPRESSIONS.strip().splitlines() for case in line.split("; ")]
UNSUPPORTED_CASES = {
    "v.x // 2": "__floordiv__ .* floats",
    "v.x.div(2, rounding_mode='floor')": "div .* floats",
    "torch.add(v.x, v.y, alpha=2)": "add .* 'alpha'",
    "v.x.round(decimals=1)": "round .* 'decimals'",
    "v.x.softmax(1, dtype=torch.float16)": "softmax .* 'dtype'",
    "v.x.sum(1, dtype=torch.float16)": "sum .* 'dtype'",
    "torch.arange(2000, dtype=torch.float16)": "arange .* 'dtype'",
    "F.embedding(v.index, v.m, max_norm=1.0)": "embedding .* max_norm",
    "v.m.scatter(1, v.index, 2.0)": "scatter .* source",
    "v.m[:2].scatter(1, v.index, v.m)": "scatter .* source",
    "(v.x > 0) + (v.y > 0)": "add .* booleans",
    "v.i & v.j": "__and__ .* integers",
    "v.i.pow(2)": "pow .* integers",
    "F.relu(v.x, inplace=True)": "relu .* in place",
    "v.x.to(v.half)": "to .* dtype",
    "v.x[:, ::2]": "__getitem__ .* step",
    "v.m[v.index]": "__getitem__ .* tensor",
    "v.m[True]": "__getitem__ .* boolean",
    "F.linear(v.x, v.m)": "linear .* matrices",
    "torch.rms_norm(v.x, [8])": "rms_norm .* weight",
    "ops.rotate(v.x, v.y[:1, :, :2], v.y[:1, :, :2])": "rotate .* broadcasting",
    "(v.cache[:, :, 1:], ops.write_rows(v.cache, v.x[:, None], v.index[:, 2]))": "write_rows .* read",
    "ops.matmul_integer(v.codes, v.bytes, v.bytes[0])": "matmul_integer .* signed rows",
    "v.x.add_(1)": "add_ has no ONNX form",
    "v.m.T": "T has no ONNX form",
    "v.x.tanh()": "tanh has no ONNX form",
}


def evaluate_case(case, values):
    results = eval(case, {"torch": torch, "F": F, "ops": ops, "read_after_write": read_after_write, "v": values})
    return results if isinstance(results, tuple) else (results,)


def trace_case(case, opset=24):
    case_tracer, packed = tracer.Tracer("case", opset), PACKED.to("meta")
    inputs = {name: case_tracer.add_input(name, x.shape, x.dtype) for name, x in INPUTS.items()}
    case_tracer.add_weight("packed", packed, ByteRange(0, PACKED.nbytes))
    with case_tracer:
        results = evaluate_case(case, SimpleNamespace(**inputs, packed=packed))
    return case_tracer.finish_model({f"result_{index}": result for index, result in enumerate(results)})


@pytest.mark.parametrize(
    ("case", "opset"), [(case, opset) for case in CASES for opset in (24, 18) if opset == 24 or "int4" not in case]
)
def test_lowering_rule_matches_pytorch(tmp_path, case, opset):
    (tmp_path / WEIGHTS_FILE_NAME).write_bytes(PACKED.numpy().tobytes())
    (path := tmp_path / "case.onnx").write_bytes(ir.to_proto(trace_case(case, opset)).SerializeToString())
    onnx.checker.check_model(path, full_check=True)
    results = create_stock_session(path).run(None, {name: x.numpy() for name, x in INPUTS.items()})
    expected_results = evaluate_case(
        case, SimpleNamespace(**{name: x.clone() for name, x in INPUTS.items()}, packed=PACKED)
    )
    for actual, expected in zip(results, expected_results, strict=True):
        np.testing.assert_allclose(
            actual, expected.numpy(), rtol=1e-5, atol=1e-6 * (actual.dtype == np.float32), strict=True
        )


# `x` is [batch, tokens, 8], and `b` and `t` are its two symbolic sizes.
SYMBOLIC_CASES = re.split(
    "[;\n] ?",
    """x.reshape(b * t, -1); x.flatten(0, 1).reshape(b, t, 2, 4); x.flatten(1); x.mT; x[:, 1:]; x[:, -1]; x[:, : t - 1]
x.split([1, t - 1], 1)[1]; x.chunk(2, -1)[1]; torch.cat([x, x], 1)[:, t:]; x[..., :1].expand(-1, t, 3)
torch.ones(b, t, 2); torch.zeros((t, 1)) + x; torch.arange(-(-t // 4)) * b; torch.arange(t // 2 + 1).clamp(max=t - 2)
ops.select_top_indices(x.mT, clamp_size(t, maximum=3)); x[:, : clamp_size(t // 4, minimum=1)]
(x @ x.mT).flatten(1); ops.quantize(x.flatten(0, 1), x.flatten(0, 1)[:, 0].abs() + 0.1)""",
)


def evaluate_symbolic_case(case, x):
    return eval(case, globals() | {"x": x, "b": x.shape[0], "t": x.shape[1]})


def trace_symbolically(case):
    symbolic_tracer = SymbolicTracer("case", 24)
    sizes = [create_size(samples, "Input") for samples in (BATCH_SAMPLES, TOKEN_SAMPLES)]
    x = symbolic_tracer.add_input("x", [*sizes, 8], torch.float32)
    with symbolic_tracer:
        output = evaluate_symbolic_case(case, x)
    return ir.to_proto(ir.Model(symbolic_tracer.finish_graph({"output": output}), ir_version=11))


@pytest.mark.parametrize("case", SYMBOLIC_CASES)
def test_graph_with_symbolic_sizes_matches_pytorch_at_any_size(case):
    session = create_stock_session(trace_symbolically(case).SerializeToString())
    for batch_size, token_count in [(1, 2), (3, 4), (2, 9)]:
        x = sample_normal(batch_size, token_count, 8)
        expected = evaluate_symbolic_case(case, torch.from_numpy(x)).numpy()
        np.testing.assert_allclose(session.run(None, {"x": x})[0], expected, rtol=1e-5, atol=1e-5, strict=True)


@pytest.mark.parametrize("case", ["x.reshape(len(x), -1)", "x[..., :t]", "x.reshape(x.numel())"])
def test_specializing_a_symbolic_size_is_rejected(case):
    with pytest.raises(NotImplementedError, match="symbolic"):
        trace_symbolically(case)


def test_every_rule_has_a_case(monkeypatch):
    """test_qmoe.py and test_gpu_exports.py cover the rules for ONNX Runtime's own operators."""
    used_rules, lower = set(), tracer.lower_call
    monkeypatch.setattr(tracer, "lower_call", lambda call, *args: used_rules.add(call.name) or lower(call, *args))
    for case in CASES:
        trace_case(case)
    for case in SYMBOLIC_CASES:
        trace_symbolically(case)
    assert used_rules == set(RULES) - {"apply_fp4_experts"} - FUSED_FUNCTION_NAMES


@pytest.mark.parametrize("case", UNSUPPORTED_CASES)
def test_unsupported_operation_is_rejected(case):
    with pytest.raises(NotImplementedError, match=UNSUPPORTED_CASES[case]):
        trace_case(case)


def test_common_subexpressions_and_dead_code_are_eliminated():
    graph = trace_case("(v.x.sin(), v.x.cos() + v.x.cos())[1]").graph
    assert [node.op_type for node in graph] == ["Cos", "Add"] and not graph.initializers
