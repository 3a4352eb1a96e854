"""Checks the kernels that belong to no stage against NumPy."""

import numpy as np

from ...backends.gpu.tensors import DeviceTensor
from ...errors import CheckError
from ...format.stages import Buffer
from ...text.sampling import Draw, select_nucleus
from .plan import Workspace
from .sampling import sample_tokens
from .shortening import StepShortener
from .steps import SlotCopier

_DRAWS = [Draw(0, 1, 0), *(Draw(0.8, top_p, uniform) for top_p in (1, 0.6) for uniform in (0.1, 0.5, 0.9))]
_MAX_PROBABILITY_ERROR = 0.01


def check_step_kernels(workspace: Workspace, vocab_size: int) -> None:
    gpu, rng = workspace.gpu, np.random.default_rng(0)
    logits = 3 * rng.standard_normal(vocab_size, np.float32)
    token_ids = sample_tokens(workspace, [DeviceTensor.from_array(gpu, logits)] * len(_DRAWS), _DRAWS).numpy()
    for token_id, draw in zip(token_ids.tolist(), _DRAWS, strict=True):
        if not is_valid_sample(token_id, logits, draw):
            raise CheckError(f"on {gpu.name}, the sampling kernel chose the wrong token {token_id} for {draw}")

    arrays = rng.standard_normal((2, 4, 2**16 + 2), np.float32)
    target, source = (DeviceTensor.from_array(gpu, x) for x in arrays)
    sequences = DeviceTensor.from_array(gpu, np.array([[1, 1], [2, 1], [0, 1]], np.int32))
    SlotCopier(workspace, [(target, source)]).copy_slots(sequences, 2)
    arrays[0, 1:3] = arrays[1, 1:3]
    if not np.array_equal(target.numpy(), arrays[0]):
        raise CheckError(f"on {gpu.name}, the kernel that commits the state copied the wrong values")
    check_shortening(workspace)


def check_shortening(workspace: Workspace) -> None:
    """Slot 1, at position 3, keeps 2 of 7 tokens."""
    buffers = Buffer("carried", "float32", (2, 19, 150)), Buffer("cache", "float32", (2, 1, 8, 6), 2, 1)
    rng, gpu = np.random.default_rng(0), workspace.gpu
    current, updated, cache = (rng.standard_normal(buffers[index].shape, np.float32) for index in (0, 0, 1))
    device_current, device_updated, device_cache = (DeviceTensor.from_array(gpu, x) for x in (current, updated, cache))
    states = [(buffers[0], device_current, device_updated), (buffers[1], device_cache, device_cache)]
    StepShortener(workspace, states).shorten_steps([(1, 3, 7, 2)])
    updated[1], cache[1, 0, 2:5] = np.concatenate([current[1, 2:], updated[1, -7:-5]]), 0
    if not (np.array_equal(device_updated.numpy(), updated) and np.array_equal(device_cache.numpy(), cache)):
        raise CheckError(f"on {gpu.name}, the kernel that discards rejected tokens left the wrong state")


def is_valid_sample(token_id: int, logits: np.ndarray, draw: Draw) -> bool:
    """Return whether `draw.uniform` is in the token's interval, when the nucleus is in the order of its ids."""
    if not draw.temperature:
        return token_id == int(logits.argmax())
    weights = np.exp((logits.astype(np.float64) - logits.max()) / draw.temperature)
    nucleus = select_nucleus(weights, draw.top_p) if draw.top_p < 1 else np.arange(len(weights))
    start, stop = (
        weights[nucleus[nucleus < bound]].sum() / weights[nucleus].sum() for bound in (token_id, token_id + 1)
    )
    return bool(stop > start and start - _MAX_PROBABILITY_ERROR <= draw.uniform <= stop + _MAX_PROBABILITY_ERROR)
