"""The stages of an export, their graphs and ports, and the buffers that the ports are bound to."""

from collections.abc import Iterable
from pathlib import PureWindowsPath
from typing import Annotated, Any, Literal

import ml_dtypes
import numpy as np
from msgspec import Meta, Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from ..errors import InputError
from .roles import Role

Array = NDArray[Any]
DTYPES: dict[str, np.dtype[Any]] = {
    "float32": np.dtype(np.float32),
    "float16": np.dtype(np.float16),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
    "float8_e8m0fnu": np.dtype(ml_dtypes.float8_e8m0fnu),
    "int64": np.dtype(np.int64),
    "int32": np.dtype(np.int32),
    "int8": np.dtype(np.int8),
    "uint8": np.dtype(np.uint8),
    "bool": np.dtype(np.bool_),
}
Shape = Annotated[tuple[Annotated[int, Meta(ge=0)], ...], Meta(min_length=1)]
Positive = Annotated[int, Meta(ge=1)]


def get_host_dtype(dtype: str) -> np.dtype[Any]:
    """On the host, half precision is held in float32."""
    return DTYPES["float32" if dtype in ("float16", "bfloat16") else dtype]


class Value(Struct):
    """An input or output of a graph. Its first axis is the batch, unless it is a weight."""

    name: str
    dtype: str
    shape: Shape
    role: Role

    def __post_init__(self) -> None:
        if self.dtype not in DTYPES:
            raise ValueError(f"{self.name} has the unknown dtype {self.dtype!r}")


class State(Struct):
    """A state's two ports. With a `stride` it is a cache, whose row j is written by token `j * stride + offset`."""

    input: str
    output: str
    stride: Positive | None = None
    offset: int = 0


