"""Int8 copies of uint8 weight matrices, for the CPUs that multiply them exactly and twice as fast.

Exports store uint8, which is exact on every CPU. ONNX Runtime uses VNNI only for int8 weights.
"""

import copy
import functools
import platform
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np
import onnx.parser
from onnx import TensorProto, numpy_helper

from ...format.stage_files import StageFiles
from ...format.stages import Array
from ..ort_library import CPU, create_ort_session, create_session_options
from .matmuls import WeightMatMul, relocate_external_data

_PROBE_SIZE = 256  # the dimension of a square matrix large enough to be mapped and prepacked like any other


class Int8WeightFile:
    """ONNX Runtime loads a branch's weight matrix only from a file, which can be truncated after prepacking."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.path = file, Path(file.name).resolve()

    def convert_matmul(self, matmul: WeightMatMul, files: StageFiles) -> WeightMatMul:
        """Return `matmul` with int8 weights. Subtracting 128 from the values and their zero point changes no sum."""
        quantized_values, input_zero_point, weight_zero_point = matmul.weights
        zero_points = (
            files.get_weight_array(weight_zero_point)
            if weight_zero_point.external_data
            else numpy_helper.to_array(weight_zero_point)
        )
        matrix = self.write_matrix(quantized_values.name, files.get_weight_array(quantized_values))
        files.release_pages()
        node = copy.deepcopy(matmul.nodes[0])
        node.input[3] = name = f"{weight_zero_point.name}.signed"
        return WeightMatMul(
            (node,),
            (matrix, input_zero_point, numpy_helper.from_array(_convert_to_int8(zero_points), name)),
            matmul.input_width,
        )

    def write_matrix(self, name: str, quantized_values: Array) -> TensorProto:
        tensor = TensorProto(
            name=name, data_type=TensorProto.INT8, dims=quantized_values.shape, data_location=TensorProto.EXTERNAL
        )
        for key, value in (("location", ""), ("offset", self._file.tell()), ("length", quantized_values.nbytes)):
            tensor.external_data.add(key=key, value=str(value))
        self._file.write(_convert_to_int8(quantized_values).data)
        self._file.flush()
        return relocate_external_data(tensor, self.path)


def _convert_to_int8(quantized_values: Array) -> Array:
    return np.asarray(quantized_values ^ np.uint8(128)).view(np.int8)


@contextmanager
def open_int8_weight_file() -> Iterator[Int8WeightFile]:
    with tempfile.NamedTemporaryFile() as file:
        yield Int8WeightFile(file)
        # The session keeps its mapping, which would keep the file's disk space allocated.
        byte_count = file.tell()
        file.truncate(0)
        file.truncate(byte_count)


def can_convert_to_int8(byte_count: int) -> bool:
    """Return whether weights of `byte_count` bytes can be converted to int8 on this machine."""
    is_supported_platform = (sys.platform, platform.machine()) == ("linux", "x86_64")
    return (
        is_supported_platform and byte_count < shutil.disk_usage(tempfile.gettempdir()).free and _is_int8_matmul_exact()
    )


@functools.cache
def _is_int8_matmul_exact() -> bool:
    """Multiply the maximum byte values. Return False if they saturate, or if the truncated file is still read."""
    model = onnx.parser.parse_model(
        f"""<ir_version: 9, opset_import: ["": 18]>
        probe (uint8[M, {_PROBE_SIZE}] rows) => (int32[M, {_PROBE_SIZE}] sums)
        {{ sums = MatMulInteger(rows, matrix) }}"""
    )
    with open_int8_weight_file() as file:
        model.graph.initializer.append(file.write_matrix("matrix", np.full((_PROBE_SIZE, _PROBE_SIZE), 255, np.uint8)))
        options = create_session_options({"session.model_external_initializers_file_folder_path": file.path.anchor}, 1)
        session = create_ort_session(model.SerializeToString(), options, [CPU])
    # Single-row and multi-row inputs use different kernels.
    sums = (session.run(None, {"rows": np.full((row_count, _PROBE_SIZE), 255, np.uint8)})[0] for row_count in (1, 64))
    return all((result == _PROBE_SIZE * 255 * 127).all() for result in sums)
