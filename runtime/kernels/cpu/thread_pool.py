"""A parallel loop for compiled code, on threads that belong to one back end.

Numba's own threading layer is chosen once for the whole process. Its OpenMP layer aborts a forked child, and its
portable layer aborts when two threads use it at once.
"""

import weakref
from collections.abc import Callable
from queue import SimpleQueue
from threading import Thread
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from ...format.stages import Array
from .compilation import entry_point, jit
from .simd import INT32, INT64

type Pool = Array
"""The state that a pool's threads share. The constants below are its indices, and each worker then has a flag."""
THREAD_COUNT, _IS_BUSY, _FUNCTION, _ARGUMENTS, _TASK_COUNT, _UNCLAIMED, _UNFINISHED, _HAS_FAILED, _IS_AWAKE = range(9)
_IDLE_SPIN_COUNT = 1000  # under a millisecond, which spans the Python code between two stages
_TASK_SIGNATURE = types.none, (types.int64, types.int64)  # the task's index, and the address of its other arguments


class ThreadPool:
    """The calling thread is one of the `thread_count`. One thread at a time may call `run`."""

    def __init__(self, thread_count: int) -> None:
        self._state = np.zeros(_IS_AWAKE + thread_count - 1, np.int64)
        self._state[THREAD_COUNT] = thread_count
        # A ThreadPoolExecutor would refuse work once the main thread has returned, while a server's threads go on.
        self._requests = SimpleQueue[int | None]()
        for _ in range(thread_count - 1):
            weakref.finalize(self, self._requests.put, None)
            Thread(target=_run_worker, args=(self._state, self._requests), name="csaport", daemon=True).start()

    def count_awake_workers(self) -> int:
        return int(self._state[_IS_AWAKE:].sum())

    def run(self, function: Callable[..., None], *arguments: Any) -> None:
        """Call the entry point `function(pool, *arguments)`."""
        state = self._state
        if not function.overloads:  # type: ignore[attr-defined]
            _compile(function, state, *arguments)  # first, since the workers would spin meanwhile
            _compile(_serve_tasks, state, 0)
        try:
            state[_IS_BUSY] = True
            for flag_index in range(_IS_AWAKE, len(state)):
                if not state[flag_index]:
                    self._requests.put(flag_index)
                    state[flag_index] = True
            function(state, *arguments)
        finally:
            state[_IS_BUSY] = False


def _run_worker(state: Pool, requests: SimpleQueue[int | None]) -> None:
    for flag_index in iter(requests.get, None):
        _serve_tasks(state, flag_index)


def _compile(dispatcher: Any, *arguments: Any) -> None:
    dispatcher.compile(tuple(map(dispatcher.typeof_pyval, arguments)))


