"""Compiles the GPU kernels at the published models' sizes, for each kind of GPU. That needs no GPU and no weights."""

import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from csaport.export.checkpoints.config_fields import ConfigFields
from csaport.export.options import make_block, make_decoder_block, resolve_options
from csaport.export.source import open_source
from csaport.export.tracing.stage_writer import _create_kernel_spec
from csaport.export.tracing.weights_file import compute_weight_layout
from csaport.graphs.block import StoredFormat
from csaport.runtime import DeviceTensor
from csaport.runtime.format.stages import DTYPES, Buffer, StoredWeight
from csaport.runtime.kernels.registry import get_kernel_class
from csaport.runtime.text.sampling import Draw

from ..helpers import DRAFTING_V4

pytest.importorskip("triton")
from csaport.runtime.kernels.gpu import compilation, drafting, matmul, plan, sampling, shortening, steps, top_k, weights

pytestmark = pytest.mark.kernels
SHARED_MEMORY_BYTES = {80: 166912, 89: 101376, 90: 232448, 100: 232448, 120: 101376}  # the most that a block may use
FP8_MATRICES = ("wq_a", "wkv", "wq_b", "wo_a", "wo_b", "indexer.wq_b", "w1", "w3", "w2")
FP8_FORMATS = (*((name, StoredFormat("fp8", 128)) for name in FP8_MATRICES), ("head", StoredFormat("bf16")))
FP4_FORMATS = tuple((name, StoredFormat("fp4", 32)) for name in ("w1", "w3", "w2"))


class LaunchRecorder(plan.Workspace):
    """Records each distinct launch. Its tensors have aligned addresses and no memory."""

    def __init__(self, capability):
        gpu = SimpleNamespace(capability=capability, allocate=lambda size: SimpleNamespace(handle=256))
        gpu.clear = gpu.upload = gpu.capture_stream = lambda *_: None
        super().__init__(
            gpu, lambda x, matrix, y: (lambda: None) if x.dtype == np.float32 == matrix.data.dtype else None
        )
        self.launcher, self.specializations = self, {}

    def bind(self, launch, stream=None):
        self.specializations[launch.get_specialization()] = None

    run = bind

    def allocate(self, shape, dtype):
        return DeviceTensor.zeros(self.gpu, tuple(shape), DTYPES[str(dtype).removeprefix("torch.")])

    def create_step(self, row_count):
        tables = self.allocate((row_count, 4), "int32"), self.allocate((1, 2), "int32")
        return plan.Step(*tables, 2**20, self.allocate((1,), "float32"))

    def add_block(self, block, row_count, **token_shapes):
        """`token_shapes` has the shape of one token and the dtype of each port that is not an input of `block`."""
        layout = compute_weight_layout(block)
        spec, file = _create_kernel_spec(block, layout), self.allocate((2**40,), "uint8")
        stored_weights = {
            name: StoredWeight(layout[name].offset, str(x.dtype)[6:], x.shape) for name, x in block.named_buffers()
        }
        kernel = get_kernel_class("gpu", spec.name)(
            spec.attributes | {"expert_count": 256}, weights.StageWeights(file, stored_weights)
        )
        tensors = {name: self.allocate((row_count, *shape), dtype) for name, (*shape, dtype) in token_shapes.items()}
        for port in (*block.get_input_ports(row_count), *block.state()):
            tensors[port.name] = self.allocate(port.shape[port.role == "token" :], port.dtype)
        tensors |= {f"next_{port.name}": tensors[port.name] for port in block.state()}
        kernel.add_launches(plan.Plan(self), self.create_step(row_count), tensors)


def record_flash_model(recorder, row_count):
    source = open_source("preset:flash")
    options, specs = resolve_options(source, {"provider": "cuda"}), source.enable_whole_model().stage_specs
    hidden, routing = (4096, "bfloat16"), {"selected": (6, "int64"), "shares": (6, "float32")}
    streams = {"output": hidden, "next_streams": (4, 4096, "float32"), "next_mixing": (5, 4, "float32")}
    ports = {"embedding": streams, "expert_input": streams | routing, "shared_expert": {"output": hidden}}
    ports |= {"experts": {"output": hidden, "shared_output": hidden} | routing, "head": {"output": (129280, "float32")}}
    recorder.add_block(make_block(source, source.layers[1], options, 0, FP8_FORMATS), row_count, output=hidden)
    for kind, spec in {spec.kind: spec for spec in specs if spec.kind in ports}.items():
        block = make_decoder_block(spec, options, FP4_FORMATS if kind == "experts" else FP8_FORMATS)
        recorder.add_block(block, row_count, **ports[kind])


