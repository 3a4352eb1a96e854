"""The kernels for the shared expert and the head with int8 weights, which `graphs.decoder.stages` defines."""

import numpy as np

from ...format.stages import Array
from .base import Kernel, KernelContext, Tensors
from .compilation import entry_point
from .hyper_connection import HyperConnection, apply_hyper_connection
from .integer_matmul import IntegerMatrix, can_multiply, project, read_matrix
from .thread_pool import Pool, parallel
from .vectors import apply_swiglu, copy_vector


class SharedExpertKernel(Kernel):
    def __init__(self, context: KernelContext) -> None:
        self._weights = read_matrix(context, "w13"), read_matrix(context, "w2"), context.attributes["limit"]

    @staticmethod
    def is_applicable(context: KernelContext) -> bool:
        return can_multiply(context)

    def get_call(self, tensors: Tensors) -> tuple[object, ...]:
        return _run_shared_expert, *self._weights, tensors["hidden_states"][0], tensors["output"][0]


class HeadKernel(Kernel):
    def __init__(self, context: KernelContext) -> None:
        self._weights = HyperConnection.read(context), read_matrix(context, "head")

    @staticmethod
    def is_applicable(context: KernelContext) -> bool:
        return can_multiply(context)

    def get_call(self, tensors: Tensors) -> tuple[object, ...]:
        return _run_head, *self._weights, *(tensors[name][0] for name in ("y", "streams", "mixing", "output"))


@entry_point
def _run_shared_expert(
    pool: Pool, w13: IntegerMatrix, w2: IntegerMatrix, limit: float, x: Array, output: Array
) -> None:
    activations = np.empty((len(x), w2.row_count), np.float32)
    _activate_token(pool, len(x), project(pool, w13, x), limit, activations)
    copy_vector(output.reshape(-1), project(pool, w2, activations).reshape(-1))


@parallel
def _activate_token(token: int, products: Array, limit: float, activations: Array) -> None:
    apply_swiglu(products[token], products[token][activations.shape[1] :], limit, activations[token])


@entry_point
def _run_head(
    pool: Pool, connection: HyperConnection, head: IntegerMatrix, y: Array, streams: Array, mixing: Array, output: Array
) -> None:
    x = np.empty_like(y)
    apply_hyper_connection(pool, connection, y, streams, mixing, x, np.empty_like(streams), np.empty_like(mixing))
    copy_vector(output.reshape(-1), project(pool, head, x).reshape(-1))
