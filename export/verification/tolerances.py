"""The error tolerances of verification. docs/verification.md derives them."""

import math
from typing import NamedTuple

from ...runtime.format.manifest import Manifest
from ...runtime.format.options import Options
from ...runtime.format.stages import Stage
from ...runtime.kernels.registry import KernelMode

UNIT_ROUNDOFF = {"fp32": 2.0**-24, "fp16": 2.0**-11, "bf16": 2.0**-8}
FLOAT32_TOLERANCE = 1e-4
INT16_MATMUL_ERROR = 2.0**-13  # the relative error of a matmul whose operands each have 16 bits
MAX_INTEGER_SCORE_GAP = 0.06  # 8-bit index scores have an error of about 0.01, and this bounds the worst of many
MIN_TOP_K_RECALL = 0.98
ENGRAM_GATE_JUMP = 5e-4  # sigmoid(0.001) - sigmoid(-0.001), where a score changes its sign
# Rounding a block of 32 to int8 changes it by at most sqrt(32) / 254 of its norm. An expert's output has three such
# errors, those of its gate, up and down projections.
ROUNDED_EXPERT_ERROR = 3 * math.sqrt(32) / 254
# Limits on the mean KL divergence of a text, in nats. The reference uses its own top-k indices there, so they are far
# above the dtype's own error. The largest that applies to an export's options is its limit.
KL_LIMITS = {"fp32": 1e-3, "fp16": 0.02, "bf16": 0.2, "int8": 0.2, "deepseek": 0.5}
NEAR_TIE_KL = 1.0  # is added to the sum over the tokens, so that one changed top-k index cannot fail a short text


class Tolerance(NamedTuple):
    """`rounding` bounds the state's error and the margin at a rounding boundary, and `gates` the pooling logits' error.

    `shortfall` bounds the top-k score gap, and `integer_shortfall` that of a graph with integer scores. `kept` is the
    minimum top-k recall. `inputs` bounds the error of an integer matmul's quantized inputs beyond half a step. `loss`
    bounds the median quantization error against the original weights.
    """

    rounding: float
    gates: float
    shortfall: float
    token: float
    median: float
    kept: float | None = None
    inputs: float | None = None
    integer_shortfall: float | None = None
    loss: float | None = None

    @staticmethod
    def for_stage(manifest: Manifest, stage: Stage, max_error: float, kernels: KernelMode = "none") -> Tolerance:
        """`kernels` is the mode in which the stage's kernel runs instead of its graphs."""
        options, unit_roundoff = manifest.options, UNIT_ROUNDOFF[manifest.options.dtype]
        is_float32 = stage.graphs[0].get_port("output").dtype == "float32"  # the head is, in an export of any dtype
        max_limit, median_limit = (
            (FLOAT32_TOLERANCE, FLOAT32_TOLERANCE) if is_float32 else (16 * unit_roundoff, 4 * unit_roundoff)
        )
        base_tolerance = Tolerance(
            max_limit,
            4 * unit_roundoff,
            max_limit,
            max_limit,
            median_limit,
            loss=max_error if options.weights == "int8" else None,
        )
        if kernels == "fast" and stage.records:
            return base_tolerance._replace(token=ROUNDED_EXPERT_ERROR, median=ROUNDED_EXPERT_ERROR)
        if not stage.is_attention:
            return _compute_decoder_tolerance(base_tolerance, stage, options.weights == "int8", kernels != "none")
        if stage.integer_products:
            int16_limit = 8 * INT16_MATMUL_ERROR
            # Under cache rounding, the matmul of the hidden states stays in floating point.
            state_limit, gate_limit = (
                (int16_limit, 2 * INT16_MATMUL_ERROR)
                if options.rounding == "none"
                else (base_tolerance.rounding, base_tolerance.gates)
            )
            tolerance = Tolerance(
                state_limit,
                gate_limit,
                int16_limit,
                int16_limit,
                1e-4,
                MIN_TOP_K_RECALL,
                4 * int16_limit,
                MAX_INTEGER_SCORE_GAP,
                max_error,
            )
            return tolerance if kernels == "none" else _allow_two_byte_inputs(tolerance)
        if manifest.session_options.get("session.qdq_matmulnbits_accuracy_level") == "4":
            # In format version 1, ONNX Runtime quantizes int8 matmul inputs internally, so they cannot be checked.
            token_limit, median_limit = math.hypot(0.06, max_limit), math.hypot(0.02, median_limit)
            return base_tolerance._replace(
                shortfall=token_limit, token=token_limit, median=median_limit, kept=MIN_TOP_K_RECALL - 4 * unit_roundoff
            )
        return base_tolerance


def compute_kl_limit(options: Options, token_count: int) -> float:
    limit = max(KL_LIMITS.get(name, 0) for name in (options.dtype, options.weights, options.rounding))
    return limit + NEAR_TIE_KL / token_count


def _compute_decoder_tolerance(base_tolerance: Tolerance, stage: Stage, is_int8: bool, is_kernel: bool) -> Tolerance:
    """Return a decoder stage's tolerance. Everything but its output is float32. With int8 weights, integer matmuls
    quantize each input to two bytes instead of three, or to one byte that is passed to the reference."""
    tolerance = base_tolerance._replace(
        rounding=FLOAT32_TOLERANCE, shortfall=FLOAT32_TOLERANCE, inputs=FLOAT32_TOLERANCE
    )
    has_checked_inputs = not is_kernel and any(value.role == "check" for value in stage.graphs[0].outputs)
    if stage.integer_products and is_int8 and not has_checked_inputs:
        tolerance = _allow_two_byte_inputs(tolerance)
    if stage.kind == "draft_keys":  # its output is a window's state
        return tolerance._replace(rounding=base_tolerance.rounding)
    if stage.kind == "engram":  # its gates come from a matmul in the export's dtype
        return tolerance._replace(rounding=max(tolerance.token, ENGRAM_GATE_JUMP))
    return tolerance


def _allow_two_byte_inputs(tolerance: Tolerance) -> Tolerance:
    """The reference does not continue from such inputs, so their errors add up, and a softmax amplifies them."""
    return tolerance._replace(token=32 * INT16_MATMUL_ERROR, median=8 * INT16_MATMUL_ERROR)
