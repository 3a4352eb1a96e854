"""The generate command. It needs no PyTorch."""

import sys
import time
from collections.abc import Callable
from typing import Any

from ..runtime import InputError, Model
from ..runtime.decoder.drafting import validate_draft_mode
from ..runtime.format.files import StrPath
from ..runtime.text.chat import check_system_option

MAX_PROMPT_CHARACTERS = 2**26  # limits reading from a file, which may be an unbounded stream


def generate(
    out: StrPath,
    prompt: str | None = None,
    *,
    prompt_file: StrPath | None = None,
    max_new_tokens: int | None = None,
    max_context: int | None = None,
    provider: str = "cpu",
    threads: int | None = None,
    device: int = 0,
    devices: list[int] | None = None,
    expert_device: str | None = None,
    ray_address: str | None = None,
    pipeline_size: int | None = None,
    on_text: Callable[[str], object] = lambda text: None,
    **options: Any,
) -> dict[str, Any]:
    """Continue the prompt, and call `on_text` with each chunk of generated text. `options` go to `Model.stream`.

    The prompt is `prompt`, or the UTF-8 content of `prompt_file`, which is standard input if it is "-".
    """
    if prompt_file is not None and prompt is None:
        prompt = _read_prompt(prompt_file)
    elif prompt_file is not None or prompt is None:
        raise InputError("generate requires exactly one of PROMPT, - for standard input, and --prompt-file")
    check_system_option(options.get("system", ""), options.get("chat", False))
    validate_draft_mode(options.get("draft"))
    model, chunks = (
        Model(
            out,
            provider,
            threads,
            max_context=max_context,
            device=device,
            devices=devices,
            expert_device=expert_device,
            ray_address=ray_address,
            pipeline_size=pipeline_size,
        ),
        [],
    )
    model.tokenizer.decode([])  # so that loading it is not timed
    start_time = time.perf_counter()
    stream = model.stream(prompt, max_new_tokens, **options)
    prefill_end_time, prompt_tokens = time.perf_counter(), model.positions[0]
    for chunk in stream:
        chunks.append(chunk)
        on_text(chunk)
    return {
        "text": "".join(chunks),
        "prompt_tokens": prompt_tokens,
        "prompt_seconds": prefill_end_time - start_time,
        "new_tokens": model.positions[0] - prompt_tokens,
        "new_seconds": time.perf_counter() - prefill_end_time,
        "at_capacity": model.positions[0] == model.max_context,
    }


def _read_prompt(prompt_file: StrPath) -> str:
    is_stdin = prompt_file == "-"
    name = "standard input" if is_stdin else prompt_file
    try:
        with open(sys.stdin.fileno() if is_stdin else prompt_file, encoding="utf-8-sig", closefd=not is_stdin) as file:
            prompt = file.read(MAX_PROMPT_CHARACTERS + 1)
    except UnicodeDecodeError as error:
        raise InputError(f"{name} is not UTF-8 text: {error}") from None
    if len(prompt) > MAX_PROMPT_CHARACTERS:
        raise InputError(f"{name} has more than {MAX_PROMPT_CHARACTERS} characters, which is the limit for a prompt")
    return prompt
