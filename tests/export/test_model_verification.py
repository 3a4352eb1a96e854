"""Verification covers every stored weight, and the model as `Model` composes it."""

import json

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from csaport.export import VerificationError, export, pipeline, verify
from csaport.export.checkpoints.tokenizer import build_byte_tokenizer
from csaport.export.linking import dispatch
from csaport.export.tracing.stage_writer import StageWriter
from csaport.graphs.block import Block
from csaport.runtime import InputError, Model
from csaport.runtime.decoder.experts import Experts
from csaport.runtime.decoder.linked_step import LinkedStep
from csaport.runtime.decoder.sequences import DecoderSequences
from csaport.runtime.decoder.staged_steps import StagedSteps
from csaport.runtime.state.store import StateStore
from csaport.runtime.steps.runner import StageRunner

from ..helpers import (
    TINY,
    copy_directory,
    generate_model_tensors,
    read_directory_files,
    run_cli,
    run_failing_command,
    write_checkpoint,
)

pytestmark = pytest.mark.filterwarnings("ignore:without AVX-512")
CONFIG = TINY | {"num_hidden_layers": 2, "compress_ratios": [0, 4], "hc_sinkhorn_iters": 2}
ONE_LAYER = CONFIG | {"num_hidden_layers": 1, "n_routed_experts": 24}
OPTIONS = {"whole_model": True, "max_context": 4, "chunk_size": 1}


def write_model(directory, config, tensors=None):
    write_checkpoint(directory, config, tensors or generate_model_tensors(config))
    (directory / "tokenizer.json").write_bytes(build_byte_tokenizer())
    return directory


@pytest.fixture(scope="module")
def export_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("composition")
    export(write_model(directory / "checkpoint", CONFIG), directory / "export", whole_model=True, max_context=300)
    return directory / "export"


@pytest.mark.parametrize(
    ("expert_dtype", "options"),
    [("fp4", {}), ("fp4", {"qmoe": True}), ("fp4", {"dtype": "fp16"}), ("bf16", {}), ("bf16", {"weights": "int8"})],
    ids=str,
)
def test_swapped_experts_fail_verification(tmp_path, monkeypatch, expert_dtype, options):
    """The values are swapped after the source digest is taken, so only a weight comparison can detect it."""
    write_records = StageWriter._write_experts

    def write_swapped(self, relative_path, block, layout, get_weights, expert_count):
        source_digest = write_records(self, relative_path, block, layout, get_weights, expert_count)[1]
        records, _ = write_records(
            self, relative_path, block, layout, lambda k: get_weights({9: 14, 14: 9}.get(k, k)), expert_count
        )
        return records, source_digest

    monkeypatch.setattr(StageWriter, "_write_experts", write_swapped)
    source = write_model(tmp_path / "checkpoint", ONE_LAYER | {"expert_dtype": expert_dtype})
    with pytest.raises(
        VerificationError, match=r"stage 'weights': w1\.weight of expert 9 does not match the checkpoint"
    ):
        export(source, tmp_path / "export", **OPTIONS, **options)


@pytest.mark.parametrize(
    ("name", "options"), [("embed.weight", {}), ("gate.tid2eid", {}), ("head.weight", {"weights": "int8"})]
)
def test_one_corrupt_table_row_fails_verification(tmp_path, monkeypatch, name, options):
    pack = Block.pack

    def pack_with_corrupt_row(self, read):
        def read_with_corrupt_row(key):
            tensor = read(key).clone()
            if key == name:
                tensor[123] = tensor[123].roll(1) if "tid2eid" in key else 1.2 * tensor[123]
            return tensor

        return pack(self, read_with_corrupt_row)

    monkeypatch.setattr(Block, "pack", pack_with_corrupt_row)
    with pytest.raises(VerificationError, match=f"stage 'weights': {name} does not match the checkpoint"):
        export(write_model(tmp_path / "checkpoint", ONE_LAYER), tmp_path / "export", **OPTIONS, **options)


@pytest.mark.parametrize("expert_index", [0, 5])
def test_source_with_different_expert_is_rejected_and_export_is_unchanged(
    export_directory, tmp_path, capsys, expert_index
):
    tensors, initial_files = generate_model_tensors(CONFIG), read_directory_files(export_directory)
    tensors[f"layers.0.ffn.experts.{expert_index}.w2.weight"].view(torch.uint8)[7, 7] ^= 1
    source = write_model(tmp_path, CONFIG, tensors)
    message = run_failing_command(capsys, "verify", export_directory, "--source", source, "--layers", 0)
    assert "is not this export's source: layer 0's experts weights differ" in message
    assert read_directory_files(export_directory) == initial_files


def omit_routed_experts(monkeypatch):
    monkeypatch.setattr(Experts, "add_to", lambda *_: None)


def reverse_routing_weights(monkeypatch):
    add_to = Experts.add_to
    monkeypatch.setattr(Experts, "add_to", lambda self, *inputs: add_to(self, *inputs[:3], inputs[3][:, ::-1]))


def scale_residual_streams(monkeypatch):
    run_stateless = StageRunner.run_stateless

    def run_with_scaled_streams(self, inputs, *arguments):
        run_stateless(self, {name: 1.01 * x if name == "streams" else x for name, x in inputs.items()}, *arguments)

    monkeypatch.setattr(StageRunner, "run_stateless", run_with_scaled_streams)


def skip_last_layer(monkeypatch):
    execute = StagedSteps.execute

    def run_first_layer(self, *arguments):
        if len(calls := self._part.calls) > 7:
            calls[-1] = replace(calls[-1], inputs=calls[6].inputs)
            del calls[6:-1], self._runners[6:-1], self._is_attention[6:-1]
            self._last_readers.clear()
        return execute(self, *arguments)

    monkeypatch.setattr(StagedSteps, "execute", run_first_layer)