def parallel(function: Callable[..., None]) -> Callable[..., None]:
    """Turn `function(task_index, *arguments)` into `function(pool, task_count, *arguments)`, for compiled code."""
    dispatcher = jit(function)

    def resolve_types(typing_context: Any, pool_type: Any, count_type: Any, *argument_types: Any) -> Any:
        task_type = types.Dispatcher(dispatcher)
        task_signature = typing_context.resolve_function_type(task_type, (types.int64, *argument_types), {})

        def generate_code(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
            pool, task_count, task_arguments = arguments
            function_type = context.call_conv.get_function_type(*_TASK_SIGNATURE)
            trampoline = ir.Function(builder.module, function_type, builder.module.get_unique_name("trampoline"))
            trampoline.linkage, body = "internal", ir.IRBuilder(trampoline.append_basic_block())
            index, address = context.call_conv.get_arguments(trampoline)
            values = cgutils.unpack_tuple(body, body.load(body.inttoptr(address, task_arguments.type.as_pointer())))
            context.get_function(task_type, task_signature)(body, [index, *values])
            context.call_conv.return_native_none(body)

            addresses = trampoline, cgutils.alloca_once_value(builder, task_arguments)
            run_type = types.Dispatcher(_run_loop)
            run_signature = typing_context.resolve_function_type(run_type, (pool_type, *[types.int64] * 3), {})
            operands = [pool, task_count, *(builder.ptrtoint(pointer, INT64) for pointer in addresses)]
            return context.get_function(run_type, run_signature)(builder, operands)

        return types.none(pool_type, types.int64, types.StarArgTuple.from_types(argument_types)), generate_code

    return intrinsic(resolve_types)


@jit
def _run_loop(pool: Pool, task_count: int, function_address: int, arguments_address: int) -> None:
    pool[_FUNCTION], pool[_ARGUMENTS], pool[_HAS_FAILED] = function_address, arguments_address, False
    pool[_TASK_COUNT] = pool[_UNFINISHED] = task_count
    _store_atomically(pool, _UNCLAIMED, task_count)
    _run_unclaimed_tasks(pool)
    while _load_atomically(pool, _UNFINISHED):
        _yield_processor()
    if pool[_HAS_FAILED]:
        raise MemoryError("a kernel cannot allocate its scratch memory")


@jit
def _run_unclaimed_tasks(pool: Pool) -> None:
    """A loop cannot end while a claimed task is unfinished, so its description is read only after the claim."""
    while _load_atomically(pool, _UNCLAIMED) > 0:
        unclaimed_count = _decrement_atomically(pool, _UNCLAIMED)
        if unclaimed_count <= 0:
            return
        if _call_task(pool[_FUNCTION], pool[_TASK_COUNT] - unclaimed_count, pool[_ARGUMENTS]):
            pool[_HAS_FAILED] = True
        _decrement_atomically(pool, _UNFINISHED)


@entry_point
def _serve_tasks(pool: Pool, flag_index: int) -> None:
    idle_count = 0
    while idle_count < _IDLE_SPIN_COUNT:
        _run_unclaimed_tasks(pool)
        _yield_processor()
        idle_count = 0 if _load_atomically(pool, _IS_BUSY) else idle_count + 1
    _store_atomically(pool, flag_index, 0)


def _get_address(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
    return builder.gep(context.make_array(signature.args[0])(context, builder, arguments[0]).data, [arguments[1]])


@intrinsic  # type: ignore[untyped-decorator]
def _load_atomically(typing_context: Any, pool: Any, index: Any) -> Any:
    def generate_code(context: Any, builder: ir.IRBuilder, *call: Any) -> Any:
        return builder.load_atomic(_get_address(context, builder, *call), "seq_cst", 8)

    return types.int64(pool, types.int64), generate_code


@intrinsic  # type: ignore[untyped-decorator]
def _store_atomically(typing_context: Any, pool: Any, index: Any, value: Any) -> Any:
    def generate_code(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
        builder.store_atomic(arguments[2], _get_address(context, builder, signature, arguments), "seq_cst", 8)

    return types.void(pool, types.int64, types.int64), generate_code


@intrinsic  # type: ignore[untyped-decorator]
def _decrement_atomically(typing_context: Any, pool: Any, index: Any) -> Any:
    """Returns the previous value."""

    def generate_code(context: Any, builder: ir.IRBuilder, *call: Any) -> Any:
        return builder.atomic_rmw("sub", _get_address(context, builder, *call), INT64(1), "seq_cst")

    return types.int64(pool, types.int64), generate_code


@intrinsic  # type: ignore[untyped-decorator]
def _call_task(typing_context: Any, function_address: Any, task_index: Any, arguments_address: Any) -> Any:
    """Returns whether the task raised an exception, which only an allocation can."""

    def generate_code(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
        function_type = context.call_conv.get_function_type(*_TASK_SIGNATURE)
        result_slots = [cgutils.alloca_once(builder, kind.pointee) for kind in function_type.args[:2]]
        function = builder.inttoptr(arguments[0], function_type.as_pointer())
        return builder.icmp_signed(">", builder.call(function, [*result_slots, *arguments[1:]]), INT32(0))

    return types.boolean(types.int64, types.int64, types.int64), generate_code


_yield_processor = types.ExternalFunction("sched_yield", types.intc())
