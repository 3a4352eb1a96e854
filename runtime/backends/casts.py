"""Converts arrays between dtypes."""

import functools
from typing import Any

import numpy as np
import onnx.parser

from ..format.stages import Array
from .ort_library import CPU, create_ort_session, create_session_options, ort

MIN_ORT_CAST_ELEMENTS = 2**14  # below this, calling ONNX Runtime costs more than it saves
_ONNX_TYPE_NAMES = {np.dtype(np.float32): "float", np.dtype(np.float16): "float16"}


def cast(array: Array, dtype: np.dtype[Any]) -> Array:
    """Cast `array` to `dtype`. NumPy's scalar float16 cast takes about as long as a GPU's whole prefill step."""
    if array.dtype == dtype:
        return array
    if array.size >= MIN_ORT_CAST_ELEMENTS and {array.dtype, dtype} == _ONNX_TYPE_NAMES.keys():
        return (
            _get_cast_session(_ONNX_TYPE_NAMES[array.dtype], _ONNX_TYPE_NAMES[dtype])
            .run(None, {"x": array.reshape(-1)})[0]
            .reshape(array.shape)
        )
    with np.errstate(over="ignore", invalid="ignore"):  # padding may hold arbitrary values
        return array.astype(dtype)


@functools.cache
def _get_cast_session(source_type: str, target_type: str) -> ort.InferenceSession:
    element_type = getattr(onnx.TensorProto, target_type.upper())
    model = onnx.parser.parse_model(
        f"""<ir_version: 9, opset_import: ["": 18]>
        cast ({source_type}[n] x) => ({target_type}[n] y) {{ y = Cast<to = {element_type}>(x) }}"""
    )
    options = create_session_options({}, 1)
    options.enable_cpu_mem_arena = False  # the arena would never release the largest result's memory
    return create_ort_session(model.SerializeToString(), options, [CPU])
