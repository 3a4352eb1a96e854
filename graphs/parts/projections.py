"""Creates the projection type that an export's settings require."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from ..block import Settings, WeightModule
from .integer import IntegerLinear
from .layers import Int8Linear, Linear, Projection
from .stored_formats import Fp8Linear


class _ProjectionList(WeightModule):
    """Projections whose outputs are concatenated. Packed from their stacked matrices."""

    def __init__(self, projections: list[Projection]) -> None:
        super().__init__()
        self._projections = tuple(projections)
        for index, projection in enumerate(projections):
            self.add_module(str(index), projection)

    def pack(self, tensor: Tensor) -> dict[str, Tensor]:
        matrices = tensor.split([projection.out_features for projection in self._projections])
        packed = (projection.pack(matrix) for projection, matrix in zip(self._projections, matrices, strict=True))
        return {f"{index}.{key}": x for index, buffers in enumerate(packed) for key, x in buffers.items()}


class GroupedProjection(_ProjectionList):
    """Each projection reads its own slice of the inputs."""

    def forward(self, x: Tensor) -> Tensor:
        pairs = zip(self._projections, x.chunk(len(self._projections), -1), strict=True)
        return torch.cat([projection(chunk) for projection, chunk in pairs], -1)


class StackedProjection(_ProjectionList):
    """Each projection reads all the inputs."""

    def forward(self, x: Tensor, sizes: list[int]) -> list[Tensor]:
        """Return the outputs in pieces of `sizes`, none of which spans two projections."""
        pieces = list[Tensor]()
        for projection in self._projections:
            y, start = projection(x), 0
            while start < projection.out_features:
                pieces.append(y[..., start : (start := start + sizes[len(pieces)])])
        return pieces


def create_exact_projection(in_features: int, out_features: int, settings: Settings, *names: str) -> Projection:
    """Create a projection that does not quantize the checkpoint's matrices `names`. FP8 holds FP4 values too."""
    stored_format = settings.get_stored_format(*names)
    if stored_format and stored_format.block_size and in_features % stored_format.block_size == 0:
        return Fp8Linear(in_features, out_features, settings, stored_format.block_size)
    return Linear(in_features, out_features, settings)


def create_large_projection(
    in_features: int, out_features: int, settings: Settings, name: str, group_count: int | None = None
) -> WeightModule:
    if settings.uses_integer_matmul:
        return IntegerLinear(in_features, out_features, settings, group_count or 1)
    group_shape = in_features // (group_count or 1), out_features // (group_count or 1)
    projections = [
        Int8Linear(*group_shape, settings)
        if settings.weights == "int8"
        else create_exact_projection(*group_shape, settings, name)
        for _ in range(group_count or 1)
    ]
    return GroupedProjection(projections) if group_count else projections[0]


def create_stacked_projection(
    in_features: int, output_sizes: Mapping[str, int], settings: Settings, leading_count: int
) -> WeightModule:
    """Create the unquantized projection of the matrices `output_sizes`. It keeps FP8 for all of them, for the first
    `leading_count`, or for none."""
    names, sizes = list(output_sizes), list(output_sizes.values())
    whole = create_exact_projection(in_features, sum(sizes), settings, *names)
    leading = create_exact_projection(in_features, sum(sizes[:leading_count]), settings, *names[:leading_count])
    if isinstance(whole, Fp8Linear) or isinstance(leading, Linear):
        return whole
    return StackedProjection([leading, Linear(in_features, sum(sizes[leading_count:]), settings)])


def apply_projection(module: nn.Module, name: str, x: Tensor, outputs: dict[str, Tensor]) -> Tensor:
    """Apply the submodule `name` of `module` to `x`. Add an integer matmul's input to `outputs`, for verification."""
    if isinstance(projection := module.get_submodule(name), IntegerLinear):
        outputs[f"{name}_input"] = projection.quantize_input(x)
    return projection(x)