def record_other_kernels(recorder):
    """V4.1's candidates, cache rounding and decoder, int8's transform, and the kernels that belong to no stage."""
    source = open_source("preset:v41-tiny")
    options = resolve_options(source, {"provider": "cuda", "weights": "int8"})
    config = next(config for config in source.layers if (config.kind, config.candidates) == ("full", "made"))
    outputs = {"output": (128, "bfloat16"), "selected": (16, "int64"), "candidates": (8, "int64")}
    v41_recorder = LaunchRecorder(recorder.gpu.capability)
    v41_recorder.add_block(make_block(source, config, options, 0), 1, **outputs)
    specs = {spec.kind: spec for spec in source.enable_whole_model().stage_specs}
    streams = {"output": (128, "bfloat16"), "next_streams": (4, 128, "float32"), "next_mixing": (6, 4, "float32")}
    for kind, ports in (("engram", streams), ("attention_input", streams), ("head", {"output": (300, "float32")})):
        v41_recorder.add_block(make_decoder_block(specs[kind], options), 1, **ports)
    names = "_update_state", "_score_blocks", "_transform_input", "_compute_gates", "_update_streams", "_read_streams"
    recorder.specializations |= {x: None for x in v41_recorder.specializations if x.function.__name__ in names}
    step, step_plan, logits = recorder.create_step(1), plan.Plan(recorder), recorder.allocate((1, 129280), "float32")
    steps.add_batch_description(step_plan, step, *[recorder.allocate((1,), "int64")] * 2)
    steps.add_overflow_check(step_plan, step, logits)
    top_k.add_full_selection(step_plan, step.tokens, 4, 1, recorder.allocate((1, 512), "int64"))
    steps.SlotCopier(recorder, [(logits, logits)]).copy_slots(recorder.get_scratch("sequences", (1, 2), plan.INT32), 1)
    states = [(Buffer("carried", "float32", (1, 1, 129280)), logits, logits)]
    shortening.StepShortener(recorder, states).shorten_steps([(0, 0, 1, 0)])
    sampling.sample_tokens(recorder, [logits[0]], [Draw(0, 1, 0)])


def record_draft_kernels(recorder):
    """Their matmuls are the decoder's."""
    source = open_source("preset:flash")
    source.fields = source.fields.merge(
        ConfigFields({name: DRAFTING_V4[name] for name in DRAFTING_V4 if "dspark" in name or "nextn" in name})
    )
    source.enable_whole_model()
    source.enable_draft(options := resolve_options(source, {"provider": "cuda", "rounding": "deepseek"}))
    draft_recorder, specs = LaunchRecorder(recorder.gpu.capability), {x.kind: x for x in source.draft.stage_specs}
    outputs = {"draft_input": (4096, "bfloat16"), "draft_keys": (512, "bfloat16"), "draft_markov": (129280, "float32")}
    for kind, output in (outputs | {"draft_attention": (5, 4096, "bfloat16")}).items():
        draft_recorder.add_block(make_decoder_block(specs[kind], options), 1, output=output)
    step_plan, step = plan.Plan(draft_recorder), recorder.create_step(1)
    int32, int64, logits = (recorder.allocate((1, 129280), x) for x in ("int32", "int64", "float32"))
    blocks, keys = drafting.Blocks(int32, int64, int64, int64, int32, 5), recorder.allocate((1, 128, 512), "bfloat16")
    drafting.add_window_append(step_plan, step, keys[0], window := drafting.describe_window(keys, keys))
    drafting.add_acceptance(step_plan, int32, int64, blocks, 7)
    drafting.add_window_gather(step_plan, int32, blocks, window, keys)
    drafting.add_token_choice(step_plan, blocks, 0, logits, logits, logits, int64)
    recorder.specializations |= {x: None for x in draft_recorder.specializations if x.function is not matmul._multiply}


def select_distinct(specializations):
    """Keep one plain matmul for each format and tile. The others differ only in the matrix's sizes."""

    def get_key(x):
        is_matmul = x.function is matmul._multiply
        return (x.signature, x.constants[-len(matmul.Tile._fields) :], x.stage_count) if is_matmul else x

    return {get_key(x): x for x in specializations}.values()


@pytest.mark.parametrize(
    "capability", [pytest.param(x, marks=[pytest.mark.exhaustive] * (x in (80, 100))) for x in SHARED_MEMORY_BYTES]
)
def test_every_kernel_compiles_and_fits_in_shared_memory(capability):
    recorder = LaunchRecorder(capability)
    for row_count in (1, 2048):
        record_flash_model(recorder, row_count)
    record_other_kernels(recorder)
    record_draft_kernels(recorder)
    sources = (path.read_text() for path in Path(plan.__file__).parent.glob("*.py"))
    launched_names = {name for source in sources for name in re.findall(r"(?:add_launch|Launch)\(\s*(_\w+)", source)}
    assert {x.function.__name__ for x in recorder.specializations} == launched_names
    for specialization in select_distinct(recorder.specializations):
        metadata = compilation.compile_kernel(specialization, capability).metadata
        assert metadata.shared <= SHARED_MEMORY_BYTES[capability], metadata.name
        assert not metadata.global_scratch_size and not metadata.profile_scratch_size, metadata.name
