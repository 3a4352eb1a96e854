"""The host's time in a step of 32 requests, on the CUDA stub, with a 5 ms wait that simulates the GPU's work."""

import os
import statistics
import subprocess
import sys
import time

import numpy as np

from csaport.runtime import Model, SamplingParams
from csaport.runtime.decoder.step_executor import StepRequest
from csaport.runtime.format.program import TOKEN_IDS
from tests.helpers import TINY

from .common import print_table
from .published import export_published_model
from .serving_clients import open_engine, stream_concurrently

REQUEST_COUNT, TOKEN_COUNT, ROUNDS, GPU_STEP_SECONDS = 32, 200, 21, 0.005


def run(tmp_path):
    from tests.cuda_stub.build import build

    directory = export_published_model(TINY, tmp_path / "model", max_context=1024)
    subprocess.run([sys.executable, "-m", __name__, directory], env=os.environ | build(tmp_path), check=True)


def _measure_on_stub(directory):
    from csaport.runtime.backends.gpu.capture import CudaGraphRunner
    from tests.serving.conftest import run_server_thread

    launch_times, launch_graph = [], CudaGraphRunner.__call__

    def launch_and_wait(runner):
        """Like a stream synchronization, the wait releases the GIL."""
        launch_graph(runner)
        launch_times.append(time.perf_counter())
        time.sleep(GPU_STEP_SECONDS)

    def run_model():
        model.reset()
        model.generate(prompts, TOKEN_COUNT, temperature=1, stop_at_eos=False)

    def run_forward_passes():
        model.reset()
        inputs, slots = {TOKEN_IDS: np.full(REQUEST_COUNT, 7)}, range(REQUEST_COUNT)
        for _ in range(TOKEN_COUNT):
            model._executor.execute(StepRequest(inputs, slots, [1] * REQUEST_COUNT, slots, keeps_logits=True))
            model._executor.commit()

    def create_server_case(path, body):
        return lambda: stream_concurrently(server.port, path, [body | {"max_tokens": TOKEN_COUNT}] * REQUEST_COUNT)

    CudaGraphRunner.__call__, prompts = launch_and_wait, [[7]] * REQUEST_COUNT
    model = Model(directory, "cuda", batch_size=REQUEST_COUNT)
    engine = open_engine(directory, provider="cuda", max_sequences=REQUEST_COUNT)
    with run_server_thread(engine) as server:
        cases = {
            "The forward pass alone, with no sampling": run_forward_passes,
            "`Model`": run_model,
            "`Engine`": lambda: engine.generate(prompts, SamplingParams(max_tokens=TOKEN_COUNT, ignore_eos=True)),
            "Server, streaming completions": create_server_case("/v1/completions", {"prompt": [7]}),
            "Server, streaming chat": create_server_case(
                "/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}]}
            ),
        }
        step_times = {name: [] for name in cases}
        for _ in range(ROUNDS + 1):
            for name, run_case in cases.items():
                launch_times.clear()
                run_case()
                steady_times = launch_times[TOKEN_COUNT // 10 : -TOKEN_COUNT // 10]  # with every request running
                step_times[name].append(1e3 * (steady_times[-1] - steady_times[0]) / (len(steady_times) - 1))
    medians = {name: statistics.median(times[1:]) for name, times in step_times.items()}
    rows = [[name, f"{ms:.2f}", f"{ms - medians['`Model`']:+.2f}"] for name, ms in medians.items()]
    print_table(f"{REQUEST_COUNT} requests", ["", "Mean ms a step", "Over `Model`"], rows)


if __name__ == "__main__":
    _measure_on_stub(sys.argv[1])
