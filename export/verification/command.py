"""The verify command: checks its arguments and the checkpoint, and records the outcome."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ...runtime import Model
from ...runtime.backends.gpu.tensors import to_host
from ...runtime.backends.providers import ExecutionConfig
from ...runtime.errors import CorruptExportError, InputError
from ...runtime.format.files import StrPath
from ...runtime.format.manifest import Manifest
from ...runtime.format.options import Options, resolve_max_error
from ...runtime.format.report import Report
from ...runtime.format.stages import Array
from ...runtime.steps.arguments import check_finite, validate_input_arrays
from ..drafts import select_draft
from ..layer_selection import LayerSelection, add_producer_layers, select_layers
from ..options import make_block
from ..progress import create_progress_bar
from ..source import CheckpointSource, open_source, reopen_source
from .memory import check_memory
from .record import record_verification
from .text import compare_on_text, read_tokens
from .verifier import VerificationError, Verifier


def verify(
    out: StrPath,
    *,
    source: StrPath | None = None,
    provider: str = "cpu",
    layers: LayerSelection = None,
    inputs: StrPath | None = None,
    text: StrPath | None = None,
    plot: StrPath | None = None,
    max_error: float | None = None,
    threads: int | None = None,
    device: int = 0,
) -> Report:
    """Verify the export in `out`, and return the report. Raises VerificationError if a check fails."""
    export_directory = Path(out)
    manifest = Manifest.load(export_directory)
    execution_config = ExecutionConfig(provider, threads, device)
    max_quantization_error = resolve_max_error(max_error, manifest.options, manifest.max_error)
    selected_layers = select_layers(layers, manifest.layer_indices)
    user_inputs = _load_user_inputs(Path(inputs), manifest) if inputs is not None else None
    if text is not None and (layers is not None or inputs is not None):
        raise InputError("--text runs the whole model, and cannot be combined with --layers or --inputs")
    sequences = read_tokens(Path(text), export_directory, manifest) if text is not None else []
    if plot is not None and (
        Path(plot).suffix.lower() not in (".png", ".svg", ".pdf") or not Path(plot).parent.is_dir()
    ):
        raise InputError(f"--plot needs a .png, .svg or .pdf file in an existing directory, got {plot}")
    checkpoint = reopen_source(manifest.source) if source is None else open_source(source)
    exported_source = CheckpointSource(manifest.source, manifest.config)
    if user_inputs is None:
        # The manifest's and the config's producer layers differ if a binding is wrong.
        selected_layers = add_producer_layers(
            selected_layers, manifest.get_producer_layers, exported_source.get_producer_layers
        )
        if missing_layers := set(selected_layers) - set(manifest.layer_indices):
            raise CorruptExportError(
                f"{export_directory} is missing layer {min(missing_layers)}, whose outputs a later layer reads"
            )
    for layer in selected_layers:
        has_same_config = checkpoint.layers[layer : layer + 1] == exported_source.layers[layer : layer + 1]
        if not has_same_config or checkpoint.get_producer_layers(layer) != exported_source.get_producer_layers(layer):
            raise InputError(
                f"{checkpoint.identity.location} is not this export's source: layer {layer}'s config differs"
            )
    if manifest.decoder and user_inputs is None:
        manifest.require_decoder(export_directory)
        if len(manifest.layers) != len(exported_source.layers):
            raise CorruptExportError(
                f"{export_directory} has {len(manifest.layers)} layers, "
                f"but its config has {len(exported_source.layers)}"
            )
        ngram_spec, exported_decoder = checkpoint.enable_whole_model().ngram_spec, exported_source.enable_whole_model()
        has_same_stages = checkpoint.get_stage_specs(manifest.layer_indices) == exported_decoder.stage_specs
        if not has_same_stages or ngram_spec != exported_decoder.ngram_spec:
            raise InputError(
                f"{checkpoint.identity.location} is not this export's source: its decoder's config differs"
            )
        if manifest.draft:
            _enable_draft(checkpoint, manifest)
    checkpoint.validate_layers(selected_layers)
    check_verification_memory(checkpoint, selected_layers, manifest.options)
    checkpoint.fetch_layers(selected_layers)

    verifier = Verifier(export_directory, manifest, checkpoint, max_quantization_error, execution_config)
    stage_results = []
    stages = [stage for stage in manifest.select_stages(selected_layers) if user_inputs is None or stage.is_attention]
    with create_progress_bar(len(stages), "verifying", "stage") as bar:
        for stage in stages:
            stage_results.append(verifier.verify_stage(stage, user_inputs))
            bar.update()
    if manifest.decoder and user_inputs is None and selected_layers == manifest.layer_indices:
        verifier.check_composition()
    if plot is not None and (plottable_results := [result for result in stage_results if result.traces]):
        from .plot import plot_verification  # slow to import

        plot_verification(plottable_results, manifest.options.shards, Path(plot))
    report = verifier.create_report()
    if user_inputs is None:
        record_verification(export_directory, manifest, report)
    verifier.raise_if_failed()
    if text is not None:
        model = Model(export_directory, provider, threads, device=device)
        text_report = compare_on_text(model, checkpoint, manifest, sequences)
        report = {**report, "text": text_report, "passed": text_report["passed"]}
        if not report["passed"]:
            raise VerificationError(report)
    return report


def _enable_draft(checkpoint: CheckpointSource, manifest: Manifest) -> None:
    select_draft(checkpoint, manifest.options, "dspark")
    assert checkpoint.draft and manifest.draft
    expected_keys = {(spec.kind, spec.layer) for spec in checkpoint.draft.stage_specs}
    has_same_stages = expected_keys == {(stage.kind, stage.layer) for stage in manifest.draft.stages}
    if not has_same_stages or checkpoint.draft.block_size != manifest.draft.block_size:
        raise InputError(f"{checkpoint.identity.location} is not this export's source: its draft layers differ")


def check_verification_memory(source: CheckpointSource, layers: Sequence[int], options: Options) -> None:
    for config in {source.layers[layer] for layer in layers}:
        check_memory(make_block(source, config, options, 0), list(source.family.get_tensor_shapes(config).values()))


def _load_user_inputs(path: Path, manifest: Manifest) -> Array:
    """Load hidden states [batch, tokens, hidden] from `path`. A single sequence is broadcast to every batch row."""
    layer = manifest.layers[0]
    if not layer.has_token_inputs:
        raise InputError("--inputs provides hidden states, but this export has no hidden states input")
    try:
        array: Array = np.lib.format.open_memmap(path, "r")
    except (ValueError, OSError, EOFError) as error:
        raise InputError(f"cannot read {path} as a .npy array of numbers: {error}") from None
    value = layer.caller_inputs[0]
    if array.ndim == 2 or array.shape[:-2] == (1,):
        array = np.broadcast_to(array, (value.shape[0], *array.shape[-2:]))
    if array.ndim == 3 and not 0 < array.shape[1] <= layer.capacity:
        raise InputError(f"{path} has {array.shape[1]} tokens, expected 1 to {layer.capacity}")
    arrays = validate_input_arrays({value.name: array}, [value], dynamic_token_axis=True)
    check_finite(arrays, [array.shape[1]] * len(array))
    return to_host(arrays[value.name])
