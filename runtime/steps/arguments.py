"""Validates the arguments of `Session.run` before any graph runs."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from ..backends.base import Backend
from ..backends.casts import cast
from ..backends.gpu.tensors import DeviceTensor, Tensor, to_host
from ..errors import InputError
from ..format.stages import DTYPES, Array, Value


def validate_input_arrays(
    inputs: Mapping[str, ArrayLike],
    input_specs: Sequence[Value],
    dynamic_token_axis: bool,
    backend: Backend | None = None,
) -> dict[str, Tensor]:
    """Validate `inputs` against `input_specs`, and cast them to its dtypes. Tensors on the GPU of `backend` stay there.

    With `dynamic_token_axis`, axis 1 may have any length, which must be the same in all inputs.
    """
    expected_names = [spec.name for spec in input_specs]
    if set(inputs) != set(expected_names):
        raise InputError(f"this export takes {', '.join(expected_names)}, got {', '.join(inputs) or 'no inputs'}")
    arrays: dict[str, Tensor] = {}
    for spec in input_specs:
        device_tensor, dtype = (
            backend and backend.import_dlpack_tensor(spec.name, inputs[spec.name]),
            DTYPES[spec.dtype],
        )
        array: Tensor = device_tensor or _convert_to_array(spec.name, inputs[spec.name])
        kind = "f" if array.dtype == DTYPES["bfloat16"] else array.dtype.kind
        if kind not in {"i": "iu", "b": "b"}.get(dtype.kind, "fiu"):
            raise InputError(f"{spec.name} has dtype {array.dtype}, expected a numeric dtype that converts to {dtype}")
        expected_shape: list[int | str] = list(spec.shape)
        if dynamic_token_axis:
            expected_shape[1] = (
                next(iter(arrays.values()), array).shape[1] if array.ndim == len(expected_shape) else "tokens"
            )
        if list(array.shape) != expected_shape:
            raise InputError(
                f"{spec.name} has shape {list(array.shape)}, expected [{', '.join(map(str, expected_shape))}]"
            )
        if array.dtype != dtype:
            if isinstance(array, DeviceTensor):
                raise InputError(f"{spec.name} has dtype {array.dtype}, expected the export's {dtype} on a GPU")
            array = cast(array, dtype)
        arrays[spec.name] = array
    return arrays


def validate_lengths(lengths: ArrayLike | None, batch_size: int, token_count: int) -> list[int]:
    if lengths is None:
        return [token_count] * batch_size
    array = _convert_to_array("lengths", lengths)
    if array.shape != (batch_size,) or array.dtype.kind not in "iu" or array.min() < 0 or array.max() > token_count:
        raise InputError(
            f"lengths must be {batch_size} integers from 0 to {token_count}, one per row, got {array.tolist()}"
        )
    return array.tolist()


def check_finite(arrays: Mapping[str, Tensor], lengths: Sequence[int]) -> None:
    for name, tensor in arrays.items():
        array = to_host(tensor)
        for row, length in enumerate(lengths):
            is_finite = np.isfinite(array[row, :length])
            if not is_finite.all():
                token_index = int(is_finite.reshape(length, -1).all(-1).argmin())
                raise InputError(f"{name} is not finite in {array.dtype} at row {row}, token {token_index}")


def _convert_to_array(name: str, data: ArrayLike) -> Array:
    try:
        return np.asarray(data)
    except (ValueError, TypeError) as error:
        raise InputError(f"{name} is not an array: {error}") from None