def bind_stale_streams(monkeypatch):
    record_program = pipeline.record_program

    def record_wrong_program(*arguments):
        program = record_program(*arguments)
        program[8].inputs["streams"] = program[6].inputs["streams"]
        return program

    monkeypatch.setattr(pipeline, "record_program", record_wrong_program)


def shift_dynamic_positions(monkeypatch):
    execute = StageRunner._execute

    def execute_at_wrong_positions(self, graph, feeds, control, first_slot):
        if graph.path.endswith("dynamic.onnx"):
            control = {**control, "positions": [position + 1 for position in control["positions"]]}
        return execute(self, graph, feeds, control, first_slot)

    monkeypatch.setattr(StageRunner, "_execute", execute_at_wrong_positions)


def shorten_dynamic_context(monkeypatch):
    text = dispatch.LONGEST_CONTEXT.replace("Add(positions, lengths)", "Max(lengths, lengths)")
    monkeypatch.setattr(dispatch, "LONGEST_CONTEXT", text)


def discard_recurrent_state(monkeypatch):
    monkeypatch.setattr(StateStore, "defer_state_update", lambda *_: None)


def shift_logits(monkeypatch):
    run = DecoderSequences.run
    monkeypatch.setattr(DecoderSequences, "run", lambda *arguments: np.roll(run(*arguments), 1, -1))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("inject_fault", "options", "expected_kind"),
    [
        (omit_routed_experts, {}, "experts"),
        (omit_routed_experts, {"dtype": "bf16", "weights": "int8"}, "experts"),
        (reverse_routing_weights, {"batch_size": 2, "tune": "gpu"}, "experts"),
        (scale_residual_streams, {"dtype": "bf16"}, "attention_input"),
        (skip_last_layer, {}, "experts"),
        (bind_stale_streams, {}, "expert_input"),
        (shift_dynamic_positions, {}, "window"),
        (shorten_dynamic_context, {}, "csa"),
        (discard_recurrent_state, {"weights": "int8"}, "window"),
        (shift_logits, {}, "head"),
    ],
)
def test_fault_between_correct_stages_fails_the_export(tmp_path, monkeypatch, inject_fault, options, expected_kind):
    inject_fault(monkeypatch)
    source = write_model(tmp_path / "checkpoint", CONFIG)
    with pytest.raises(VerificationError, match="the whole model") as raised:
        export(source, tmp_path / "export", whole_model=True, max_context=12, chunk_size=2, **options)
    report = raised.value.report
    assert all(stage["passed"] for stage in report["layers"]) and report["model"]["kind"] == expected_kind
    assert not (tmp_path / "export").exists()


@pytest.mark.slow
@pytest.mark.usefixtures("link_small_models")
def test_fault_in_linked_decode_step_is_recorded_until_verification_passes(export_directory, tmp_path, monkeypatch):
    directory, step = copy_directory(export_directory, tmp_path), LinkedStep.try_execute
    with monkeypatch.context() as patch, pytest.raises(VerificationError, match="linked decode step"):
        patch.setattr(
            LinkedStep, "try_execute", lambda self, token_ids, slots: step(self, (token_ids + 1) % 300, slots)
        )
        verify(directory)
    with pytest.raises(InputError, match="failed its last verification"):
        Model(directory)
    assert verify(directory)["model"]["passed"] and Model(directory).positions == [0]


@pytest.mark.parametrize("options", [{"dtype": "bf16", "rounding": "deepseek"}, {"weights": "int8"}], ids=str)
@pytest.mark.slow
def test_near_ties_in_routing_and_selection_do_not_fail_a_correct_export(tmp_path, options):
    tensors = generate_model_tensors(CONFIG)
    gate = tensors["layers.1.ffn.gate.weight"].float()
    tensors["layers.1.ffn.gate.weight"] = gate[:1] + 1e-7 * gate
    tensors["layers.1.ffn.gate.bias"].zero_()
    tensors["layers.1.attn.indexer.weights_proj.weight"][1:] = 0  # half of the scores are then exactly 0
    source = write_model(tmp_path / "checkpoint", CONFIG, tensors)
    assert export(source, tmp_path / "export", whole_model=True, max_context=140, **options).verification["model"][
        "passed"
    ]


def test_router_that_selects_every_expert_passes_verification(tmp_path):
    config = ONE_LAYER | {"n_routed_experts": 3, "num_experts_per_tok": 3, "num_hash_layers": 0}
    assert export(write_model(tmp_path / "checkpoint", config), tmp_path / "export", **OPTIONS).verification["passed"]


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda manifest: manifest["decoder"]["stages"].pop(4), "does not have the stages"),
        (lambda manifest: manifest["layers"].reverse(), r"in order, got [1, 0]"),
        (lambda manifest: manifest["decoder"].update(vocabulary=299), "its vocabulary is 299"),
        (lambda manifest: manifest["decoder"]["tokenizer"].update(path="gone.json"), "gone.json is missing"),
        (lambda manifest: manifest["decoder"]["tokenizer"].update(digest="0"), "tokenizer.json: expected XXH3-128"),
    ],
)
def test_verify_fails_on_export_that_model_rejects(export_directory, tmp_path, capsys, corrupt, message):
    path = copy_directory(export_directory, tmp_path) / "manifest.json"
    corrupt(manifest := json.loads(path.read_text()))
    path.write_text(json.dumps(manifest))
    with pytest.raises(InputError) as raised:
        Model(path.parent)
    status, _, stderr = run_cli(capsys, "verify", path.parent)
    assert status in (1, 2) and message in stderr and message in str(raised.value)
