"""Binds the ports of attention stages to buffers, and validates those bindings."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from ..errors import InputError
from .stages import Buffer, Graph, Stage, Value

Buffers = dict[str, Buffer]
ProducerLookup = Callable[[int], Mapping[str, int]]
"""Maps each shared input of a layer to the earlier layer that produces it."""


def get_buffer_name(stage: Stage, port: str) -> str:
    return f"layer_{stage.layer}.shard_{stage.shard}.{port}"


def bind_state(stage: Stage, buffers: Buffers) -> None:
    """Add a buffer for each state of `stage`."""
    graph = stage.graphs[0]
    for pair in graph.state:
        value, name = graph.get_port(pair.input), get_buffer_name(stage, pair.input)
        buffers[name] = Buffer(
            "cache" if pair.stride else "carried", value.dtype, value.shape, pair.stride, pair.offset
        )
        stage.bindings |= {pair.input: name, pair.output: name}


def bind_shared_input(producer: Stage, consumer: Stage, port: str, buffers: Buffers) -> None:
    """Bind the input `port` of `consumer` to the cache or output of that name of `producer`."""
    if port not in producer.bindings:
        value = producer.graphs[0].get_port(port)
        name = producer.bindings[port] = get_buffer_name(producer, port)
        buffers[name] = Buffer("token", value.dtype, value.shape[2:])
    consumer.bindings[port] = producer.bindings[port]


def find_producers(stages: Sequence[Stage], consumer: Stage) -> dict[str, tuple[Stage, str]]:
    """Map each shared input of `consumer` to the stage that writes it, and to the name of that state or output."""
    written = {}
    for stage in stages:
        state_inputs = {pair.output: pair.input for pair in stage.graphs[0].state}
        for port in (value.name for value in stage.graphs[0].outputs if value.name in stage.bindings):
            written[stage.bindings[port]] = stage, state_inputs.get(port, port)
    return {value.name: written[consumer.bindings[value.name]] for value in consumer.shared_inputs}


def include_producer_layers(layers: Iterable[int], *lookups: ProducerLookup) -> list[int]:
    required_layers, pending_layers = set(), list(layers)
    while pending_layers:
        if (layer := pending_layers.pop()) not in required_layers:
            required_layers.add(layer)
            pending_layers += [producer for lookup in lookups for producer in lookup(layer).values()]
    return sorted(required_layers)


def check_wiring(stages: Sequence[Stage], buffers: Mapping[str, Buffer]) -> None:
    """Check that one stage writes each buffer, before any other reads it, and that it matches all its ports."""
    written: set[str] = set()
    for stage in stages:
        output_buffers = {
            stage.bindings[value.name] for value in stage.graphs[0].outputs if value.name in stage.bindings
        }
        if output_buffers & written:
            raise InputError(f"two stages write {min(output_buffers & written)}")
        for graph in stage.all_graphs:
            for pair in graph.state:
                if stage.bindings.get(pair.input) != stage.bindings.get(pair.output):
                    raise InputError(f"{pair.input} and {pair.output} of {graph.path} are not bound to one buffer")
            for value, buffer in _iter_bound_ports(stage, graph, buffers):
                if (name := stage.bindings[value.name]) not in output_buffers | written:
                    raise InputError(f"layer {stage.layer} reads {name}, which no earlier stage writes")
                shape = value.shape[2:] if value.role == "token" else (*buffer.shape[:1], *value.shape[1:])
                role = "cache" if value.role == "borrowed" else value.role
                if (role, value.dtype, shape) != (buffer.role, buffer.dtype, buffer.shape):
                    raise InputError(f"{value.name} of {graph.path} does not fit its buffer, {name}")
        written |= output_buffers


def _iter_bound_ports(stage: Stage, graph: Graph, buffers: Mapping[str, Buffer]) -> Iterator[tuple[Value, Buffer]]:
    for value in (*graph.inputs, *graph.outputs):
        if value.name in stage.bindings or value.role in ("cache", "carried", "borrowed"):
            if (buffer := buffers.get(stage.bindings.get(value.name, ""))) is None:
                raise InputError(f"{value.name} of {graph.path} has no buffer")
            yield value, buffer
