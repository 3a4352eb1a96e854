"""Measures the machine's roofline: memory bandwidth and matmul throughput, with ONNX Runtime's fastest kernels."""

import statistics
import timeit
from typing import NamedTuple

import numpy as np
import onnx.parser

from ...runtime.backends.ort_library import CPU, create_ort_session, create_session_options, get_default_thread_count

_STREAMED_SHAPE = (2048, 65536)  # 537 MB, far beyond any cache, in rows long enough to stream at full speed
_SQUARE_SIZE = 2048


class Roofline(NamedTuple):
    bytes_per_second: float
    flops_per_second: float

    def compute_min_seconds(self, flops: int, byte_count: int) -> float:
        return max(byte_count / self.bytes_per_second, flops / self.flops_per_second)


class MatMulBenchmark:
    """One float32 matmul, to be timed."""

    def __init__(self, row_count: int, output_size: int, input_size: int, threads: int | None) -> None:
        self.flops, self.bytes = 2 * row_count * output_size * input_size, 4 * output_size * input_size
        self._feeds = {
            "x": np.ones((row_count, input_size), np.float32),
            "w": np.ones((output_size, input_size), np.float32),
        }
        model = onnx.parser.parse_model(
            f"""<ir_version: 9, opset_import: ["": 18]>
            product (float[{row_count}, {input_size}] x, float[{output_size}, {input_size}] w)
            => (float[{row_count}, {output_size}] y) {{ y = Gemm<transB = 1>(x, w) }}"""
        )
        options = create_session_options({}, threads or get_default_thread_count())
        self._session = create_ort_session(model.SerializeToString(), options, [CPU])

    def run(self) -> None:
        self._session.run(None, self._feeds)


class RooflineBenchmark:
    def __init__(self, threads: int | None) -> None:
        self.stream = MatMulBenchmark(1, *_STREAMED_SHAPE, threads)
        self.square = MatMulBenchmark(_SQUARE_SIZE, _SQUARE_SIZE, _SQUARE_SIZE, threads)

    def compute_roofline(self, stream_seconds: float, square_seconds: float) -> Roofline:
        return Roofline(self.stream.bytes / stream_seconds, self.square.flops / square_seconds)

    def measure(self) -> Roofline:
        matmuls = (self.stream, self.square)
        return self.compute_roofline(
            *(statistics.median(timeit.repeat(matmul.run, number=1, repeat=9)) for matmul in matmuls)
        )
