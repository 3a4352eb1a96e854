"""Writes inner loops as LLVM vector instructions, where Numba's own vectorization is not enough.

A `microkernel` is a Python function that runs once, at compile time. Its Python loops are therefore unrolled, and only
`Emitter.loop` makes a loop in the compiled code.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from .compilation import get_target_features

INT8, INT16, INT32, INT64, FLOAT32 = (*map(ir.IntType, (8, 16, 32, 64)), ir.FloatType())
LANES = 8  # of 32 bits, in a vector of 256 bits
type Operand = Value | int | float


class Value:
    """A scalar, a vector or a pointer. Adding an integer to a pointer advances it by that many elements."""

    def __init__(self, builder: ir.IRBuilder, raw: ir.Value) -> None:
        self.builder, self.raw, self.type = builder, raw, raw.type
        self._element_type = getattr(raw.type, "element", raw.type)

    def _emit(self, instruction: str, *operands: Any, **options: Any) -> Value:
        return Value(self.builder, getattr(self.builder, instruction)(*operands, **options))

    def _unwrap(self, operand: Operand) -> ir.Value:
        return operand.raw if isinstance(operand, Value) else (INT64 if self.type.is_pointer else self.type)(operand)

    def _emit_arithmetic(self, instruction: str, operand: Operand) -> Value:
        return self._emit("f" * (self._element_type == FLOAT32) + instruction, self.raw, self._unwrap(operand))

    def __add__(self, operand: Operand) -> Value:
        if self.type.is_pointer:
            return self._emit("gep", self.raw, [self._unwrap(operand)])
        return self._emit_arithmetic("add", operand)

    def __sub__(self, operand: Operand) -> Value:
        return self._emit_arithmetic("sub", operand)

    def __mul__(self, operand: Operand) -> Value:
        return self._emit_arithmetic("mul", operand)

    def __truediv__(self, operand: Operand) -> Value:
        return self._emit_arithmetic("div", operand)

    def __and__(self, operand: Operand) -> Value:
        return self._emit_arithmetic("and_", operand)

    def __lshift__(self, operand: Operand) -> Value:
        return self._emit_arithmetic("shl", operand)

    def __rshift__(self, operand: Operand) -> Value:
        return self._emit_arithmetic("lshr", operand)

    def minimum(self, bound: Operand) -> Value:
        return self._clamp(">", self._unwrap(bound))

    def maximum(self, bound: Operand) -> Value:
        return self._clamp("<", self._unwrap(bound))

    def _clamp(self, comparison: str, bound: ir.Value) -> Value:
        """A NaN in this value is kept."""
        compare = self.builder.fcmp_ordered if self._element_type == FLOAT32 else self.builder.icmp_signed
        return self._emit("select", compare(comparison, self.raw, bound), bound, self.raw)

    def load(self, lane_count: int = 0) -> Value:
        """Load a vector of `lane_count` elements from this pointer, or else a scalar."""
        loaded_type = ir.VectorType(self.type.pointee, lane_count) if lane_count else self.type.pointee
        return self._emit("load", self.builder.bitcast(self.raw, loaded_type.as_pointer()), align=1)

    def store(self, value: Value) -> None:
        self.builder.store(value.raw, self.builder.bitcast(self.raw, value.type.as_pointer()), align=1)

    def to_pointer(self, element_type: ir.Type) -> Value:
        return self._emit("bitcast" if self.type.is_pointer else "inttoptr", self.raw, element_type.as_pointer())

    def convert(self, instruction: str, element_type: ir.Type) -> Value:
        """Convert each lane with an LLVM `instruction` such as zext or sitofp."""
        return self._emit(instruction, self.raw, ir.VectorType(element_type, self.type.count))

    def reinterpret(self, element_type: ir.Type) -> Value:
        """Return the bits of this 256-bit vector as a vector of `element_type`."""
        return self._emit("bitcast", self.raw, ir.VectorType(element_type, 256 // getattr(element_type, "width", 32)))

    def shuffle(self, indices: Sequence[int], other: Value | None = None) -> Value:
        """Select lanes by their index in the concatenation of this vector and `other`."""
        mask = ir.VectorType(INT32, len(indices))(list(indices))
        return self._emit("shuffle_vector", self.raw, (other or self).raw, mask)

    def interleave(self, other: Value, half: int) -> Value:
        """Alternate the lanes of both vectors, from `half` (0 or 1) of each 128 bits. That is one x86 instruction."""
        count, quarter = self.type.count, self.type.count // 4
        lanes = [start + half * quarter + lane for start in (0, count // 2) for lane in range(quarter)]
        return self.shuffle([index for lane in lanes for index in (lane, lane + count)], other)

    def broadcast(self) -> Value:
        return self._emit("insert_element", ir.VectorType(self.type, 1)(None), self.raw, INT32(0)).shuffle([0] * LANES)

    def sum_lanes(self) -> Value:
        total = self
        while (count := total.type.count) > 1:
            total = total.shuffle(range(count // 2)) + total.shuffle(range(count // 2, count))
        return total._emit("extract_element", total.raw, INT32(0))


class Emitter:
    """`features` are those of the CPU that Numba compiles for. Without AVX2, every operation has a portable form."""

    def __init__(self, builder: ir.IRBuilder, features: frozenset[str]) -> None:
        self.builder, self._has_avx2 = builder, "avx2" in features
        self._has_vnni = "avxvnni" in features or {"avx512vnni", "avx512vl"} <= features

    def create_vector(self, element_type: ir.Type, values: Sequence[float]) -> Value:
        return Value(self.builder, ir.VectorType(element_type, len(values))(list(values)))

    def create_variable(self, initial_value: Value) -> Value:
        """Return a pointer to a local variable, which LLVM keeps in a register."""
        return Value(self.builder, cgutils.alloca_once_value(self.builder, initial_value.raw))

    @contextmanager
    def loop(self, stop: Operand, step: int = 1) -> Iterator[Value]:
        raw_stop = stop.raw if isinstance(stop, Value) else INT64(stop)
        with cgutils.for_range_slice(self.builder, INT64(0), raw_stop, INT64(step)) as (index, _):
            yield Value(self.builder, index)

    def if_equal(self, value: Value, constant: int) -> AbstractContextManager[None]:
        return self.builder.if_then(self.builder.icmp_signed("==", value.raw, value.type(constant)))

    def call(self, name: str, result_type: ir.Type, *operands: Value) -> Value:
        function_type = ir.FunctionType(result_type, [operand.type for operand in operands])
        function = cgutils.get_or_insert_function(self.builder.module, function_type, name)
        return Value(self.builder, self.builder.call(function, [operand.raw for operand in operands]))

    def prefetch(self, pointer: Value) -> None:
        """Start loading a cache line. The address need not be valid."""
        is_write, locality, is_data = (Value(self.builder, INT32(flag)) for flag in (0, 3, 1))
        self.call("llvm.prefetch.p0", ir.VoidType(), pointer.to_pointer(INT8), is_write, locality, is_data)

    def multiply_add(self, a: Value, b: Value, addend: Value) -> Value:
        return self.call(f"llvm.fmuladd.v{LANES}f32", a.type, a, b, addend)

    def round_to_int32(self, values: Value) -> Value:
        return self.call(f"llvm.lrint.v{LANES}i32.v{LANES}f32", ir.VectorType(INT32, LANES), values)

    def multiply_int16_pairs(self, a: Value, b: Value) -> Value:
        """Return the int32 sum of each two adjacent products."""
        if self._has_avx2:
            return self.call("llvm.x86.avx2.pmadd.wd", ir.VectorType(INT32, LANES), a, b)
        return _add_adjacent_lanes(a.convert("sext", INT32) * b.convert("sext", INT32))

    def multiply_byte_quads(self, pairs: Sequence[tuple[Value, Value]]) -> Value:
        """Return the int32 sum of each four adjacent products, over `pairs` of an unsigned and a signed byte vector.

        The sum of two adjacent products over all `pairs` must fit 16 bits.
        """
        if self._has_vnni:
            sums = self.create_vector(INT32, [0] * LANES)
            for pair in pairs:
                sums = self.call("llvm.x86.avx512.vpdpbusd.256", sums.type, sums, *pair)
            return sums
        first, *others = (
            self.call("llvm.x86.avx2.pmadd.ub.sw", ir.VectorType(INT16, 2 * LANES), unsigned, signed)
            if self._has_avx2
            else _add_adjacent_lanes(unsigned.convert("zext", INT16) * signed.convert("sext", INT16))
            for unsigned, signed in pairs
        )
        return self.multiply_int16_pairs(sum(others, first), self.create_vector(INT16, [1] * 2 * LANES))

    def look_up_nibbles(self, table: Sequence[int], indices: Value) -> Value:
        """Return the entry of `table`, which has 16 bytes, for each byte of `indices`."""
        if self._has_avx2:
            return self.call("llvm.x86.avx2.pshuf.b", indices.type, self.create_vector(INT8, [*table] * 2), indices)
        result = indices.type(table[0])
        for index, entry in enumerate(table[1:], 1):
            is_match = self.builder.icmp_signed("==", indices.raw, indices.type(index))
            result = self.builder.select(is_match, indices.type(entry), result)
        return Value(self.builder, result)


def _add_adjacent_lanes(vector: Value) -> Value:
    return vector.shuffle(range(0, vector.type.count, 2)) + vector.shuffle(range(1, vector.type.count, 2))


def microkernel(function: Callable[..., None]) -> Callable[..., None]:
    """Make `function(emitter, *values)` callable from compiled code, where an array becomes a pointer to its data."""

    def resolve_types(typing_context: Any, *argument_types: Any) -> Any:
        def generate_code(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
            values = [
                context.make_array(kind)(context, builder, value).data if isinstance(kind, types.Array) else value
                for kind, value in zip(signature.args[0], cgutils.unpack_tuple(builder, arguments[0]), strict=True)
            ]
            function(
                Emitter(builder, get_target_features() or frozenset()), *(Value(builder, value) for value in values)
            )
            return context.get_dummy_value()

        return types.void(types.StarArgTuple.from_types(argument_types)), generate_code

    return intrinsic(resolve_types)
