"""The storage formats of an expert matrix: floats, FP8, MXFP4 and NVFP4. Other formats raise an error that names them.

INT4, NF4 and FP4 all pack two values into a byte, so the tensor headers alone cannot distinguish them. Packed bytes are
read as FP4 only if config.json or the scale format indicates FP4, and config.json names no other 4-bit format.
"""

import re
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from ....graphs.block import TensorLoader
from ....runtime.errors import InputError
from ...checkpoints.checkpoint import FLOAT_DTYPES, Checkpoint
from ...checkpoints.config_fields import ConfigFields
from ...checkpoints.stored_tensor import FP4_BLOCK, StoredTensor
from ...checkpoints.tensor_file import SAFETENSORS_DTYPES, TensorHeader
from ..checkpoint_tensor import CheckpointTensor
from .tensors import FP8_DTYPE, SCALE_DTYPES, ScaledTensor, decode_scales, find_unique_key

NVFP4_BLOCK = (1, 16)
_PACKED_DTYPES = ("I8", "U8", "F4")
# NVFP4's per-matrix scale. NVIDIA ModelOpt stores a multiplier, and compressed-tensors a divisor.
_GLOBAL_MULTIPLIER, _GLOBAL_DIVISOR = "weight_scale_2", "weight_global_scale"
# These quantize a matmul's input, which csaport keeps in floating point.
_ACTIVATION_SCALES = ("input_scale", "input_global_scale")

_FORMAT_FIELD = re.compile(r"(expert_)?dtype|type|format|fmt|(\w+_)?quant_(algo|type)")
_ACTIVATION_SECTION = re.compile("activation|input|output|kv_cache|bias|scale")
_FP4_NAME = re.compile("fp4|e2m1", re.IGNORECASE)
_OTHER_PACKED_NAME = re.compile(r"int\d*$|int[2-8]|nf4|w[2-8]a\d|awq|gptq|^pack-quantized", re.IGNORECASE)
_REMEDIATION = (
    "csaport reads experts in floats, FP8, MXFP4 or NVFP4: export the original checkpoint, or dequantize this one"
)


class DeclaredFormat(NamedTuple):
    """The packed expert format declared in config.json. `conflict` describes a field that names a non-FP4 format."""

    is_fp4: bool
    conflict: str | None


def read_declared_format(fields: ConfigFields) -> DeclaredFormat:
    config = {name: fields.get(name) for name in ("expert_dtype", "quantization_config") if name in fields}
    is_fp4, conflicts = False, []
    for path, value in _iter_format_fields(config, ""):
        if _FP4_NAME.search(value):
            is_fp4 = True
        elif path.endswith("expert_dtype") or _OTHER_PACKED_NAME.search(value):
            conflicts.append(f"{path} is {value!r}")
    return DeclaredFormat(is_fp4, conflicts[0] if conflicts else None)


def _iter_format_fields(section: dict[str, Any], prefix: str) -> Iterator[tuple[str, str]]:
    """Yield the path and value of each field of `section`, at any depth, that names a weight format."""
    for name, value in section.items():
        if isinstance(value, str) and _FORMAT_FIELD.fullmatch(name):
            yield prefix + name, value
        elif not _ACTIVATION_SECTION.search(name):
            for child in value if isinstance(value, list) else [value]:
                if isinstance(child, dict):
                    yield from _iter_format_fields(child, f"{prefix}{name}.")


