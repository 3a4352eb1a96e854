"""The matmuls that GPU kernels leave to TensorRT: those of float matrices, with one engine for each shape.

TensorRT 11 dequantizes per channel or per block only constants, which would put a copy of each matrix in an engine.
"""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import onnx
from onnx import helper

from ...errors import ProviderError
from ...format.costs import GPU_STEP_TOKENS
from ...format.options import Options
from ...format.stages import DTYPES, Engine, Stage
from ...kernels.gpu.weights import MATRIX_MODULES, Matrix
from .engine_pool import EnginePool
from .tensors import DeviceTensor

MAX_DECODE_PROFILE_ROWS = 16
Profile = tuple[int, int, int]
"""The minimum, the typical and the maximum number of rows."""


class MatmulShape(NamedTuple):
    dtype: str
    output_size: int
    input_size: int

    @property
    def name(self) -> str:
        return f"{self.dtype}-{self.output_size}x{self.input_size}"

    def create_model(self) -> onnx.ModelProto:
        element_type = helper.np_dtype_to_tensor_dtype(DTYPES[self.dtype])
        shapes: dict[str, list[int | str]] = {
            "x": ["rows", self.input_size],
            "w": [self.output_size, self.input_size],
            "y": ["rows", self.output_size],
        }
        x, w, y = (helper.make_tensor_value_info(name, element_type, shape) for name, shape in shapes.items())
        graph = helper.make_graph([helper.make_node("Gemm", ["x", "w"], ["y"], transB=1)], self.name, [x, w], [y])
        return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])


def list_matmul_shapes(stages: Iterable[Stage], options: Options) -> list[MatmulShape]:
    """The head's input is float32, so a bf16 head is left out."""
    weights = (
        (module, stage.kernel.weights.get(f"{module}.weight"))
        for stage in stages
        if stage.kernel and options.tune == "gpu"
        for module in MATRIX_MODULES
    )
    return sorted(
        {MatmulShape(x.dtype, *x.shape) for module, x in weights if x and (module != "head" or x.dtype == "float32")}
    )


def get_profiles(options: Options) -> list[Profile]:
    max_rows = max(options.chunk_size * options.batch_size, GPU_STEP_TOKENS)
    return [(1, 1, MAX_DECODE_PROFILE_ROWS), (MAX_DECODE_PROFILE_ROWS + 1, max_rows, max_rows)]


class TensorrtMatmuls:
    """TensorRT requires a context of its own for each captured call."""

    def __init__(self, pool: EnginePool, engines: Mapping[MatmulShape, Engine], options: Options) -> None:
        self._pool, self._engines, self._profiles = pool, engines, get_profiles(options)
        self._stream_handle = int(pool.gpu.capture_stream.handle)

    def bind(self, x: DeviceTensor, matrix: Matrix, y: DeviceTensor) -> Callable[[], None] | None:
        shape = MatmulShape(x.dtype.name, matrix.output_size, matrix.input_size)
        profile_index = next((index for index, (*_, limit) in enumerate(self._profiles) if x.shape[0] <= limit), None)
        if (
            (matrix.format, matrix.data.dtype) != ("float", x.dtype)
            or shape not in self._engines
            or profile_index is None
        ):
            return None

        @functools.cache  # on the worker thread, where the plan first runs
        def get_context() -> Any:
            context = self._pool.create_context(self._engines[shape])
            self._require(shape, context.set_optimization_profile_async(profile_index, self._stream_handle))
            self._require(shape, context.set_input_shape("x", x.shape))
            for name, tensor in (("x", x), ("w", matrix.data), ("y", y)):
                self._require(shape, context.set_tensor_address(name, tensor.pointer))
            return context

        return lambda: self._require(shape, get_context().execute_async_v3(self._stream_handle))

    def _require(self, shape: MatmulShape, has_succeeded: bool) -> None:
        if not has_succeeded:
            raise ProviderError(
                f"the engine of the {shape.name} matmul failed: {self._pool.library.pop_error_messages()}"
            )
