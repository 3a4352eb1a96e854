"""The interface that every block implements, which keeps the exporter and the runtime independent of block types."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, NamedTuple, Self

import torch
from torch import Tensor, nn

from ..runtime.format.options import Options
from ..runtime.format.roles import Role

TORCH_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
TensorLoader = Callable[[str], Tensor]
"""Loads one of a layer's checkpoint tensors by name."""
KernelDescription = tuple[str, dict[str, float]]


class StoredFormat(NamedTuple):
    """A matrix's format in the checkpoint. A quantized one has a power-of-two scale for each `block_size` columns."""

    dtype: Literal["bf16", "fp8", "fp4"]
    block_size: int = 0


StoredFormats = tuple[tuple[str, StoredFormat], ...]
"""By the name of a matrix, without ".weight"."""
_UNIVERSAL_SETTINGS = frozenset(
    {"batch_size", "dtype", "tune", "opset", "provider", "shard", "stored_formats", "min_tail_length"}
)


@dataclass(frozen=True)
class Settings(Options):
    """The export options, the shard index, and the formats that a block may keep. With the model's config, they
    determine a block's graph.

    V4.1's short tail keeps at least `min_tail_length` tokens, so that a step of that many can be shortened.
    """

    dtype: torch.dtype = field(default=torch.float32, metadata={"choices": tuple(TORCH_DTYPES.values())})  # type: ignore[assignment]
    shard: int = field(default=0, metadata={"least": 0, "most": 2**31})
    stored_formats: StoredFormats = ()
    min_tail_length: int = field(default=0, metadata={"least": 0, "most": 2**31})

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.shard >= self.shards:
            raise ValueError(f"shard ({self.shard}) must be below shards ({self.shards})")

    def get_stored_format(self, *matrix_names: str) -> StoredFormat | None:
        """Return the format that all the named matrices have, if there is one."""
        formats = {dict(self.stored_formats).get(name) for name in matrix_names}
        return formats.pop() if len(formats) == 1 else None

    @property
    def uses_integer_matmul(self) -> bool:
        """Whether int8 matrices use integer matmul, which is fastest on a CPU and which GPU runtimes do not support."""
        return self.weights == "int8" and self.is_cpu_float32

    @property
    def is_cpu_float32(self) -> bool:
        return self.tune == "cpu" and self.dtype == torch.float32

    @property
    def tile_elements(self) -> int:
        """The target element count of an intermediate: within a CPU's last-level cache, or moderate on a GPU."""
        return 2**22 if self.tune == "cpu" else 2**27


class Port(NamedTuple):
    """An input or a state tensor. Row j of a cache is written by token `j * stride + offset`."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    role: Role = "token"
    stride: int | None = None
    offset: int = 0


class Cost(NamedTuple):
    """A lower bound on the work of one step. `integer_flops` is the subset of `flops` on 8-bit integers."""

    flops: int
    bytes: int
    integer_flops: int = 0


class WeightModule(nn.Module):
    """A module that stores one checkpoint tensor. It is created on the meta device, and weights are loaded later."""

    def pack(self, tensor: Tensor) -> dict[str, Tensor]:
        """Convert `tensor` to this module's buffers, keyed by name."""
        raise NotImplementedError


class Block(nn.Module):
    """One attention layer, or one shard of it.

    `forward` takes the inputs and the state by name, and `context`, an upper bound on the length of every sequence
    after the step. It returns the outputs by name, with the new value of state X as `next_X`.
    """

    supported_options: ClassVar[frozenset[str]]
    """The settings that this block supports, in addition to those that every block does."""
    debug_output_names: frozenset[str] = frozenset()
    """The names of the outputs that only verification reads."""
    weights_are_inputs: ClassVar[bool] = False
    """Whether one set of graphs serves many sets of weights, of which each step uses only a few."""
    uses_standard_operators: ClassVar[bool] = True
    """Whether its graphs use only standard ONNX operators. Other graphs run only in ONNX Runtime, on a CPU."""
    kind: str
    config: Hashable

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        if name := self.find_unsupported_option(vars(settings)):
            raise ValueError(f"{name} does not apply to {type(self).__name__}")
        self.settings = settings

    @classmethod
    def find_unsupported_option(cls, settings: Mapping[str, Any]) -> str | None:
        """Return the alphabetically first name in `settings` that is unsupported and has a non-default value."""
        unsupported_names = settings.keys() - cls.supported_options - _UNIVERSAL_SETTINGS
        return min((name for name in unsupported_names if settings[name] != getattr(Settings, name)), default=None)

    def with_settings(self, **changes: Any) -> Self:
        """Return a copy of this block with `changes` applied to its settings, and no weights loaded."""
        return type(self)(self.config, replace(self.settings, **changes))  # type: ignore[call-arg, arg-type]

    def has_token_inputs(self) -> bool:
        return any(port.role == "token" for port in self.get_input_ports(1))

    def get_input_ports(self, token_count: int) -> list[Port]:
        raise NotImplementedError

    def state(self) -> list[Port]:
        return []

    def estimate_cost(self, token_count: int, context: int) -> Cost:
        raise NotImplementedError

    def describe_kernel(self) -> KernelDescription | None:
        """Return the name and attributes of the kernel that computes this block from its buffers, if any does."""
        return None

    def get_context_thresholds(self) -> list[int]:
        """Return the context lengths up to which a step can use a cheaper algorithm, not only smaller tensors."""
        return []

    def get_step_sizes(self) -> tuple[int, ...] | None:
        """Return the token counts between 1 and `chunk_size` to export graphs for, or None for the plan's default."""
        return None

    def iter_checkpoint_tensors(self, load_tensor: TensorLoader) -> Iterator[tuple[WeightModule, Tensor]]:
        """Yield each `WeightModule` with its checkpoint tensor, loading one tensor at a time."""
        yield from ()

    def pack(self, load_tensor: TensorLoader) -> Iterator[tuple[str, Tensor]]:
        """Yield every buffer with its `state_dict` name, lazily, so that the entire layer is never in memory."""
        names = {module: name for name, module in self.named_modules()}
        for module, tensor in self.iter_checkpoint_tensors(load_tensor):
            for key, packed in module.pack(tensor).items():
                yield f"{names[module]}.{key}", packed.contiguous()

    def load(self, load_tensor: TensorLoader) -> Self:
        """Load the weights, for running the block in PyTorch."""
        self.load_state_dict(dict(self.pack(load_tensor)), assign=True)
        return self

    def empty_state(self, device: torch.device | str = "cpu") -> dict[str, Tensor]:
        return {port.name: torch.zeros(port.shape, dtype=port.dtype, device=device) for port in self.state()}
