"""The inputs that a layer shares with earlier layers during verification: random, or their recorded outputs."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from ...runtime.format.manifest import Manifest
from ...runtime.format.stages import Array, Stage
from ...runtime.format.wiring import find_producers
from ..source import CheckpointSource
from .comparator import SequenceRun
from .scenario_runner import ScenarioResult, ScenarioRunner, SharedInputs
from .scenarios import create_cross_layer_scenario, generate_random_state


def generate_shared_inputs(
    source: CheckpointSource, manifest: Manifest, stage: Stage, rng: np.random.Generator
) -> SharedInputs:
    def generate_cache(port: str, row: int, end: int) -> Array:
        return generate_random_state({port: manifest.buffers[stage.bindings[port]]}, end, rng)[port]

    def generate_tokens(port: str, row: int, positions: Array) -> Array:
        slot_count = stage.graphs[0].get_port(port).shape[-1]
        return source.family.generate_shared_input(source.layers[stage.layer], port, positions, slot_count, rng)

    return SharedInputs(generate_cache, generate_tokens)


class _ProducerPort(NamedTuple):
    """A producer stage's cache or output, with the stage's run on each batch row."""

    name: str
    runs: Sequence[SequenceRun]

    def get_cache(self, row: int) -> Array:
        run = self.runs[row]
        return np.concatenate([run.past.state[self.name], run.results[self.name]], dtype=np.float32, casting="unsafe")

    def get_tokens(self, row: int, positions: Array) -> Array:
        run = self.runs[row]
        return run.results[self.name][positions - run.past.start]


class CrossLayerScenario:
    """One scenario that runs through every stage, in order. A stage's graphs receive the shared inputs that the
    manifest binds, and its reference receives those that the config specifies."""

    def __init__(self, source: CheckpointSource, manifest: Manifest) -> None:
        self._source, self._manifest = source, manifest
        self._runs: dict[tuple[int, int], list[SequenceRun]] = {}
        self.is_applicable = any(map(source.get_producer_layers, range(len(source.layers))))

    def run_stage(self, stage: Stage, scenario_runner: ScenarioRunner) -> Iterator[ScenarioResult]:
        bound_ports = {
            port: self._get_port(producer.layer, producer.shard, name)
            for port, (producer, name) in find_producers(self._manifest.layers, stage).items()
        }
        expected_ports = {
            port: self._get_port(layer, stage.shard, port)
            for port, layer in self._source.get_producer_layers(stage.layer).items()
        }
        if not all(port.runs for port in (*bound_ports.values(), *expected_ports.values())):
            return  # a producer has already failed
        shared_inputs = SharedInputs(
            lambda port, row, end: bound_ports[port].get_cache(row),
            lambda port, *arguments: bound_ports[port].get_tokens(*arguments),
        )
        scenario_results = list(scenario_runner.run(create_cross_layer_scenario(stage), shared_inputs))
        self._runs[stage.layer, stage.shard] = [
            _drop_shared_inputs(stage, scenario_result.run) for scenario_result in scenario_results
        ]
        yield from map(partial(_replace_shared_inputs, expected_ports), scenario_results)

    def _get_port(self, layer: int, shard: int, name: str) -> _ProducerPort:
        return _ProducerPort(name, self._runs.get((layer, shard), []))


def _drop_shared_inputs(stage: Stage, run: SequenceRun) -> SequenceRun:
    """Return `run` with only the stage's own caches, dropping its inputs and the copies of shared caches."""
    own_caches = {pair.input: run.past.state[pair.input] for pair in stage.graphs[0].state if pair.stride}
    return run._replace(inputs={}, past=run.past._replace(state=own_caches))


def _replace_shared_inputs(ports: Mapping[str, _ProducerPort], scenario_result: ScenarioResult) -> ScenarioResult:
    """Return `scenario_result` with its shared inputs replaced by the values of `ports`."""
    inputs = dict(scenario_result.run.inputs)
    state = dict(scenario_result.run.past.state)
    past = scenario_result.run.past
    for name, port in ports.items():
        if name in state:
            state[name] = port.get_cache(scenario_result.row)
        else:
            inputs[name] = port.get_tokens(scenario_result.row, np.arange(past.start, scenario_result.end))
    return scenario_result._replace(run=scenario_result.run._replace(inputs=inputs, past=past._replace(state=state)))
