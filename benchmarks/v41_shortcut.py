"""A 32K prompt through V4.1-Flash's 40 layers at a sixteenth of their width, with and without the prefill shortcut."""

import itertools
import time

import numpy as np

from csaport.export.families import PRESETS
from csaport.runtime import Model
from csaport.runtime.decoder.step_executor import PASS_TOKENS, StepRequest

from .common import THREAD_COUNT, print_table
from .models import export_model
from .whole_export import register_preset

TOKEN_COUNT = 2**15
LAYERS = {"num_hidden_layers": 40, "compress_ratios": [0, 0, *[2] * 18, *[1] * 20], "candidate_source_layer_id": 20}
LAYERS |= {"kv_source_layer_ids": [2, 8, 14, 20], "index_source_layer_ids": [2, 8, 14, 20, 24, 28, 32, 36]}
# Each part has about 1/256 of Flash's arithmetic, except the index scores, which have 1/128.
SIZES = {"hidden_size": 320, "moe_intermediate_size": 144, "n_routed_experts": 12, "vocab_size": 512}
SIZES |= {"num_attention_heads": 4, "head_dim": 32, "qk_rope_head_dim": 4, "q_lora_rank": 320, "o_groups": 1}
SIZES |= {"o_lora_rank": 512, "index_n_heads": 1, "index_head_dim": 32, "engram_head_dim": 16}


def run(tmp_path):
    config = PRESETS["v41-flash"] | {"text_config": PRESETS["v41-flash"]["text_config"] | LAYERS | SIZES}
    directory = export_model(register_preset("v41-narrow", config), tmp_path / "out", rounding="none")
    executors = [Model(directory, threads=THREAD_COUNT)._executor for _ in range(2)]
    token_ids = np.random.default_rng(0).integers(SIZES["vocab_size"], size=TOKEN_COUNT)
    for executor in executors:  # loads the graphs up to the last context
        executor.store.replace({0: (TOKEN_COUNT - 1, {})})
        executor.execute(StepRequest({"token_ids": token_ids[:1]}, [0], [1], [0]))
        executor.store.replace({0: (0, {})})
    seconds, logits = [0.0, 0.0], [None, None]
    # The passes are those of `Model.run`. The two prompts alternate, so that a drifting machine affects both alike.
    for stop, (index, executor) in itertools.product(
        range(PASS_TOKENS, TOKEN_COUNT + 1, PASS_TOKENS), enumerate(executors)
    ):
        is_early, start_time = index == 1 and TOKEN_COUNT - stop >= executor.suffix_length, time.perf_counter()
        inputs, logit_indices = (
            {"token_ids": token_ids[stop - PASS_TOKENS : stop]},
            [PASS_TOKENS - 1] * (stop == TOKEN_COUNT),
        )
        logits[index] = executor.execute(
            StepRequest(inputs, [0], [PASS_TOKENS], logit_indices, skips_last_layers=is_early)
        ).get("logits")
        executor.commit()
        seconds[index] += time.perf_counter() - start_time
    row = [*seconds, f"{seconds[0] / seconds[1]:.2f}", f"{np.abs(logits[0] - logits[1]).max():.1e}"]
    print_table("A 32K prompt", ["Seconds without", "With", "Speed-up", "Largest logit difference"], [row])
