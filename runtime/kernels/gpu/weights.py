"""A stage's weights on a GPU, and the storage formats of its matrices. Importing this does not import Triton."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from ...backends.gpu.tensors import DeviceTensor
from ...format.stages import DTYPES, StoredWeight

MATRIX_MODULES = (
    "wx",
    "wx.0",
    "wx.1",
    "wq_b",
    "indexer.wq_b",
    "wo_b",
    "w13",
    "w2",
    "router.gate",
    "head",
    "wkv",
    "wq_a",
    "main_proj",
)
"""The projections that a library may multiply. The others are grouped, or are part of a larger kernel."""
# Each format's values and scales, by their names in a module of `graphs.parts`.
_FORMATS = {"float": ("weight", ""), "fp8": ("fp8", "scale"), "int8": ("codes", "scale"), "fp4": ("fp4", "exponents")}


class Matrix(NamedTuple):
    """One or more matrices of one shape. Those of a group or an expert follow each other by the strides, in elements.

    `data` is [out, in] for "float" and "fp8", [in, out] for "int8", and [in, out / 2] for "fp4".
    """

    format: str
    data: DeviceTensor
    scales: DeviceTensor | None
    input_size: int
    output_size: int
    block_size: int
    data_stride: int
    scales_stride: int


MatmulBinder = Callable[[DeviceTensor, Matrix, DeviceTensor], Callable[[], None] | None]
"""Returns a library's call for `y = x @ matrix.T` on the capture stream, or None if it cannot read these operands."""


class StageWeights:
    """Views of the stage's `file`. For experts, `layout` has the first expert's, and the others follow it."""

    def __init__(self, file: DeviceTensor, layout: Mapping[str, StoredWeight]) -> None:
        self._file, self._layout = file, layout

    def __contains__(self, module: str) -> bool:
        return any(name.startswith(f"{module}.") for name in self._layout)

    def __getitem__(self, module: str) -> DeviceTensor:
        return self._view(f"{module}.weight")

    def get(self, module: str) -> DeviceTensor | None:
        return self[module] if module in self else None

    def read_matrix(self, module: str) -> Matrix:
        name, (values_name, scales_name) = next(x for x in _FORMATS.items() if f"{module}.{x[1][0]}" in self._layout)
        values = self._view(f"{module}.{values_name}")
        scales = self._view(f"{module}.{scales_name}") if scales_name else None
        output_size, input_size = values.shape if name in ("float", "fp8") else values.shape[::-1]
        block_size = input_size // scales.shape[1] if scales and scales.ndim == 2 else 0
        strides = (x.nbytes // x.dtype.itemsize if x else 0 for x in (values, scales))
        return Matrix(name, values, scales, input_size, output_size * (1 + (name == "fp4")), block_size, *strides)

    def read_grouped_matrix(self, module: str) -> Matrix:
        """Return the matrices `module`.0, `module`.1 and so on, which are evenly spaced."""
        first = self.read_matrix(f"{module}.0")
        if f"{module}.1" not in self:
            return first
        spacing = self.read_matrix(f"{module}.1").data.pointer - first.data.pointer
        data_stride, scales_stride = (spacing // x.dtype.itemsize if x else 0 for x in (first.data, first.scales))
        return first._replace(data_stride=data_stride, scales_stride=scales_stride)

    def _view(self, name: str) -> DeviceTensor:
        weight = self._layout[name]
        return self._file.view(weight.offset, weight.shape, DTYPES[weight.dtype])
