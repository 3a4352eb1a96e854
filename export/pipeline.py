"""The export command: from a checkpoint to a verified export directory."""

import importlib.metadata
import itertools
import logging
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..graphs.block import Block, Port
from ..runtime.backends.cpu.pages import trim_heap
from ..runtime.backends.providers import ExecutionConfig
from ..runtime.format.draft import Draft
from ..runtime.format.files import StrPath, resolve_real_path
from ..runtime.format.manifest import FORMAT_VERSION, Manifest
from ..runtime.format.options import DEFAULT_MAX_ERROR, Options, resolve_max_error
from ..runtime.format.stages import Stage
from .directories.space import check_free_space
from .directories.staging import stage_export
from .drafts import select_draft
from .families.decoder_family import DecoderStageSpec
from .layer_selection import LayerSelection, add_producer_layers, select_layers
from .linking.draft_program import record_draft_programs
from .linking.dynamic_graph import write_dynamic_graphs
from .linking.graph_builder import StageLibrary
from .linking.linker import write_model_file
from .linking.program import record_program
from .ngram_files import estimate_table_bytes, read_token_map, write_ngram_files
from .options import check_tensor_volumes, make_block, make_layer_block, resolve_options
from .progress import create_progress_bar
from .source import CheckpointSource, open_source
from .text import format_layer_name, format_size
from .text_files import export_text_files
from .tracing.stage_writer import StageWriter
from .verification.command import check_verification_memory
from .verification.verifier import Verifier
from .whole_model import compute_stage_size, select_stage_specs, validate_whole_model_options, write_decoder_stage

log = logging.getLogger("csaport")


def export(
    source: StrPath,
    out: StrPath,
    *,
    layers: LayerSelection = None,
    whole_model: bool = False,
    qmoe: bool = False,
    draft: str | None = None,
    revision: str | None = None,
    verify: bool = True,
    max_error: float | None = None,
    overwrite: bool = False,
    **overrides: Any,
) -> Manifest:
    """Export layers of `source` to the directory `out`, and return its manifest. `overrides` are fields of `Options`.

    Raises InputError for bad input and VerificationError for a failed check. In both cases `out` is unchanged.
    """
    checkpoint = open_source(source, revision)
    if whole_model:
        checkpoint.enable_whole_model()
        validate_whole_model_options(layers, overrides)
    options = resolve_options(checkpoint, overrides)
    error_limit = resolve_max_error(max_error, options, DEFAULT_MAX_ERROR)
    selected_layers = add_producer_layers(
        select_layers(layers, range(len(checkpoint.layers))), checkpoint.get_producer_layers
    )
    for warning in checkpoint.family.get_warnings(checkpoint.fields):
        log.warning("%s: %s", checkpoint.identity.location, warning)
    check_tensor_volumes(checkpoint, selected_layers)
    select_draft(checkpoint, options, draft)
    checkpoint.validate_layers(selected_layers)  # first, since a block with a wrong, huge size is slow to build
    stage_specs = select_stage_specs(checkpoint, selected_layers, options, qmoe)
    token_map = read_token_map(checkpoint) if checkpoint.decoder and checkpoint.decoder.ngram_spec else None
    size = (
        estimate_table_bytes(checkpoint)
        + _compute_attention_size(checkpoint, selected_layers, options)
        + sum(compute_stage_size(checkpoint, spec, options) for spec in stage_specs)
    )
    if verify:
        check_verification_memory(checkpoint, selected_layers, options)
    manifest = Manifest(
        csaport_version=importlib.metadata.version("csaport"),
        source=checkpoint.identity,
        config=checkpoint.config,
        options=options,
        session_options=_get_session_entries(options),
        max_error=error_limit,
        layers=[],
    )
    work_items: list[DecoderStageSpec | tuple[int, int]] = [
        *stage_specs,
        *itertools.product(selected_layers, range(options.shards)),
    ]
    with (
        stage_export(resolve_real_path(out), overwrite) as output_directory,
        create_progress_bar(len(work_items), "exporting", "stage") as bar,
    ):
        _check_disk_space(checkpoint, selected_layers, output_directory, size)
        manifest.decoder = (
            export_text_files(checkpoint, checkpoint.decoder, output_directory) if checkpoint.decoder else None
        )
        if manifest.decoder and checkpoint.draft:
            manifest.decoder.draft = Draft(checkpoint.draft.block_size, checkpoint.draft.noise_id)
        checkpoint.fetch_layers(selected_layers)
        if token_map is not None:
            write_ngram_files(checkpoint, token_map, output_directory, manifest)
        writer, verifier = (
            StageWriter(output_directory, options, uses_kernels=qmoe or options.tune == "gpu"),
            Verifier(output_directory, manifest, checkpoint, error_limit, ExecutionConfig()),
        )
        for count, item in enumerate(work_items, 1):
            start_time, stage = time.monotonic(), _write_stage(writer, checkpoint, manifest, item)
            log.info(
                "[%d/%d] %s: wrote %d graphs and their weights, %s, in %.1f s",
                *(count, len(work_items), format_layer_name(stage.layer, stage.kind, stage.shard, options.shards)),
                *(
                    len(stage.all_graphs),
                    format_size(sum(file.bytes for file in stage.list_files())),
                    time.monotonic() - start_time,
                ),
            )
            if verify:
                verifier.verify_stage(stage)
                verifier.raise_if_failed()
                trim_heap()
            bar.update()
        if manifest.decoder and checkpoint.decoder:
            manifest.format_version, stage_library = FORMAT_VERSION, StageLibrary(writer.blocks, options.opset)
            model_library = (
                StageLibrary(writer.blocks, options.opset, True) if options.fuses_operators else stage_library
            )
            manifest.decoder.program = record_program(checkpoint, manifest)
            if checkpoint.draft:
                record_draft_programs(checkpoint.draft, manifest)
            manifest.decoder.has_fixed_capacity = _has_narrow_selections(writer, manifest)
            manifest.decoder.model = write_model_file(output_directory, manifest, model_library)
            write_dynamic_graphs(output_directory, manifest.layers, stage_library)
        if verify and manifest.decoder:
            verifier.check_composition()
            verifier.raise_if_failed()
        manifest.verification = verifier.create_report() if verify else None
        manifest.save(output_directory)
    return manifest