class Buffer(Struct):
    """A cache, a recurrent state ("carried"), or token data that a stage passes to later ones within a pass.

    The shape of token data omits the batch and token axes.
    """

    role: Literal["cache", "carried", "token"]
    dtype: str
    shape: tuple[int, ...]
    stride: Positive | None = None
    offset: int = 0

    def resize(self, slot_count: int, extra_context: int) -> Buffer:
        """Return this state with `slot_count` slots, and a cache with the entries of `extra_context` more tokens."""
        _, *middle, entry_count, width = self.shape
        extra_entries = -(-extra_context // self.stride) if self.stride else 0
        return replace(self, shape=(slot_count, *middle, entry_count + extra_entries, width))

    def count_filled_rows(self, tokens: int) -> int:
        """Return the number of the state's rows that are valid after a sequence has seen `tokens` tokens."""
        return self.shape[-2] if self.stride is None else (tokens + self.stride - 1 - self.offset) // self.stride


class File(Struct):
    path: str
    bytes: int
    digest: str

    def __post_init__(self) -> None:
        if not is_contained_path(self.path):
            raise ValueError(f"{self.path!r} points outside the export directory")


class Engine(File):
    backend: str
    version: str
    target: str
    graph_digest: str
    weights_digest: str | None
    verified: bool | None = None  # None until it has been run
    scratch_bytes: int | None = None


class ExpertWeightIndex(File):
    """The weights of several experts. A record is one expert's, and has `stride` bytes.

    If they are `stacked`, each weight has all the experts on its first axis, and `offsets` has its offset in the file.
    Otherwise, as in format version 2, record k begins at `k * stride`, and `offsets` are relative to that.
    Each record has its own digest, and the file's is that of all those, joined. `exact` ones hold FP4 values.
    """

    stride: Positive
    offsets: dict[str, Annotated[int, Meta(ge=0)]]
    digests: Annotated[list[str], Meta(min_length=1)]
    exact: bool = False
    stacked: bool = False


class ModelState(Struct):
    """A state input of model.onnx, and the `buffer` that holds the same data. Its output is `next_{name}`.

    With a `stride` it is a cache, which needs `positions // stride + ceil(tokens / stride)` rows for a step.
    """

    name: str
    buffer: str
    stride: Positive | None


class ModelFile(File):
    state: list[ModelState]


class Graph(File):
    """A step of up to `tokens` tokens, valid while no sequence that it advances exceeds `context`."""

    tokens: Positive
    context: Positive
    cost: float
    flops: int
    bytes_read: int
    inputs: list[Value]
    outputs: list[Value]
    state: list[State]
    engine: Engine | None = None

    def get_port(self, name: str) -> Value:
        return {value.name: value for value in (*self.inputs, *self.outputs)}[name]


class StoredWeight(Struct):
    offset: Annotated[int, Meta(ge=0)]
    dtype: str
    shape: Shape


class KernelSpec(Struct):
    """Names the kernel that may replace a stage's graphs, with its scalar parameters and the weights file's layout."""

    name: str
    attributes: dict[str, float]
    weights: dict[str, StoredWeight]


class Stage(Struct):
    """One layer, or one shard of it. `bindings` maps ports to their buffers.

    `row_graphs` are the same steps at batch size 1, for one slot of each buffer. Graphs with
    `integer_products` run only on CPUs. `dynamic_graph` has symbolic batch, token and cache sizes, and its ports are
    listed with the shapes of `graphs[0]`.
    """

    layer: int
    shard: int
    kind: str
    source_digest: str
    identity: str
    weights: File | None
    graphs: Annotated[list[Graph], Meta(min_length=1)]
    row_graphs: list[Graph] = []
    bindings: dict[str, str] = {}
    integer_products: bool = False
    records: ExpertWeightIndex | None = None
    dynamic_graph: Graph | None = None
    kernel: KernelSpec | None = None
    is_draft: bool = False

    def __post_init__(self) -> None:
        for graphs in filter(None, (self.graphs, self.row_graphs)):
            step_sizes = {graph.tokens for graph in graphs if graph.context == self.capacity}
            if step_sizes != {1, *(graph.tokens for graph in graphs)}:
                raise ValueError(
                    f"layer {self.layer} lacks a graph: every step size, 1 among them, must reach its capacity"
                )
        if any(all(value.name != "output" for value in graph.outputs) for graph in self.all_graphs):
            raise ValueError(f"a graph of layer {self.layer} has no output")

    @property
    def capacity(self) -> int:
        return max(graph.context for graph in self.graphs)

    @property
    def is_attention(self) -> bool:
        """False for the other stages of a whole model, which take tokens and have no state."""
        return bool(self.graphs[0].state) or not self.has_token_inputs

    @property
    def uses_qmoe(self) -> bool:
        return self.records is not None and any(value.name == "shares" for value in self.graphs[0].inputs)

    @property
    def batch_size(self) -> int:
        return self.graphs[0].inputs[0].shape[0]

    @property
    def all_graphs(self) -> list[Graph]:
        return [*self.graphs, *self.row_graphs]

    @property
    def loadable_graphs(self) -> list[Graph]:
        return [*self.all_graphs, *filter(None, [self.dynamic_graph])]

    @property
    def caller_inputs(self) -> list[Value]:
        """The first graph's inputs that the caller supplies."""
        inputs = self.graphs[0].inputs
        return [value for value in inputs if value.role in ("token", "whole") and value.name not in self.bindings]

    @property
    def token_inputs(self) -> list[Value]:
        """The caller's token data, and that which earlier stages share."""
        return [value for value in self.graphs[0].inputs if value.role == "token"]

    @property
    def shared_inputs(self) -> list[Value]:
        """The inputs that an earlier stage produces: its caches, and its token data."""
        inputs = self.graphs[0].inputs
        return [value for value in inputs if value.role in ("token", "borrowed") and value.name in self.bindings]

    @property
    def has_token_inputs(self) -> bool:
        return any(value.role == "token" for value in self.graphs[0].inputs)

    @property
    def weights_bytes(self) -> int:
        return sum(file.bytes for file in (self.weights, self.records) if file)

    def list_files(self) -> list[File]:
        engines = [graph.engine for graph in self.graphs if graph.engine]
        return [*self.loadable_graphs, *engines, *filter(None, (self.weights, self.records))]


def is_contained_path(relative_path: str) -> bool:
    """Return whether `relative_path` stays within its directory on every operating system.

    Links are not resolved, since the entries of a Hub cache are links to another directory.
    """
    path = PureWindowsPath(relative_path)
    return bool(path.parts) and not path.anchor and ".." not in path.parts and "\0" not in relative_path


def raise_if_cpu_only(stages: Iterable[Stage], runtime: str) -> None:
    for stage in stages:
        if stage.uses_qmoe:
            raise InputError(
                f"--qmoe exports are for CPUs, and {runtime} cannot run one: export again with --tune gpu alone"
            )
        if stage.integer_products:
            raise InputError(
                f"this export has integer matmuls for CPUs, and {runtime} cannot run them: export again with --tune gpu"
            )