@dataclass
class ExpertMatrix(CheckpointTensor):
    """An expert's matrix. `tensor` has its key, block scales and logical shape, and reads it if it is not packed."""

    tensor: ScaledTensor
    declared_format: DeclaredFormat
    global_scale_key: str | None = None
    activation_scale_keys: tuple[str, ...] = ()

    @staticmethod
    def from_scaled_tensor(
        tensor: ScaledTensor, declared_format: DeclaredFormat, checkpoint_keys: Container[str]
    ) -> ExpertMatrix:
        """Find the global and activation scales of `tensor` among `checkpoint_keys`."""
        module = tensor.key.rpartition(".")[0]
        global_scale_key = find_unique_key(
            [f"{module}.{name}" for name in (_GLOBAL_MULTIPLIER, _GLOBAL_DIVISOR)], checkpoint_keys
        )
        activation_keys = tuple(key for name in _ACTIVATION_SCALES if (key := f"{module}.{name}") in checkpoint_keys)
        return ExpertMatrix(tensor, declared_format, global_scale_key, activation_keys if tensor.scale_key else ())

    @property
    def keys(self) -> tuple[str, ...]:
        return (*self.tensor.keys, *filter(None, [self.global_scale_key]), *self.activation_scale_keys)

    def validate_checkpoint(self, checkpoint: Checkpoint) -> None:
        self.check_headers(checkpoint.get_header)

    def check_headers(self, get_header: Callable[..., TensorHeader]) -> None:
        key, (row_count, column_count) = self.tensor.key, self.tensor.shape
        dtype, shape = get_header(key, SAFETENSORS_DTYPES)
        if dtype in (*FLOAT_DTYPES, FP8_DTYPE):
            if self.global_scale_key:
                raise InputError(f"{self.global_scale_key} belongs to NVFP4, but {key} is stored as {dtype}")
            self.tensor.check_headers(get_header)
            return
        if conflict := self.declared_format.conflict:
            raise InputError(
                f"{key} is stored as {dtype}, but in config.json {conflict}, which is not FP4. {_REMEDIATION}"
            )
        # An F4 header counts values, and the others count bytes.
        packed_shape = (row_count, column_count if dtype == "F4" else column_count // 2)
        if dtype not in _PACKED_DTYPES or shape[-2:] != packed_shape:
            raise InputError(
                f"{key} is stored as {dtype} {list(shape)}, which is not FP4: config.json implies {list(packed_shape)} "
                f"in one of {', '.join(_PACKED_DTYPES)}. It may be an integer format, such as INT8 or W4A16. "
                f"{_REMEDIATION}"
            )
        get_header(key, _PACKED_DTYPES, packed_shape)
        self._check_scale_headers(get_header)

    def _check_scale_headers(self, get_header: Callable[..., TensorHeader]) -> None:
        key, scale_key, (row_count, column_count) = self.tensor.key, self.tensor.scale_key, self.tensor.shape
        block_size = self._block_shape[1]
        if column_count % block_size or not scale_key:
            raise InputError(f"{key} is FP4, which needs a scale for each {block_size} columns")
        if self.global_scale_key:
            get_header(self.global_scale_key, FLOAT_DTYPES, (), (1,))
        elif get_header(scale_key, SAFETENSORS_DTYPES).dtype == FP8_DTYPE:
            raise InputError(
                f"{scale_key} is E4M3, as in NVFP4, but the global scale of {key} is missing: expected "
                f"{_GLOBAL_MULTIPLIER} or {_GLOBAL_DIVISOR} in the same module"
            )
        scale_dtypes = (FP8_DTYPE, *FLOAT_DTYPES) if self.global_scale_key else SCALE_DTYPES
        get_header(scale_key, scale_dtypes, (row_count, column_count // block_size))

    @property
    def _block_shape(self) -> tuple[int, int]:
        return NVFP4_BLOCK if self.global_scale_key else FP4_BLOCK

    def load(self, load_tensor: TensorLoader) -> StoredTensor:
        raw_values = load_tensor(self.tensor.key)
        if raw_values.is_floating_point():
            return self.tensor.decode(raw_values, load_tensor)
        assert self.tensor.scale_key
        scales = decode_scales(load_tensor(self.tensor.scale_key))
        if self.global_scale_key:
            global_scale = load_tensor(self.global_scale_key).float()
            scales = scales / global_scale if self.global_scale_key.endswith(_GLOBAL_DIVISOR) else scales * global_scale
        matrix = StoredTensor(raw_values, scales, self._block_shape, is_fp4=True)
        if not (self.global_scale_key or self.declared_format.is_fp4 or matrix.get_fp4_scales() is not None):
            raise InputError(
                f"{self.tensor.key} is ambiguous: it packs 4-bit values, its scales are not powers of two, and "
                'config.json has no expert_dtype. If it is FP4, set "expert_dtype": "fp4". INT4 is not supported'
            )
        return matrix
