"""The whole decoder in float64, from the checkpoint alone."""

from collections.abc import Callable, Sequence

import numpy as np

from ...graphs import Settings
from ...runtime.format.stages import Array
from ..reference.decoder_order import DecoderEvaluator, sum_routed_experts
from ..reference.results import Arrays, Past, Results
from ..source import CheckpointSource
from .ngram_tables import read_reference_rows
from .references import load_checkpoint_weights

CHUNK_TOKENS = 256  # tokens whose logits, or attention scores, are in memory at a time


class CheckpointEvaluator(DecoderEvaluator):
    """Evaluates `sequences` of token ids with its own top-k indices, and with the cache rounding of `settings`."""

    def __init__(
        self,
        source: CheckpointSource,
        settings: Settings,
        sequences: Sequence[Array],
        on_layer_done: Callable[[], object] = lambda: None,
    ) -> None:
        super().__init__(source.draft.tap_layers if source.draft else ())
        self._source, self._settings, self._sequences, self._on_layer_done = source, settings, sequences, on_layer_done
        self._layers, self._lengths = range(len(source.layers)), [len(token_ids) for token_ids in sequences]
        self._stage_specs = {(spec.kind, spec.layer): spec for spec in source.get_stage_specs(self._layers)}
        self._shared_values: dict[tuple[int, int], dict[str, Array]] = {}  # by layer and sequence

    def evaluate_layers(self) -> Arrays:
        """Return the head's inputs, for the tokens of all sequences in order."""
        token_ids, sequence_indices = (
            np.concatenate(self._sequences),
            np.arange(len(self._lengths)).repeat(self._lengths),
        )
        ngram_rows = read_reference_rows(self._source, token_ids, sequence_indices)
        return self.compute_head_inputs(self._layers, token_ids, ngram_rows)

    def run_stage(self, kind: str, layer: int, inputs: Arrays, expert_index: int = 0) -> Arrays:
        spec = self._stage_specs[kind, layer]
        weights = load_checkpoint_weights(self._source, spec, expert_index)
        return get_values(spec.reference(spec.config, weights, inputs, Past(0, {}), {}))

    def add_routed_experts(self, layer: int, shared_output: Array, router_outputs: Arrays) -> Array:
        routed_sum = sum_routed_experts(
            router_outputs, lambda index, x: self.run_stage("experts", layer, {"hidden_states": x}, index)["output"]
        )
        self._on_layer_done()
        return shared_output + routed_sum

    def run_attention(self, layer: int, hidden_states: Array) -> Array:
        source, config, outputs = self._source, self._source.layers[layer], []
        reference = source.family.create_reference(config, self._settings, source.get_layer_weights(layer).read)
        block = source.family.block(config, self._settings)
        cache_names = {port.name for port in (*block.get_input_ports(1), *block.state()) if port.stride}
        shared_names = {port for x in self._layers for port, y in source.get_producer_layers(x).items() if y == layer}
        for index, sequence in enumerate(np.split(hidden_states, np.cumsum(self._lengths)[:-1])):
            shared = {
                port: self._shared_values[x, index][port] for port, x in source.get_producer_layers(layer).items()
            }
            state = {x.name: np.zeros((0 if x.stride else x.shape[-2], x.shape[-1])) for x in block.state()}
            caches, chunks = {name: shared.pop(name) for name in cache_names & shared.keys()}, []
            for start in range(0, len(sequence), CHUNK_TOKENS):
                inputs = {
                    name: x[start : start + CHUNK_TOKENS] for name, x in {"hidden_states": sequence, **shared}.items()
                }
                results = get_values(reference(inputs, Past(start, state | caches), {}))
                chunks.append({name: results[name] for name in {"output"} | shared_names})
                state = {
                    name: np.concatenate([rows, results[name]]) if name in cache_names else results[name]
                    for name, rows in state.items()
                }
            outputs += [chunk["output"] for chunk in chunks]
            self._shared_values[layer, index] = {name: _concatenate([x[name] for x in chunks]) for name in shared_names}
        return np.concatenate(outputs)


def _concatenate(chunks: Sequence[Array]) -> Array:
    """A selection may be narrower in an earlier chunk, and is then padded with -1."""
    width = max(chunk.shape[1] for chunk in chunks)
    return np.concatenate([np.pad(x, [(0, 0), (0, width - x.shape[1])], constant_values=-1) for x in chunks])


def get_values(results: Results) -> dict[str, Array]:
    return {name: result.values for name, result in results.items()}