def _write_stage(
    writer: StageWriter, checkpoint: CheckpointSource, manifest: Manifest, item: DecoderStageSpec | tuple[int, int]
) -> Stage:
    """Write a decoder stage, or an attention layer's shard, and add it to `manifest`."""
    if isinstance(item, DecoderStageSpec):
        assert manifest.decoder
        stage = write_decoder_stage(writer, checkpoint, item, manifest.options)
        (manifest.decoder.draft if manifest.decoder.draft and stage.is_draft else manifest.decoder).stages.append(stage)
        return stage
    layer, shard = item
    weights = checkpoint.get_layer_weights(layer)
    block = make_layer_block(checkpoint, layer, manifest.options, shard, weights)
    layer_directory = f"layer_{layer}" if block.has_token_inputs() else ""
    directory = Path(layer_directory, f"shard_{shard}" if manifest.options.shards > 1 else "")
    stage = writer.write_stage(directory, layer, block, lambda _: weights)
    manifest.add_layer(stage, checkpoint.get_producer_layers(layer))
    return stage


def _has_narrow_selections(writer: StageWriter, manifest: Manifest) -> bool:
    """Return whether a selection that layers share would have more slots at a longer context than the export's."""

    def list_token_ports(block: Block) -> list[Port]:
        return [port for port in block.get_input_ports(1) if port.role == "token"]

    blocks = (writer.blocks[stage.kind, stage.layer] for stage in manifest.layers if stage.shared_inputs)
    longest = manifest.max_exportable_context
    return any(list_token_ports(x) != list_token_ports(x.with_settings(max_context=longest)) for x in blocks)


def _get_session_entries(options: Options) -> dict[str, str]:
    """These entries affect only speed: they control the fusion of DequantizeLinear and MatMul for ternary matrices."""
    if options.weights == "int8":
        return {}
    return {
        "session.qdq_matmulnbits_accuracy_level": "1",
        "optimization.disable_specified_optimizers": "MatMulAddFusion",
    }


def _compute_attention_size(checkpoint: CheckpointSource, layers: Sequence[int], options: Options) -> int:
    configs = [checkpoint.layers[layer] for layer in layers]
    sizes = {
        config: sum(x.nbytes for x in make_block(checkpoint, config, options, 0).buffers()) for config in set(configs)
    }
    return options.shards * sum(sizes[config] for config in configs)


def _check_disk_space(checkpoint: CheckpointSource, layers: Sequence[int], output_directory: Path, size: int) -> None:
    required_bytes, message = {output_directory: size}, f"{format_size(size)} of weights to write"
    if checkpoint.download_directory:
        required_bytes[checkpoint.download_directory] = download_bytes = checkpoint.get_download_size(layers)
        message = f"{format_size(download_bytes)} to download from commit {checkpoint.identity.commit}, {message}"
    log.info("%s: %s", checkpoint.identity.location, message)
    check_free_space(required_bytes)
