"""16 concurrent requests on two Flash layers: the server beside `Engine`, `Model` and llama.cpp's batched decoding."""

import numpy as np

from csaport.runtime import Model, SamplingParams
from tests.serving.conftest import run_server_thread

from .common import THREAD_COUNT, BenchmarkCase, log_progress, print_table, time_interleaved
from .models import FLASH, export_model
from .peers import LLAMA_SETTINGS
from .serving_clients import open_engine, stream_concurrently
from .whole_export import register_preset

REQUEST_COUNT, CAPACITY = 16, 2048
# (tokens of a shared prefix that is already computed, further prompt tokens, new tokens, rounds)
WORKLOADS = {"Decode at 1.5K": (1536, 1, 12, 5), "32 prompt and 24 new tokens": (0, 32, 24, 3)}


def run(tmp_path):
    from .llama_context import LlamaContext, load_llama_model
    from .llama_model import write_model

    source = register_preset("flash-two-layers", FLASH | {"rope_scaling": None})  # the GGUF file has no YaRN
    write_model(tmp_path / "model.gguf", source)
    directory = export_model(source, tmp_path / "out", weights="int8", qmoe=True)
    llama_model = load_llama_model(tmp_path / "model.gguf", THREAD_COUNT)
    contexts = {x: LlamaContext(llama_model, CAPACITY, *x, REQUEST_COUNT) for x in LLAMA_SETTINGS}
    engine, model = (
        open_engine(directory, threads=THREAD_COUNT),
        Model(directory, threads=THREAD_COUNT, batch_size=REQUEST_COUNT),
    )
    columns = []
    with run_server_thread(engine) as server:
        for name, (prefix_length, prompt_length, new_count, rounds) in WORKLOADS.items():
            rng = np.random.default_rng(0)
            prefix, prompts = (
                rng.integers(engine.vocabulary, size=x) for x in (prefix_length, (REQUEST_COUNT, prompt_length))
            )
            cases, reply_ids = _create_csaport_cases(server, model, prefix.tolist(), prompts.tolist(), new_count)
            cases |= {x: _create_llama_case(context, prefix, prompts, reply_ids) for x, context in contexts.items()}
            times_ms = time_interleaved(cases, rounds)
            log_progress(f"{name}: {times_ms}")
            times_ms["llama.cpp"] = min(map(times_ms.pop, LLAMA_SETTINGS))
            columns.append({key: 1e3 * reply_ids.size / ms for key, ms in times_ms.items()})
    rows = [[name, *(column[name] for column in columns)] for name in columns[0]]
    for peer in ("llama.cpp", "`Model`"):
        rows.append([f"**Server over {peer}**", *(f"{x['Server'] / x[peer]:.2f}" for x in columns)])
    print_table(f"{REQUEST_COUNT} concurrent requests", ["New tokens a second", *WORKLOADS], rows)


def _create_csaport_cases(server, model, prefix, prompts, new_count):
    """Also return the replies. Each round starts with only `prefix` in the prefix cache."""
    engine, cache = server.engine, server.engine._prefix_cache
    bodies = [{"prompt": prefix + x, "max_tokens": new_count, "seed": seed} for seed, x in enumerate(prompts)]
    params = [SamplingParams(max_tokens=new_count, seed=seed, ignore_eos=True) for seed in range(len(prompts))]

    def generate_replies():
        return np.array([x.token_ids for x in engine.generate([body["prompt"] for body in bodies], params)])

    def reset_cache():
        for key in [key for key in cache._states if key != np.array(prefix, np.int32).tobytes()]:
            cache.evict(key)

    def reset_model():
        for row in range(len(prompts)):
            model.restore(snapshot, row)

    def run_model():
        """`generate` would also run the last token, which the others never do."""
        model.generate(prompts, new_count - 1, temperature=1, seed=0, stop_at_eos=False)

    model.reset()
    if prefix:
        model.run([prefix])
        engine.generate([prefix], SamplingParams(max_tokens=0))
    snapshot = model.snapshot(0)
    return {
        "Server": BenchmarkCase(lambda: stream_concurrently(server.port, "/v1/completions", bodies), reset_cache),
        "`Engine`": BenchmarkCase(generate_replies, reset_cache),
        "`Model`": BenchmarkCase(run_model, reset_model),
    }, generate_replies()


def _create_llama_case(context, prefix, prompts, reply_ids):
    """llama.cpp receives the engine's tokens, and so neither samples nor decodes text."""

    def decode_replies():
        context.decode(prompts)
        for column in reply_ids.T[:-1]:
            context.decode(column[:, None])

    context.clear()
    for chunk in np.array_split(prefix, 3) if len(prefix) else ():
        context.decode(chunk[None])
    state = context.fill_cache(len(prefix))
    return BenchmarkCase(decode_replies, (lambda: context.restore(state)) if len(prefix) else context.clear)
