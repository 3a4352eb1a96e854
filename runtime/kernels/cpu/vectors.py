"""Operations on one contiguous float32 vector, which the kernels share."""

import math

import numpy as np

from ...format.stages import Array
from .compilation import jit
from .simd import FLOAT32, INT32, LANES, Emitter, Value, microkernel

_MIN_EXPONENT, _MAX_EXPONENT = -60.0, 88.0  # x is clamped, so that e^x is finite and no product is subnormal
_LN2_HIGH = 355 / 512  # few bits, so that its product with an exponent is exact
_TAYLOR_DEGREE = 7  # the remainder is below float32's rounding for |x| <= ln(2) / 2
_MAGNITUDE_BITS = 0x7FFFFFFF
_MIN_MAGNITUDE = np.float32(1e-30)  # so that a vector of zeros has a positive scale


def emit_exp(emitter: Emitter, x: Value) -> Value:
    """Return e^x as 2^n e^r, with a polynomial for e^r."""
    bounded = x.minimum(_MAX_EXPONENT).maximum(_MIN_EXPONENT)
    n = emitter.call(f"llvm.rint.v{LANES}f32", x.type, bounded * (1 / math.log(2)))
    remainder = bounded - n * _LN2_HIGH - n * (math.log(2) - _LN2_HIGH)
    polynomial, *coefficients = (
        emitter.create_vector(FLOAT32, [1 / math.factorial(degree)] * LANES) for degree in range(_TAYLOR_DEGREE, -1, -1)
    )
    for coefficient in coefficients:
        polynomial = emitter.multiply_add(polynomial, remainder, coefficient)
    # Adding 2^23 leaves the biased exponent in the low bits.
    power = ((n + (2.0**23 + 127)).reinterpret(INT32) << 23).reinterpret(FLOAT32)
    return polynomial * power


@microkernel
def exponentiate(emitter: Emitter, values: Value, count: Value) -> None:
    """Replace the first `count` of `values`, a multiple of `LANES`, by their exponentials."""
    with emitter.loop(count, LANES) as index:
        (values + index).store(emit_exp(emitter, (values + index).load(LANES)))


@jit
def copy_vector(destination: Array, source: Array) -> None:
    """Numba's slice assignment is several times slower, to run and to compile."""
    for index in range(len(source)):
        destination[index] = source[index]


@jit
def add_scaled(destination: Array, source: Array, factor: np.float32) -> None:
    for index in range(len(source)):
        destination[index] += factor * source[index]


@jit
def compute_quantization_scale(values: Array, max_quantized: int) -> np.float32:
    """Return the scale that maps the largest magnitude to `max_quantized`. Magnitudes are compared by their bits, which
    vectorizes, and in which a NaN is the largest."""
    max_bits = np.int32(0)
    for index in range(len(values)):
        max_bits = max(max_bits, np.int32(np.float32(values[index]).view(np.int32) & _MAGNITUDE_BITS))
    return (np.int32(max_bits).view(np.float32) + _MIN_MAGNITUDE) / np.float32(max_quantized)


@jit
def compute_inverse_rms(values: Array, eps: float) -> np.float32:
    total = np.float32(0)
    for index in range(len(values)):
        total += values[index] * values[index]
    return np.float32(1 / math.sqrt(total / len(values) + eps))


@jit
def apply_rms_norm(values: Array, weight: Array, eps: float) -> None:
    factor = compute_inverse_rms(values, eps)
    for index in range(len(values)):
        values[index] *= factor * weight[index]


@jit
def compute_rotation(position: int, frequencies: Array, rotation: Array) -> None:
    """Fill `rotation` [pairs, 2] with RoPE's cosines and sines. As in the model, the angle is rounded to float32."""
    for pair in range(len(frequencies)):
        angle = np.float64(np.float32(position) * frequencies[pair])
        rotation[pair, 0], rotation[pair, 1] = math.cos(angle), math.sin(angle)


@jit
def rotate_pairs(values: Array, rotation: Array, direction: int) -> None:
    """Rotate the last channels of `values`. A `direction` of -1 undoes the rotation."""
    channels = values[len(values) - 2 * len(rotation) :]
    for pair in range(len(rotation)):
        even, odd = channels[2 * pair], channels[2 * pair + 1]
        cos, sin = rotation[pair, 0], np.float32(direction) * rotation[pair, 1]
        channels[2 * pair], channels[2 * pair + 1] = even * cos - odd * sin, even * sin + odd * cos


@jit
def apply_swiglu(gate: Array, up: Array, limit: float, output: Array) -> None:
    """`limit` is the clamp bound, or 0 for none. The length is a multiple of `LANES`."""
    bound = np.float32(limit if limit else np.inf)
    for index in range(len(output)):
        gate[index] = bound if gate[index] > bound else gate[index]
        output[index] = -gate[index]
    exponentiate(output, len(output))
    for index in range(len(output)):
        clamped_up = bound if up[index] > bound else -bound if up[index] < -bound else up[index]
        output[index] = gate[index] / (np.float32(1) + output[index]) * clamped_up


@jit
def select_top_indices(scores: Array, indices: Array) -> None:
    """Fill `indices`, in ascending order, with those of the largest `scores`. Ties go to the lower index."""
    keys = np.empty(len(scores), np.int32)  # integers in the order of the floats
    for index in range(len(scores)):
        bits = np.float32(scores[index]).view(np.int32)
        keys[index] = -(bits & _MAGNITUDE_BITS) if bits < 0 else bits
    threshold = -(2**31)  # becomes the smallest selected key, a bit at a time
    for bit in range(31, -1, -1):
        if _count_greater(keys, np.int32(threshold + (1 << bit) - 1)) >= len(indices):
            threshold += 1 << bit
    tie_count, count = len(indices) - _count_greater(keys, np.int32(threshold)), 0
    for index in range(len(keys)):
        if keys[index] > threshold or (keys[index] == threshold and tie_count > 0):
            indices[count] = index
            count, tie_count = count + 1, tie_count - (keys[index] == threshold)


@jit
def _count_greater(keys: Array, threshold: np.int32) -> int:
    count = np.int32(0)
    for index in range(len(keys)):
        count = np.int32(count + (keys[index] > threshold))
    return int(count)
