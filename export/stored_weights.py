"""Reads a stage's weights file, in the storage format of any export version."""

from typing import NamedTuple

import numpy as np

from ..runtime.format.stage_files import StageFiles
from ..runtime.format.stages import Array
from .reference.integers import compute_hadamard_transform

MAX_ERROR_IN_STEPS = 0.51  # half a quantization step, plus a margin for float32 rounding error


class DequantizedMatrix(NamedTuple):
    """`values` [out, in], and each row's quantization `step_size` [out, 1], which is 0 for a float matrix."""

    values: Array
    step_size: Array
    is_hadamard_transformed: bool = False

    @property
    def is_quantized(self) -> bool:
        return bool(self.step_size.any())

    def split(self, row_counts: list[int]) -> list[DequantizedMatrix]:
        values, step_sizes = (np.split(x, np.cumsum(row_counts)[:-1]) for x in (self.values, self.step_size))
        return [
            DequantizedMatrix(*chunk, self.is_hadamard_transformed) for chunk in zip(values, step_sizes, strict=True)
        ]

    def matches_within_rounding(
        self, original: Array, relative_tolerance: float = 1e-6, absolute_tolerance: float = 0
    ) -> bool:
        """Return whether `values` equals `original` within the quantization error. `original` may itself have an error
        of half of `relative_tolerance` or of `absolute_tolerance`."""
        if self.values.shape != original.shape:
            return False
        difference, tolerance = self.values - original, absolute_tolerance + relative_tolerance * np.abs(original)
        if not self.is_hadamard_transformed:
            return bool((np.abs(difference) <= MAX_ERROR_IN_STEPS * self.step_size + tolerance).all())
        # Quantization followed the Hadamard transform, which preserves only the L2 norm of a row's other errors.
        excess = np.maximum(np.abs(compute_hadamard_transform(difference)) - MAX_ERROR_IN_STEPS * self.step_size, 0)
        return bool((np.linalg.norm(excess, axis=1) <= np.linalg.norm(tolerance, axis=1) / 2).all())


class StoredWeights:
    """A stage's exported weights by module name. Weights that no graph reads are omitted."""

    def __init__(self, files: StageFiles) -> None:
        largest_graph = files.load_onnx_model(max(files.stage.graphs, key=lambda graph: graph.context)).graph
        self.arrays = {
            tensor.name: files.get_weight_array(tensor) for tensor in largest_graph.initializer if tensor.external_data
        }

    def get_constant(self, module: str) -> Array | None:
        return self.arrays.get(f"{module}.weight")

    def read_matrix(self, module: str) -> DequantizedMatrix | None:
        prefix = f"{module}."
        module_arrays = {name.removeprefix(prefix): x for name, x in self.arrays.items() if name.startswith(prefix)}
        if "codes_0" in module_arrays:
            return _invert_hadamard_transform(_decode_unsigned(module_arrays))
        if "codes" in module_arrays:
            return _invert_hadamard_transform(decode_signed(module_arrays["codes"], module_arrays["scale"]))
        if "scale" in module_arrays:  # format version 1
            return decode_signed(module_arrays["weight"], module_arrays["scale"])
        if "weight" in module_arrays:
            return DequantizedMatrix(module_arrays["weight"], np.zeros((len(module_arrays["weight"]), 1), np.float32))
        group_indices = sorted({int(name.partition(".")[0]) for name in module_arrays})
        groups = [group for group_index in group_indices if (group := self.read_matrix(f"{module}.{group_index}"))]
        if not groups:
            return None
        values, step_sizes = np.concatenate([g.values for g in groups]), np.concatenate([g.step_size for g in groups])
        return DequantizedMatrix(values, step_sizes, groups[0].is_hadamard_transformed)


def decode_signed(quantized_values: Array, scale: Array) -> DequantizedMatrix:
    step_size = scale.astype(np.float32)[:, None]
    # A scale that is subnormal in its dtype may have been rounded down enough to clip the largest values.
    return DequantizedMatrix(
        quantized_values.T * step_size, step_size + 127 * float(np.finfo(scale.dtype).smallest_subnormal)
    )


def _decode_unsigned(module_arrays: dict[str, Array]) -> DequantizedMatrix:
    group_indices = range(sum(name.startswith("codes_") for name in module_arrays))
    quantized_values = np.concatenate(
        [module_arrays[f"codes_{n}"].T - module_arrays[f"zero_{n}"][:, None].astype(np.float32) for n in group_indices]
    )
    step_size = module_arrays["scale"][:, None].copy()
    if "fine" in module_arrays:
        residual_rows = slice(module_arrays["fine"].shape[1])
        quantized_values[residual_rows] = 254 * quantized_values[residual_rows] + (
            module_arrays["fine"].T - np.float32(128)
        )
        step_size[residual_rows] /= 254
    return DequantizedMatrix(quantized_values * step_size, step_size)


def _invert_hadamard_transform(matrix: DequantizedMatrix) -> DequantizedMatrix:
    return matrix._replace(values=compute_hadamard_transform(matrix.values, inverse=True), is_hadamard_transformed=True)
