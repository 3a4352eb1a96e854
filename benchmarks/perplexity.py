"""Perplexity of the demo model on its held-out text, at each precision."""

from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from transformers import DeepseekV4ForCausalLM

from csaport.export import export, verify
from csaport.runtime import Model

from .common import log_progress, print_table

DEMO_DIRECTORY = Path(__file__).parent.parent / "demo"
VARIANTS = {
    "fp32": {},
    "`--dtype fp16`": {"dtype": "fp16"},
    "`--dtype bf16`": {"dtype": "bf16"},
    "`--weights int8`": {"weights": "int8"},
    "`--weights int8 --dtype fp16`": {"weights": "int8", "dtype": "fp16"},
    "`--rounding deepseek`": {"rounding": "deepseek"},
}


def run(tmp_path):
    rows = []
    for variant, options in VARIANTS.items():
        log_progress(variant)
        export(DEMO_DIRECTORY / "model", tmp_path / "out", whole_model=True, verify=False, overwrite=True, **options)
        metrics = verify(tmp_path / "out", text=DEMO_DIRECTORY / "held-out.txt")["text"]
        rows.append(
            [
                variant,
                f"{metrics['perplexity']:.3f}",
                f"{metrics['kl_divergence']:.1e}",
                f"{metrics['top_1_agreement']:.1%}",
            ]
        )
    title = f"Perplexity on {metrics['tokens']} tokens, where the reference's is {metrics['reference_perplexity']:.3f}"
    print_table(title, ["Export", "Perplexity", "KL divergence", "Top-1 agreement"], rows)
    compare_with_transformers(tmp_path / "out")


def select_top_k_stably(scores, k, dim=-1, **_):
    """`torch.topk`, with ties going to the lower index."""
    return torch.return_types.topk([x.narrow(dim, 0, k) for x in scores.sort(dim=dim, descending=True, stable=True)])


def compare_with_transformers(export_directory):
    export(DEMO_DIRECTORY / "model", export_directory, whole_model=True, verify=False, overwrite=True)
    model = Model(export_directory)
    baseline = DeepseekV4ForCausalLM.from_pretrained(DEMO_DIRECTORY / "model", dtype=torch.float32)
    token_ids = model.tokenizer.encode((DEMO_DIRECTORY / "held-out.txt").read_text())
    sequences = torch.tensor(token_ids[: 12 * model.max_context]).reshape(12, 1, -1)
    logits, rows = [model.reset() or model.run(ids.numpy(), all_logits=True) for ids in sequences], []
    for name, top_k in (("torch.topk", torch.Tensor.topk), ("ties to the lower index", select_top_k_stably)):
        with patch.object(torch.Tensor, "topk", top_k), torch.no_grad():
            differences = np.abs(np.array(logits) - [baseline(ids).logits.numpy() for ids in sequences]).max(-1)
        rows.append([name, f"{(differences > 1e-3).mean():.1%}", f"{differences.max():.1e}"])
    print_table("fp32 logits against transformers", ["Its top-k", "Positions over 0.001", "Largest difference"], rows)
