"""The graphs' guards against GPU-specific faults, which these tests simulate."""

import math

import numpy as np
import onnx
import pytest
import torch

from csaport.graphs.parts.rope import MAX_TWO_TERM_PERIODS, reduce_angle_range
from csaport.graphs.parts.scores import FloatScores
from csaport.graphs.parts.selection import Selection
from csaport.runtime.format.options import MAX_CONTEXT

from ..helpers import create_stock_session, create_zero_feeds, find_graph_by_name, sample_normal


def capture_node_inputs(export_directory, graph, operators, feeds):
    """Run `graph` on `feeds`, and return the first input of each node whose type is in `operators`."""
    model = onnx.load(export_directory / graph.path)
    names = list({node.input[0]: 0 for node in model.graph.node if node.op_type in operators})
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    return create_stock_session(model.SerializeToString()).run(names, create_zero_feeds(graph) | feeds)


def test_masked_scores_exceed_cuda_top_k_padding(create_export):
    feeds = {"hidden_states": sample_normal(1, 128, 128), "lengths": np.array([128])}
    scores = capture_node_inputs(create_export(), find_graph_by_name(create_export(), 1, "prefill"), {"TopK"}, feeds)
    assert np.finfo(np.float32).min < min(map(np.min, scores)) < -1e38


def test_out_of_range_top_k_indices_are_masked():
    selection = Selection.from_ranked(torch.tensor([[[2, -1, 3, -(2**40), 2**40, 0]]]), torch.tensor([[3]]))
    assert selection.to_output_indices().tolist() == [[[2, -1, -1, -1, -1, 0]]]
    assert selection.entries.tolist() == [[[2, 0, 0, 0, 0, 0]]]


@pytest.mark.parametrize("max_angle", [int(MAX_TWO_TERM_PERIODS * math.tau), 2**20, MAX_CONTEXT + 4096])
def test_range_reduction_preserves_angles_modulo_two_pi(max_angle):
    angles = torch.rand(200_000, generator=torch.Generator().manual_seed(0)).pow(3) * max_angle
    reduced = reduce_angle_range(angles, max_angle)
    assert reduced.abs().max() < math.tau
    assert (torch.exp(1j * reduced.double()) - torch.exp(1j * angles.double())).abs().max() < 1e-6


def test_sin_and_cos_inputs_are_below_two_pi(create_export):
    export_directory = create_export(layers=2, max_context=2**20, tune="gpu", verify=False)
    feeds = {"positions": np.array([2**20 - 128]), "lengths": np.array([128])}
    angles = capture_node_inputs(
        export_directory, find_graph_by_name(export_directory, 2, "prefill"), {"Sin", "Cos"}, feeds
    )
    assert len(angles) == 2 and 3 < max(np.abs(x).max() for x in angles) < math.tau


def test_half_precision_scores_do_not_overflow():
    q, weights, keys = (
        torch.from_numpy(sample_normal(*shape, seed=len(shape))) for shape in [(1, 2, 4, 64), (1, 2, 4), (9, 64)]
    )
    q, keys = q * 1e4, (keys[None] * 1e3).half()
    fp16_scores, fp32_scores = (FloatScores(q, weights, [x]) for x in (keys, keys.float()))
    actual, expected = (
        fp16_scores.compute_scores(fp16_scores.q, slice(None)),
        fp32_scores.compute_scores(fp32_scores.q, slice(None)),
    )
    assert fp16_scores.q.dtype == torch.float16 and (actual - expected).norm() < 2e-3 * expected.norm()
