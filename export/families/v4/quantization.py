"""The `quantization_config` of a DeepSeek-V4 checkpoint."""

from ....runtime.format.options import validate_integer
from ...checkpoints.config_fields import MAX_DIMENSION, ConfigFields

# These methods store attention as scaled FP8 or as floats. Their other modes are detectable from the tensors.
_SUPPORTED_METHODS = ("fp8", "mxfp8", "compressed-tensors", "quark", "modelopt")
# The serving engine inverts rotations and sparsity at run time, and they may add no tensor to the checkpoint.
_TRANSFORM_FIELDS = ("transform_config", "sparsity_config", "algo_config")
_REMEDIATION = "export the original checkpoint, or dequantize this one and save it without its quantization_config"


def read_scale_block_shape(fields: ConfigFields, default_size: int = 128) -> tuple[int, int]:
    """Return the (rows, columns) block of an FP8 matrix that shares one scale. Both are `default_size` unless the
    config specifies them.

    Raise ValueError for any other quantization.
    """
    section = fields.read_section("quantization_config")
    for name in ("quantization_config", "quantization", "compression_config"):
        _validate_quantization(fields.read_section(name))
    groups = section.read_section("config_groups")
    weight_sections = (groups.read_section(name).read_section("weights") for name in groups)
    declared_shapes = [group.read_list("block_structure") for group in weight_sections if "block_structure" in group]
    if "weight_block_size" in section:
        declared_shapes.append(section.read_list("weight_block_size"))
    block_shape = (
        declared_shapes[0]
        if declared_shapes
        else [1, 32]
        if section.get("quant_method", "") == "mxfp8"
        else [default_size, default_size]
    )
    if len(block_shape) != 2 or any(shape != block_shape for shape in declared_shapes):
        raise ValueError(f"weight_block_size (or block_structure) must be one pair of integers, got {declared_shapes}")
    rows, columns = (validate_integer("weight_block_size", size, 1, MAX_DIMENSION) for size in block_shape)
    return rows, columns


def _validate_quantization(section: ConfigFields) -> None:
    if (method := section.get("quant_method", "fp8")) not in _SUPPORTED_METHODS:
        raise ValueError(
            f"{section.prefix}quant_method is {method!r}, which is unsupported "
            f"(csaport supports FP8 with {', '.join(_SUPPORTED_METHODS)}): {_REMEDIATION}"
        )
    if "bits" in section and "quant_method" not in section:
        raise ValueError(f"{section.prefix}bits indicates integer quantization, which is unsupported: {_REMEDIATION}")
    for name in _TRANSFORM_FIELDS:
        if section.get(name, False):
            raise ValueError(f"{section.prefix}{name} changes the interpretation of the stored weights: {_REMEDIATION}")
