"""Resolves the export options for a source, and converts them to block settings."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields, replace
from typing import Any

from ..graphs import Block, Settings
from ..graphs.block import TORCH_DTYPES, StoredFormats
from ..runtime.errors import InputError
from ..runtime.format.options import MAX_CONTEXT, Options, format_cli_flag, validate_integer
from .checkpoints.formats import find_stored_formats
from .families.base import Config
from .families.decoder_family import DecoderStageSpec
from .source import CheckpointSource, Weights
from .tracing.limits import check_volume
from .tracing.plan import MAX_DRAFT_TOKENS

GPU_CHUNK_SIZE = 512  # keeps a GPU busy in attention. Verifying a graph on a CPU takes time in proportion to it.


def resolve_options(source: CheckpointSource, overrides: Mapping[str, Any]) -> Options:
    """Apply the source's defaults to `overrides`, in which None selects the default. Raise InputError for an option
    that the source's block does not support."""
    if unknown_names := overrides.keys() - {option.name for option in fields(Options)}:
        raise TypeError(f"export() has no option {min(unknown_names)!r}")
    values = {name: value for name, value in overrides.items() if value is not None}
    if name := source.family.block.find_unsupported_option(values):
        raise InputError(f"{format_cli_flag(name)} does not apply to {source.config['model_type']}")
    with source.wrap_config_errors():
        text_config = source.family.get_text_fields(source.fields)
        context_limit = min(
            text_config.read_integer("max_position_embeddings", MAX_CONTEXT, maximum=2**63), MAX_CONTEXT
        )
    if is_for_gpu := values.get("provider", "cpu") != "cpu":
        values.setdefault("dtype", "bf16")  # the published models overflow fp16
        if values.setdefault("tune", "gpu") != "gpu":
            raise InputError(f"--provider {values['provider']} requires --tune gpu, got --tune {values['tune']}")
    if "max_context" in source.family.block.supported_options:
        context = values.get("max_context", min(source.family.default_context, context_limit))
        values["max_context"] = validate_integer(format_cli_flag("max_context"), context, 1, context_limit)
        values.setdefault(
            "chunk_size", min(GPU_CHUNK_SIZE if is_for_gpu else Options.chunk_size, values["max_context"])
        )
    values.setdefault("rounding", source.family.default_rounding)
    values.setdefault("tune", "cpu" if values.get("dtype", Options.dtype) == "fp32" else "gpu")
    return Options(**values)


def create_block_settings(options: Options, shard: int, stored_formats: StoredFormats = ()) -> Settings:
    values: dict[str, Any] = asdict(options) | {"dtype": TORCH_DTYPES[options.dtype], "shard": shard}
    return Settings(**values, stored_formats=stored_formats)


def check_tensor_volumes(source: CheckpointSource, layers: Sequence[int]) -> None:
    for config in {source.layers[layer] for layer in layers}:
        for name, shape in source.family.get_tensor_shapes(config).items():
            check_volume(name, shape)


def make_block(
    source: CheckpointSource, config: Config, options: Options, shard: int, stored_formats: StoredFormats = ()
) -> Block:
    settings = create_block_settings(options, shard, stored_formats)
    settings = replace(settings, min_tail_length=MAX_DRAFT_TOKENS) if source.decoder else settings
    return _create_validated_block(source.family.block, config, settings)


def make_layer_block(source: CheckpointSource, layer: int, options: Options, shard: int, weights: Weights) -> Block:
    """Build the block of `layer`, in the formats that its `weights` allow."""
    config = source.family.complete_config(source.layers[layer], weights.read)
    keeps_formats = options.provider != "cpu" and options.weights == "float"
    formats = find_stored_formats(source.family.get_tensor_shapes(config), [weights.stored]) if keeps_formats else ()
    return make_block(source, config, options, shard, formats)


def make_stage_block(source: CheckpointSource, spec: DecoderStageSpec, options: Options) -> Block:
    """Build the block of `spec`, in the formats that its weights allow. FP4 experts are smaller than int8 ones."""
    if options.provider == "cpu":
        return make_decoder_block(source.complete_spec(spec), options)
    shapes = spec.config.get_tensor_shapes() if spec.kind != "embedding" else {}
    loaders = (source.get_stage_weights(spec, index).stored for index in range(spec.expert_count))
    keeps_formats = options.weights == "float" or spec.kind == "experts"
    return make_decoder_block(spec, options, find_stored_formats(shapes, loaders) if keeps_formats else ())


def make_decoder_block(spec: DecoderStageSpec, options: Options, stored_formats: StoredFormats = ()) -> Block:
    """Build the block of `spec` with a batch size of 1, whose one row packs the valid tokens of all sequences.
    Attention options are ignored."""
    step_size = min(options.chunk_size, spec.block.max_step_size)
    stage_options = replace(
        options, batch_size=1, max_context=step_size, chunk_size=step_size, form=Options.form, rounding=Options.rounding
    )
    return _create_validated_block(spec.block, spec.config, create_block_settings(stage_options, 0, stored_formats))


def _create_validated_block(block_class: Any, config: Config, settings: Settings) -> Block:
    try:
        block: Block = block_class(config, settings)
    except ValueError as error:
        raise InputError(str(error)) from None
    for port in (*block.get_input_ports(settings.chunk_size), *block.state()):
        check_volume(port.name, port.shape)
    for name, buffer in block.named_buffers() if block.uses_standard_operators else ():
        check_volume(name, tuple(buffer.shape))
    return block
