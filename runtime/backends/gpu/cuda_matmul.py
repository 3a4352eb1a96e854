"""The matmuls that GPU kernels leave to ONNX Runtime's CUDA provider: cuBLAS for floats, and its FP8 operator."""

import functools
from collections.abc import Callable
from dataclasses import replace

import ml_dtypes
import numpy as np
import onnx.parser

from ...kernels.gpu.weights import Matrix
from ..binding import BoundSession
from ..ort_library import ort
from .tensors import DeviceTensor

FP8_BLOCK_SIZE = 128
_TYPE_NAMES = {"float32": "float", "float16": "float16", "bfloat16": "bfloat16"}
_HEADER = '<ir_version: 11, opset_import: ["": 21, "com.microsoft": 1]>'
_MODELS = {
    "float": "matmul ({0}[m, k] x, {0}[n, k] w) => ({0}[m, n] y) {{ y = Gemm<transB = 1>(x, w) }}",
    "fp8": """matmul ({0}[m, k] x, float8e4m3fn[n, k] w, float[n, blocks] scale) => ({0}[m, n] y) {{
        y = com.microsoft.MatMulBlockQuantizedFp8Weight<block_size = {1}>(x, w, scale)
    }}""",
}


class CudaMatmuls:
    """One session for each format and dtype serves all shapes, with the weights as inputs."""

    def __init__(
        self, open_session: Callable[[onnx.ModelProto], ort.InferenceSession], run_options: ort.RunOptions
    ) -> None:
        self._open_session, self._run_options = open_session, run_options
        self._sessions: dict[tuple[str, str], ort.InferenceSession] = {}

    def bind(self, x: DeviceTensor, matrix: Matrix, y: DeviceTensor) -> Callable[[], None] | None:
        tensors = {"x": x, "w": matrix.data, "y": y}
        if matrix.scales and (matrix.format, matrix.block_size, x.dtype.itemsize) == ("fp8", FP8_BLOCK_SIZE, 2):
            tensors |= {"w": replace(matrix.data, dtype=np.dtype(ml_dtypes.float8_e4m3fn)), "scale": matrix.scales}
        elif (matrix.format, matrix.data.dtype) != ("float", x.dtype):
            return None
        if (key := (matrix.format, x.dtype.name)) not in self._sessions:
            text = _HEADER + _MODELS[matrix.format].format(_TYPE_NAMES[x.dtype.name], FP8_BLOCK_SIZE)
            self._sessions[key] = self._open_session(onnx.parser.parse_model(text))

        @functools.cache  # on the worker thread, where the plan first runs
        def get_session() -> BoundSession:
            return BoundSession(self._sessions[key], tensors, run_options=self._run_options)

        return lambda: get_session()({})
