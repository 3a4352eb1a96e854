"""Builds each stage's reference from the checkpoint and, for an int8 export, from its quantized weights."""

from collections.abc import Mapping
from functools import partial

from ...runtime.errors import InputError
from ...runtime.format.expert_weights import ExpertWeightFile
from ...runtime.format.files import compute_content_digest
from ...runtime.format.options import Options
from ...runtime.format.stage_files import StageFiles
from ...runtime.format.stages import Stage
from ..families.decoder_family import DecoderStageSpec
from ..options import create_block_settings
from ..progress import create_progress_bar
from ..reference.decoder import LazyMatrix
from ..reference.matrices import open_checkpoint_matrix
from ..reference.results import Arrays, Reference
from ..source import CheckpointSource
from ..stored_rows import QuantizedRows, StoredRows
from ..stored_weights import StoredWeights

References = tuple[Reference, Reference | None]
"""The reference for a stage's graphs and, if that has quantized weights, one with the checkpoint's weights."""


def check_source_digest(source: CheckpointSource, stage: Stage, actual_digest: str) -> None:
    if actual_digest != stage.source_digest:
        description = "weights" if stage.is_attention else f"{stage.kind} weights"
        raise InputError(
            f"{source.identity.location} is not this export's source: layer {stage.layer}'s {description} differ"
        )


def create_stage_references(
    source: CheckpointSource, options: Options, files: StageFiles
) -> tuple[References, list[str]]:
    """Return the references of a stage that has one set of weights, and its stored weights that are wrong."""
    stage = files.stage
    if stage.is_attention:
        return create_attention_references(source, options, files)
    mismatched_names, arrays = find_mismatched_weights(source, files), StoredWeights(files).arrays
    return create_decoder_stage_references(source, find_stage_spec(source, stage), stage, arrays), mismatched_names


def find_stage_spec(source: CheckpointSource, stage: Stage) -> DecoderStageSpec:
    specs = source.get_stage_specs([min(stage.layer, len(source.layers) - 1)])
    return next(spec for spec in specs if (spec.kind, spec.layer) == (stage.kind, stage.layer))


def find_mismatched_weights(source: CheckpointSource, files: StageFiles) -> list[str]:
    """Compare the stage's stored weights, every expert's included, with the checkpoint. Return those that differ.

    Raises InputError if `source` is not the checkpoint that was exported.
    """
    stage, spec = files.stage, find_stage_spec(source, files.stage)
    expert_file = ExpertWeightFile(files.export_directory, stage) if stage.records else None
    mismatched_names, source_digests = [], []
    with create_progress_bar(spec.expert_count, "comparing weights", "set") as bar:
        for expert_index in range(spec.expert_count):
            weights = source.get_stage_weights(spec, expert_index)
            arrays = expert_file.get_expert_weights(expert_index) if expert_file else StoredWeights(files).arrays
            for name, stored_rows in open_stored_tensors(source, spec, stage, arrays).items():
                if not stored_rows.matches(weights.read(name).numpy(), (expert_file or files).release_pages):
                    mismatched_names.append(f"{name} of expert {expert_index}" if expert_file else name)
            source_digests.append(weights.compute_digest())
            bar.update()
    check_source_digest(
        source, stage, compute_content_digest("".join(source_digests).encode()) if expert_file else source_digests[0]
    )
    return mismatched_names


def create_attention_references(
    source: CheckpointSource, options: Options, files: StageFiles
) -> tuple[References, list[str]]:
    stage = files.stage
    weights, config = source.get_layer_weights(stage.layer), source.layers[stage.layer]
    settings, original, mismatched_names = create_block_settings(options, stage.shard), None, list[str]()
    if options.weights == "int8":
        reference, original, mismatched_names = source.family.create_quantized_references(
            config, settings, weights.read, files
        )
    else:
        reference = source.family.create_reference(config, settings, weights.read)
    check_source_digest(source, stage, weights.compute_digest())
    return (reference, original), mismatched_names


def open_stored_tensors(
    source: CheckpointSource, spec: DecoderStageSpec, stage: Stage, arrays: Arrays
) -> Mapping[str, StoredRows]:
    assert source.decoder
    is_fp4 = not stage.records and source.complete_spec(spec) != spec
    return source.decoder.open_stored_tensors(spec, stage, arrays, is_fp4)


def create_decoder_stage_references(
    source: CheckpointSource, spec: DecoderStageSpec, stage: Stage, arrays: Arrays, expert_index: int = 0
) -> References:
    """Return a decoder stage's references. `arrays` are the stored weights of `stage`, or of expert `expert_index`."""
    original = load_checkpoint_weights(source, spec, expert_index)
    quantized = {
        name: rows.to_reference_rows(original[name].row_count)
        for name, rows in open_stored_tensors(source, spec, stage, arrays).items()
        if isinstance(rows, QuantizedRows)
    }
    reference = partial(spec.reference, spec.config, original | quantized)
    return reference, partial(spec.reference, spec.config, original) if quantized else None


def load_checkpoint_weights(
    source: CheckpointSource, spec: DecoderStageSpec, expert_index: int = 0
) -> dict[str, LazyMatrix]:
    get_stored_tensor = source.get_stage_weights(spec, expert_index).stored
    return {name: open_checkpoint_matrix(get_stored_tensor(name)) for name in spec.config.get_tensor_shapes()}
