"""Compares a whole model with the float64 reference on a text: perplexity, KL divergence and top-1 agreement."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ...runtime import Model
from ...runtime.errors import InputError
from ...runtime.format.manifest import Manifest
from ...runtime.format.report import TextReport
from ...runtime.format.stages import Array
from ...runtime.text.tokenizer import Tokenizer, TokenizerFiles
from ..options import create_block_settings
from ..progress import create_progress_bar
from ..reference.results import Past
from ..source import CheckpointSource
from .checkpoint_evaluator import CHUNK_TOKENS, CheckpointEvaluator, get_values
from .references import load_checkpoint_weights
from .tolerances import compute_kl_limit

MAX_TEXT_TOKENS = 4096  # from the start. The reference holds all their residual streams, and is slow.
_MAX_TEXT_CHARACTERS = 64 * MAX_TEXT_TOKENS  # read from the file: an upper bound for that many tokens


def read_tokens(path: Path, export_directory: Path, manifest: Manifest) -> list[Array]:
    """Return the first tokens of the text at `path`, split into sequences of at most the export's `max_context`."""
    tokenizer = Tokenizer(TokenizerFiles.read(export_directory, manifest.require_decoder(export_directory)), manifest)
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_MAX_TEXT_CHARACTERS)
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text: {error}") from None
    token_ids, max_context = np.array(tokenizer.encode(text)[:MAX_TEXT_TOKENS], np.int64), manifest.options.max_context
    if not (
        sequences := [
            sequence
            for sequence in np.split(token_ids, range(max_context, len(token_ids), max_context))
            if len(sequence) > 1
        ]
    ):
        raise InputError(
            f"{path} has {len(token_ids)} tokens, but next-token prediction requires a sequence of at least 2"
        )
    return sequences


def compare_on_text(
    model: Model, source: CheckpointSource, manifest: Manifest, sequences: Sequence[Array]
) -> TextReport:
    """Compare next-token predictions on `sequences`. The model and the reference each use their own top-k indices."""
    head, offset, metrics = source.get_stage_specs(manifest.layer_indices)[-1], 0, []
    with create_progress_bar(len(manifest.layers), "reference", "layer") as bar:
        settings = create_block_settings(replace(manifest.options, rounding="none"), 0)
        residual_state = CheckpointEvaluator(source, settings, sequences, bar.update).evaluate_layers()
    weights = load_checkpoint_weights(source, head)
    for token_ids in sequences:
        model.reset()
        for chunk_start in range(0, len(token_ids) - 1, CHUNK_TOKENS):
            chunk_end = min(chunk_start + CHUNK_TOKENS, len(token_ids) - 1)
            head_inputs = {name: x[offset + chunk_start : offset + chunk_end] for name, x in residual_state.items()}
            expected = _log_softmax(
                get_values(head.reference(head.config, weights, head_inputs, Past(0, {}), {}))["output"]
            )
            actual = _log_softmax(model.run([token_ids[chunk_start:chunk_end]], all_logits=True)[0])
            target_ids = token_ids[chunk_start + 1 : chunk_end + 1]
            losses = (-log_probs[np.arange(len(log_probs)), target_ids] for log_probs in (actual, expected))
            divergence = (np.exp(expected) * (expected - actual)).sum(1)
            metrics.append(np.stack([*losses, divergence, actual.argmax(1) == expected.argmax(1)]))
        offset += len(token_ids)
    loss, reference_loss, divergence, top_1_matches = np.concatenate(metrics, 1)
    limit = compute_kl_limit(manifest.options, len(loss))
    return {
        "tokens": len(loss),
        "perplexity": float(np.exp(loss.mean())),
        "reference_perplexity": float(np.exp(reference_loss.mean())),
        "kl_divergence": float(divergence.mean()),
        "max_kl_divergence": float(divergence.max()),
        "top_1_agreement": float(top_1_matches.mean()),
        "kl_divergence_limit": limit,
        "passed": bool(divergence.mean() <= limit),
    }


def _log_softmax(logits: Array) -> Array:
    shifted = logits.astype(np.float64) - logits.max(1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))
