"""The functions of model.onnx that do what `Model` does on the host: padding, expert dispatch and the last token."""

from collections.abc import Sequence

import onnx_ir as ir

from ..tracing.functions import DOMAIN, StageFunction

# Padding may hold any id, so it is replaced by 0.
MASK_PADDING = """
MaskPadding (input_ids, lengths) => (token_ids, is_valid) {
    zero = Constant<value = int64 {0}>()
    one = Constant<value = int64 {1}>()
    axis_1 = Constant<value = int64[1] {1}>()
    shape = Shape(input_ids)
    token_count = Gather(shape, one)
    token_indices = Range(zero, token_count, one)
    length_column = Unsqueeze(lengths, axis_1)
    is_valid = Less(token_indices, length_column)
    token_ids = Where(is_valid, input_ids, zero)
}"""

STEP_SIZES = """
StepSizes (input_ids) => (batch_size, token_count) {
    batch_size = Shape<end = 1>(input_ids)
    token_count = Shape<start = 1>(input_ids)
}"""

LONGEST_CONTEXT = """
LongestContext (positions, lengths) => (context) {
    zero = Constant<value = int64 {0}>()
    ends = Add(positions, lengths)
    is_active = Greater(lengths, zero)
    active_ends = Where(is_active, ends, zero)
    context = ReduceMax(active_ends)
}"""

# A row of length 0 takes its first token, and `MASK_LOGITS` discards the result.
LAST_TOKEN = """
LastToken (values, lengths) => (output) {
    zero = Constant<value = int64 {0}>()
    one = Constant<value = int64 {1}>()
    axes = Constant<value = int64[2] {1, 2}>()
    last_indices = Sub(lengths, one)
    valid_indices = Max(last_indices, zero)
    indices = Unsqueeze(valid_indices, axes)
    output = GatherND<batch_dims = 1>(values, indices)
}"""

MASK_LOGITS = """
MaskLogits (head_output, lengths) => (logits) {
    zero = Constant<value = int64 {0}>()
    zero_logit = Constant<value = float {0}>()
    axis_1 = Constant<value = int64[1] {1}>()
    length_column = Unsqueeze(lengths, axis_1)
    is_active = Greater(length_column, zero)
    all_logits = Squeeze(head_output, axis_1)
    logits = Where(is_active, all_logits, zero_logit)
}"""


def format_resize_selection(slot_count: int) -> str:
    """Pad `selection` [B, T, S] with -1, or truncate it, to `slot_count` slots."""
    return f"""
ResizeSelection (selection) => (output) {{
    unused = Constant<value = int64 {{-1}}>()
    slot_count = Constant<value = int64[1] {{{slot_count}}}>()
    other_pads = Constant<value = int64[5] {{0, 0, 0, 0, 0}}>()
    width = Shape<start = 2>(selection)
    last_pad = Sub(slot_count, width)
    pads = Concat<axis = 0>(other_pads, last_pad)
    output = Pad(selection, pads, unused)
}}"""


def format_routing_weights(expert_count: int) -> str:
    """From each token's experts and weights [B, T, K] to `routing_weights` [B, T, experts], zero where unselected and
    for padding. A token may select an expert twice."""
    return f"""
RoutingWeights (selected, shares, is_valid) => (routing_weights) {{
    zero = Constant<value = float {{0}}>()
    axis_2 = Constant<value = int64[1] {{2}}>()
    axis_3 = Constant<value = int64[1] {{3}}>()
    expert_indices = Constant<value = int64[{expert_count}] {{{", ".join(map(str, range(expert_count)))}}}>()
    selected_column = Unsqueeze(selected, axis_3)
    weight_column = Unsqueeze(shares, axis_3)
    is_selected = Equal(selected_column, expert_indices)
    slot_weights = Where(is_selected, weight_column, zero)
    token_weights = ReduceSum<keepdims = 0>(slot_weights, axis_2)
    valid_column = Unsqueeze(is_valid, axis_2)
    routing_weights = Where(valid_column, token_weights, zero)
}}"""


def format_expert_loop(expert: StageFunction, dtype: ir.DataType) -> str:
    """For a CPU: run each expert that any token selected once, on those tokens."""
    return _format_routed_experts(
        expert,
        dtype,
        f"""
    axis_0 = Constant<value = int64[1] {{0}}>()
    axis_2 = Constant<value = int64[1] {{2}}>()
    proceed = Constant<value = bool {{1}}>()
    rows = Flatten<axis = 2>(hidden_states)
    initial_rows = Flatten<axis = 2>(sum_0)
    weights_by_token = Flatten<axis = 2>(routing_weights)
    weights_by_expert = Transpose(weights_by_token)
    largest_weights = ReduceMax<keepdims = 0>(weights_by_token, axis_0)
    used_row = NonZero(largest_weights)
    used_experts = Squeeze(used_row, axis_0)
    used_count = Size(used_experts)
    final_rows = Loop<body = add_expert (int64 iteration, bool condition, float[] partial_rows)
            => (bool next_condition, float[] next_rows) {{
        next_condition = Identity(condition)
        expert_index = Gather(used_experts, iteration)
        expert_weights = Gather(weights_by_expert, expert_index)
        token_indices = NonZero(expert_weights)
        expert_input = Gather(rows, token_indices)
        {_format_expert_call(expert, "expert_input", "expert_index", "")}
        token_weights = Gather(expert_weights, token_indices)
        weight_column = Unsqueeze(token_weights, axis_2)
        weighted_output = Mul(expert_output, weight_column)
        current_rows = Gather(partial_rows, token_indices)
        updated_rows = Add(current_rows, weighted_output)
        index_column = Unsqueeze(token_indices, axis_2)
        next_rows = ScatterND(partial_rows, index_column, updated_rows)
    }}>(used_count, proceed, initial_rows)
    shape = Shape(hidden_states)
    total = Reshape(final_rows, shape)""",
    )


