"""Replaces a model's attention modules, and restores them."""

import functools
from pathlib import Path
from typing import Any, Self

import torch

from ...graphs.block import TORCH_DTYPES
from ...runtime import InputError, Stack
from ...runtime.format.files import StrPath
from ...runtime.format.manifest import Manifest
from ...runtime.format.stage_files import StageFiles
from ..checkpoints.config_fields import ConfigFields
from ..families.v4.config import read_v4_layer_configs
from ..families.v4.family import V4Family
from ..layer_selection import LayerSelection, select_layers
from .attention import ExportedAttention
from .batch_runner import PaddedBatchRunner
from .weights import check_weights

# PyTorch's threads spin-wait for milliseconds after an operation. A smaller layer finishes within that time, so
# additional ONNX Runtime threads would only wait for a core.
MIN_BYTES_FOR_THREADS = 16e6


def swap_attention(
    model: Any,
    out: StrPath,
    *,
    layers: LayerSelection = None,
    provider: str = "cpu",
    threads: int | None = None,
    low_memory: bool = False,
    device: int = 0,
) -> Swap:
    """Make a `DeepseekV4ForCausalLM` run the export's layers, all or some. Undo it with `undo()`, or use `with`.

    The layers run on one `Stack`. The other arguments are as for a `Session`.
    """
    export_directory = Path(out)
    manifest = Manifest.load(export_directory)
    for owner, model_type in (
        ("model", getattr(model.config, "model_type", None)),
        ("export", manifest.config["model_type"]),
    ):
        if model_type not in V4Family.model_types:
            raise InputError(f"the {owner} has model_type {model_type}, but only deepseek_v4 can be swapped")
    fields = ConfigFields(model.config.to_dict())
    try:
        export_configs, model_configs = (
            read_v4_layer_configs(ConfigFields(manifest.config)),
            read_v4_layer_configs(fields),
        )
    except ValueError as error:
        raise InputError(f"invalid config of the model or of the export: {error}") from None
    selected_layers = select_layers(layers, manifest.layer_indices)
    for index in selected_layers:
        if export_configs[index : index + 1] != model_configs[index : index + 1]:
            raise InputError(f"layer {index} of the export has a different config than the model")
        if isinstance(model.base_model.layers[index].self_attn, ExportedAttention):
            raise InputError(f"layer {index} is already swapped: call undo() on that swap first")
    stages = [stage for stage in manifest.layers if stage.layer in selected_layers]
    if threads is None and max(stage.weights.bytes for stage in stages if stage.weights) < MIN_BYTES_FOR_THREADS:
        threads = 1
    stack = Stack(export_directory, provider, threads, layers=selected_layers, low_memory=low_memory, device=device)
    gpu = torch.device("cuda", device) if stack.on_device else None
    batch_runner, replacements = PaddedBatchRunner(stack, gpu, TORCH_DTYPES[manifest.options.dtype]), {}
    for index in selected_layers:
        original = model.base_model.layers[index].self_attn
        shards = [StageFiles(export_directory, stage) for stage in stages if stage.layer == index]
        check_weights(original, fields, model_configs[index], shards, manifest.options)
        replacements[index] = ExportedAttention(index, batch_runner).train(original.training)
    return Swap(model, replacements)


class Swap:
    def __init__(self, model: Any, replacements: dict[int, ExportedAttention]) -> None:
        self._model, layers = model, model.base_model.layers
        self._originals = {index: layers[index].self_attn for index in replacements}
        for index, replacement in replacements.items():
            layers[index].self_attn = replacement
        if hasattr(model, "generate") and "generate" not in vars(model):
            model.generate = _wrap_generate(model)

    def undo(self) -> None:
        layers = self._model.base_model.layers
        while self._originals:
            index, original = self._originals.popitem()
            layers[index].self_attn = original
        has_swapped_layers = any(isinstance(layer.self_attn, ExportedAttention) for layer in layers)
        if not has_swapped_layers and hasattr(vars(self._model).get("generate"), "is_swap_guard"):
            del self._model.generate

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


def _wrap_generate(model: Any) -> Any:
    generate = model.generate

    @functools.wraps(generate)
    def guarded_generate(inputs: Any = None, generation_config: Any = None, *args: Any, **options: Any) -> Any:
        def get_option(name: str) -> Any:
            return options.get(
                name, getattr(generation_config, name, None) or getattr(model.generation_config, name, None)
            )

        if (get_option("num_beams") or 1) > 1:
            raise InputError(
                "beam search reorders the cache, which exported attention does not support: use num_beams=1"
            )
        if get_option("assistant_model") is not None or get_option("prompt_lookup_num_tokens"):
            raise InputError("assisted generation crops the cache, which exported attention does not support")
        return generate(inputs, generation_config, *args, **options)

    guarded_generate.is_swap_guard = True  # type: ignore[attr-defined]
    return guarded_generate
