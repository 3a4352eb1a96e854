"""Scenarios for a layer's routed experts, which run on a sample of the experts."""

from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np

from ...runtime.format.expert_weights import ExpertWeightFile
from ...runtime.format.stage_files import StageFiles
from ...runtime.format.stages import Stage
from ..reference.results import Arrays
from ..source import CheckpointSource
from .references import References, create_decoder_stage_references, find_stage_spec, load_checkpoint_weights
from .scenarios import InputGenerator, Scenario, create_stateless_scenario

SAMPLED_EXPERT_COUNT = 4  # whose graphs are run: the first, the last, and others at random


def generate_expert_scenarios(
    source: CheckpointSource, files: StageFiles, stage: Stage, rng: np.random.Generator
) -> Iterator[tuple[Scenario, References]]:
    """`stage` has the graphs that the back end runs."""
    assert source.decoder
    spec, expert_file = find_stage_spec(source, stage), ExpertWeightFile(files.export_directory, stage)
    generate_inputs: InputGenerator = partial(source.decoder.generate_inputs, spec, rng=rng)
    expert_order = list(dict.fromkeys([0, len(expert_file) - 1, *rng.permutation(len(expert_file)).tolist()]))
    if stage.uses_qmoe:
        spec = source.decoder.with_qmoe(spec)
        experts = expert_order[: spec.config.top_k + 1]  # so that each token has an unselected expert
        generate_inputs = partial(_generate_routed_inputs, experts, spec.config.top_k, generate_inputs, rng)
        weights = {f"{k}.{name}": x for k in experts for name, x in load_checkpoint_weights(source, spec, k).items()}
        arrays = expert_file.get_stacked_weights(experts)
        scenario = create_stateless_scenario(f"experts {sorted(experts)}", stage.graphs, generate_inputs, arrays)
        yield scenario, (partial(spec.reference, spec.config, weights), None)
        return
    for sample_index, expert_index in enumerate(experts := expert_order[:SAMPLED_EXPERT_COUNT]):
        arrays = expert_file.get_expert_weights(expert_index)
        graphs = stage.graphs[sample_index % len(stage.graphs) :: len(experts)]
        scenario = create_stateless_scenario(f"expert {expert_index}", graphs, generate_inputs, arrays)
        yield scenario, create_decoder_stage_references(source, spec, stage, arrays, expert_index)


def _generate_routed_inputs(
    sampled_experts: list[int],
    top_k: int,
    generate_inputs: InputGenerator,
    rng: np.random.Generator,
    shapes: Mapping[str, tuple[int, ...]],
) -> Arrays:
    """Generate inputs that route each token to 1 to `top_k` of `sampled_experts`: a router may repeat an expert."""
    routing_weights = np.zeros(shapes["shares"])
    for row in routing_weights:
        selected_experts = rng.permutation(sampled_experts)[: rng.choice([top_k, top_k, int(rng.integers(top_k)) + 1])]
        row[selected_experts] = 10 ** rng.uniform(-2, 0, len(selected_experts))
    return {**generate_inputs(shapes), "shares": routing_weights}
