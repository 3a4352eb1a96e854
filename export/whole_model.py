"""Selects and writes a whole model's stages other than attention."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ..graphs.block import StoredFormats
from ..graphs.parts.signed_int8 import ResidualRowCapacity
from ..runtime.errors import InputError
from ..runtime.format.options import Options
from ..runtime.format.stages import Stage
from .checkpoints.formats import FP4_FORMAT, find_stored_formats
from .families.decoder_family import DecoderStageSpec
from .layer_selection import LayerSelection
from .linking.program import get_call_name
from .options import make_decoder_block, make_stage_block
from .source import QMOE_REQUIREMENT, CheckpointSource
from .tracing.stage_writer import StageWriter


def validate_whole_model_options(layers: LayerSelection, overrides: Mapping[str, Any]) -> None:
    if layers is not None:
        raise InputError("--layers does not apply with --whole-model, which needs every layer")
    if overrides.get("shards") not in (None, 1):
        raise InputError("--shards does not apply with --whole-model: the experts are not sharded")


def select_stage_specs(
    source: CheckpointSource, layers: Sequence[int], options: Options, qmoe: bool
) -> list[DecoderStageSpec]:
    """The head and the embedding come first: they are the largest tensors, and the heap is then at its smallest."""
    specs = sorted(source.get_stage_specs(layers), key=lambda spec: spec.kind not in ("embedding", "head"))
    if not qmoe:
        return specs
    if source.decoder is None:
        raise InputError("--qmoe applies only with --whole-model")
    if (options.dtype, options.tune, options.opset) != ("fp32", "cpu", 24):
        raise InputError(
            "--qmoe is for ONNX Runtime 1.32 on a CPU, and takes no other --dtype, --tune, --opset or --provider"
        )
    if not all(source.expects_fp4(spec) for spec in specs if spec.kind == "experts" and spec.draft_index is None):
        raise InputError(f"{QMOE_REQUIREMENT}, and those of {source.identity.location} are not: export without --qmoe")
    return [
        source.decoder.with_qmoe(spec) if spec.kind == "experts" and source.expects_fp4(spec) else spec
        for spec in specs
    ]


def compute_stage_size(source: CheckpointSource, spec: DecoderStageSpec, options: Options) -> int:
    if not spec.block.uses_standard_operators:
        return sum(buffer.nbytes for buffer in make_decoder_block(spec, options).buffers())
    formats: StoredFormats = ()
    if options.provider != "cpu" and spec.kind == "experts" and not source.download_directory:
        formats = find_stored_formats(spec.config.get_tensor_shapes(), [source.get_stage_weights(spec).stored])
    elif options.provider != "cpu" and source.expects_fp4(spec):
        formats = tuple((name, FP4_FORMAT) for name in ("w1", "w3", "w2"))
    elif source.expects_fp4(spec):
        spec = spec._replace(config=replace(spec.config, fp4=(ResidualRowCapacity(), ResidualRowCapacity())))
    return spec.expert_count * sum(buffer.nbytes for buffer in make_decoder_block(spec, options, formats).buffers())


def write_decoder_stage(
    writer: StageWriter, source: CheckpointSource, spec: DecoderStageSpec, options: Options
) -> Stage:
    is_draft = spec.draft_index is not None
    directory = Path(get_call_name(spec.kind, spec.layer, is_draft).replace(".", "/"))
    try:
        block = make_stage_block(source, spec, options)
        stage = writer.write_stage(
            directory, spec.layer, block, partial(source.get_stage_weights, spec), spec.expert_count
        )
    except InputError:
        raise
    except ValueError as error:  # values that the block cannot hold
        raise InputError(f"layer {spec.layer}: {error}") from None
    stage.is_draft = is_draft
    return stage