def format_unrolled_experts(expert: StageFunction, dtype: ir.DataType, expert_count: int) -> str:
    """For a GPU, with no control flow: run every expert on every token. An unselected expert's overflow is dropped."""
    statements = (
        f"""
    index_{k} = Constant<value = int64 {{{k}}}>()
    column_index_{k} = Constant<value = int64[1] {{{k}}}>()
    {_format_expert_call(expert, "hidden_states", f"index_{k}", f"_{k}")}
    weight_{k} = Gather<axis = 2>(routing_weights, column_index_{k})
    is_unselected_{k} = Equal(weight_{k}, zero)
    weighted_{k} = Mul(expert_output_{k}, weight_{k})
    term_{k} = Where(is_unselected_{k}, zero, weighted_{k})
    {"total" if k == expert_count - 1 else f"sum_{k + 1}"} = Add(sum_{k}, term_{k})"""
        for k in range(expert_count)
    )
    return _format_routed_experts(expert, dtype, "zero = Constant<value = float {0}>()" + "".join(statements))


def format_qmoe_experts(qmoe: StageFunction) -> str:
    """`qmoe` takes all experts, and calls the routing weights `shares`."""
    arguments = ", ".join("routing_weights" if name == "shares" else f'"{name}"' for name in qmoe.input_names)
    body = f"routed_sum = {DOMAIN}.{qmoe.name}({arguments})\n total = Add(sum_0, routed_sum)"
    return _format_routed_experts(qmoe, ir.DataType.FLOAT, body)


def format_cuda_qmoe_experts(
    dtype: ir.DataType, expert_count: int, top_k: int, limit: float, scaling: float | None
) -> str:
    """On CUDA, QMoE applies a softmax to each token's `top_k` logits. So these are the logarithms of the routing
    weights, relative to the largest for precision, and the result is multiplied by their sum. That is `scaling`,
    or with None the one weight.

    The smallest logit stands for an unselected expert, and for all of a padding token's.
    """
    total_weight = "Identity(largest_weight)" if scaling is None else f"Constant<value = float {{{scaling}}}>()"
    return f"""
RoutedExperts (hidden_states, routing_weights, shared_output, "w13.fp4", "w13.exponents", "w2.fp4", "w2.exponents")
        => (output) {{
    axis_2 = Constant<value = int64[1] {{2}}>()
    tiny = Constant<value = float {{1e-30}}>()
    global_scales = Constant<value = float[{expert_count}] {{{", ".join(["1"] * expert_count)}}}>()
    positive_weights = Max(routing_weights, tiny)
    largest_weight = ReduceMax(positive_weights, axis_2)
    relative_weights = Div(positive_weights, largest_weight)
    log_weights = Log(relative_weights)
    logits = Cast<to = {dtype.value}>(log_weights)
    logit_rows = Flatten<axis = 2>(logits)
    mean_output = com.microsoft.QMoE<
        k = {top_k}, normalize_routing_weights = 1, quant_type = "fp4", expert_weight_bits = 4, block_size = 32,
        activation_type = "swiglu", swiglu_fusion = 1, swiglu_limit = {float(limit or 3e38)}, activation_alpha = 1.0,
        activation_beta = 0.0
    >(
        hidden_states, logit_rows, "w13.fp4", "w13.exponents", , "w2.fp4", "w2.exponents", , , , , , , , ,
        global_scales, global_scales
    )
    total_weight = {total_weight}
    scale = Cast<to = {dtype.value}>(total_weight)
    routed_sum = Mul(mean_output, scale)
    output = Add(shared_output, routed_sum)
}}"""


def _format_routed_experts(expert: StageFunction, dtype: ir.DataType, body: str) -> str:
    """`body` adds the experts to `sum_0` in float32, and names the result `total`."""
    weight_inputs = ", ".join(f'"{name}"' for name in _get_weight_names(expert))
    return f"""
RoutedExperts (hidden_states, routing_weights, shared_output, {weight_inputs}) => (output) {{
    sum_0 = Cast<to = {ir.DataType.FLOAT.value}>(shared_output)
    {body}
    output = Cast<to = {dtype.value}>(total)
}}"""


def _format_expert_call(expert: StageFunction, hidden_states: str, index: str, suffix: str) -> str:
    """Statements that define `expert_output{suffix}` in float32, from entry `index` of each stacked weight."""
    operands = {name: f'"{name}.gathered{suffix}"' for name in _get_weight_names(expert)}
    gathers = "\n".join(f'{operand} = Gather("{name}", {index})' for name, operand in operands.items())
    arguments = ", ".join(operands.get(name, hidden_states) for name in expert.input_names)
    return f"""{gathers}
        expert_result{suffix} = {DOMAIN}.{expert.name}({arguments})
        expert_output{suffix} = Cast<to = {ir.DataType.FLOAT.value}>(expert_result{suffix})"""


def _get_weight_names(expert: StageFunction) -> Sequence[str]:
    return [name for name in expert.input_names if name not in ("hidden_states", "shares")]
