"""The export options, from which the CLI, `export`, the blocks' settings and the manifest are all derived."""

import math
import numbers
from dataclasses import dataclass, field, fields
from typing import Any

from ..errors import InputError

MAX_CONTEXT = 2**24  # positions are exact in float32 up to this value
MAX_BATCH_SIZE = 1024
DRAFT_MODES = ("none", "lookup", "dspark")
DEFAULT_MAX_SEQUENCES, DEFAULT_MAX_QUEUE = 16, 256
DEFAULT_MAX_NEW_TOKENS = 128  # the default number of generated tokens
DEFAULT_MAX_ERROR = 0.05  # the default limit on the median error of int8 weights: over twice its typical value


def _define_size(default: int, maximum: int, help_text: str) -> Any:
    return field(default=default, metadata={"most": maximum, "help": help_text})


def _define_choice(help_text: str, *choices: str | int) -> Any:
    return field(default=choices[0], metadata={"choices": choices, "help": help_text})


@dataclass(frozen=True)
class Options:
    max_context: int = _define_size(32768, MAX_CONTEXT, "the most tokens in a sequence (default: {}; latent: 65536)")
    batch_size: int = _define_size(1, MAX_BATCH_SIZE, "sequences run together (default: {})")
    chunk_size: int = _define_size(128, 4096, "tokens in a prefill step (default: {})")
    dtype: str = _define_choice("precision (default: {})", "fp32", "fp16", "bf16")
    weights: str = _define_choice("int8 quantises the large matrices (default: {})", "float", "int8")
    form: str = _define_choice("gather the selected entries, or mask the rest (default: {})", "gather", "mask")
    rounding: str = _define_choice(
        "deepseek rounds caches as in training (default: {}; V4.1: deepseek)", "none", "deepseek"
    )
    tune: str = _define_choice("many specialised graphs, or few (default: {} for fp32, else gpu)", "cpu", "gpu")
    shards: int = _define_size(1, 1024, "split the heads over N devices (default: {})")
    opset: int = _define_choice("18 is for older runtimes (default: {})", 24, 18)
    provider: str = _define_choice(
        "cuda or tensorrt keeps FP8 and FP4 weights, and sets the defaults for a GPU (default: {})",
        *("cpu", "cuda", "tensorrt"),
    )

    def __post_init__(self) -> None:
        for option in filter(lambda option: option.metadata, fields(self)):
            value, choices = getattr(self, option.name), option.metadata.get("choices")
            if choices is None:
                number = validate_integer(
                    format_cli_flag(option.name), value, option.metadata.get("least", 1), option.metadata["most"]
                )
                object.__setattr__(self, option.name, number)
            elif value not in choices:
                raise InputError(
                    f"{format_cli_flag(option.name)} must be one of {', '.join(map(str, choices))}, got {value!r}"
                )
            else:
                object.__setattr__(self, option.name, choices[choices.index(value)])  # not 18.0, or NumPy's 18

    @property
    def fuses_operators(self) -> bool:
        """Whether model.onnx has ONNX Runtime's operators for CUDA, which have no float32 form."""
        return self.provider == "cuda" and self.dtype != "fp32"


def format_cli_flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def resolve_max_error(max_error: Any, options: Options, default: float) -> float:
    """Return the validated `max_error`, or `default`. It affects only verification, so it is not in `Options`."""
    if max_error is None:
        return default
    if options.weights != "int8":
        raise InputError(
            "--max-error limits the quantisation error and applies only with --weights int8, "
            f"got --weights {options.weights}"
        )
    if isinstance(max_error, bool) or not isinstance(max_error, numbers.Real) or not 0 < float(max_error) < 1:
        raise InputError(f"--max-error must be a fraction between 0 and 1, such as 0.05 for 5%, got {max_error!r}")
    return float(max_error)


def validate_integer(name: str, value: Any, minimum: int, maximum: int) -> int:
    is_number = not isinstance(value, bool | str) and hasattr(value, "__int__")
    if not is_number or not minimum <= value <= maximum or value != math.floor(value):
        raise InputError(f"{name} must be an integer from {minimum} to {maximum}, got {value!r}")
    return int(value)
