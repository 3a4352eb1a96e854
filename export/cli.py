"""The csaport command. Each subcommand is the Python function of the same name, with the same options."""

import argparse
import dataclasses
import functools
import importlib
import json
import logging
import os
import signal
import sys
from collections.abc import Callable, Sequence
from typing import Any

from ..runtime.errors import CsaportError
from ..runtime.format.options import (
    DEFAULT_MAX_ERROR,
    DEFAULT_MAX_NEW_TOKENS,
    DEFAULT_MAX_QUEUE,
    DEFAULT_MAX_SEQUENCES,
    Options,
    format_cli_flag,
)
from . import reports
from .inspection_text import format_inspection

_OUT_OF_MEMORY_MESSAGE = "out of memory: free some, or lower --batch-size, --max-context or --chunk-size"


class _VersionAction(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any) -> None:
        from importlib.metadata import version  # slow to import

        print(f"csaport {version('csaport')}")
        parser.exit()


def _parse_indices(text: str) -> list[int]:
    return [int(index) for index in text.split(",")]


def _parse_gigabytes(text: str) -> list[float]:
    return [float(size) for size in text.split(",")]


def create_parser() -> argparse.ArgumentParser:
    root_parser = argparse.ArgumentParser(
        prog="csaport",
        description="Export DeepSeek-V4 or V4.1, or only their attention, to verified, static ONNX and TensorRT.",
        epilog="Exit status: 0 success, 1 a failed check or build, 2 bad input.",
    )
    root_parser.add_argument(
        "--version", action=_VersionAction, nargs=0, default=argparse.SUPPRESS, help="show the version and exit"
    )
    commands = root_parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(name: str, help_text: str) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=help_text, description=help_text, argument_default=argparse.SUPPRESS)
        if name == "export":
            subparser.add_argument(
                "source",
                metavar="SOURCE",
                help="a checkpoint directory, a Hub id, or preset:tiny|flash|pro|v41-tiny|v41-flash|latent|core",
            )
        subparser.add_argument("out", metavar="OUT", help="the export directory")
        default = {"bench": "the first of each kind", "inspect": "a summary of all"}.get(name, "all")
        if name not in ("generate", "serve"):
            subparser.add_argument("--layers", metavar="LIST", help=f"such as 2,3,10-12 (default: {default})")
        if name in ("verify", "bench", "generate", "serve"):
            subparser.add_argument(
                "--provider", metavar="NAME", help="cpu (default), cuda, tensorrt or an ONNX Runtime provider"
            )
            threads_help = "CPU threads (default: one for each core that the process may use)"
            subparser.add_argument("--threads", type=int, metavar="N", help=threads_help)
        if name in ("verify", "bench", "build", "generate", "serve"):
            subparser.add_argument("--device", type=int, metavar="N", help="the GPU's device index (default: 0)")
        if name in ("export", "verify"):
            default = str(DEFAULT_MAX_ERROR) if name == "export" else "the export's"
            max_error_help = f"the median error that int8 weights may cause (default: {default})"
            subparser.add_argument("--max-error", type=float, metavar="FRACTION", help=max_error_help)
        if name in ("verify", "build"):
            subparser.add_argument("--source", help="the checkpoint, if it has moved since the export")
        if name in ("generate", "serve", "inspect"):
            context_help = "the most tokens in a sequence (default: the export's)"
            subparser.add_argument("--max-context", type=int, metavar="N", help=context_help)
        if name in ("generate", "serve"):
            draft_help = "none (default), lookup for tokens from earlier n-grams, or dspark for the draft layers"
            subparser.add_argument("--draft", metavar="MODE", help=draft_help)
        if name in ("generate", "serve", "inspect"):
            devices_help = "split the layers over these GPUs, such as 0,1"
            subparser.add_argument("--devices", type=_parse_indices, metavar="LIST", help=devices_help)
            experts_help = "keep the routed experts that do not fit on the GPU in host memory"
            subparser.add_argument("--expert-device", choices=["cpu"], help=experts_help)
        if name in ("generate", "serve"):
            subparser.add_argument("--ray-address", metavar="ADDRESS", help="run the layers on this Ray cluster")
            size_help = "with --ray-address: the number of workers (default: one for each node)"
            subparser.add_argument("--pipeline-size", type=int, metavar="N", help=size_help)
        if name not in ("export", "serve"):
            subparser.add_argument("--json", action="store_true", help="print the result as JSON")
        return subparser

    add_argument = add_command("export", "export layers of a checkpoint to ONNX, and verify them").add_argument
    for option in dataclasses.fields(Options):
        choices, help_text = option.metadata.get("choices"), option.metadata["help"].format(option.default)
        add_argument(
            format_cli_flag(option.name),
            choices=choices,
            type=type(option.default),
            metavar=None if choices else "N",
            help=help_text,
        )
    add_argument(
        "--whole-model", action="store_true", help="export the whole decoder and its tokenizer, not only attention"
    )
    add_argument(
        "--qmoe", action="store_true", help="keep FP4 experts as they are, for ONNX Runtime's QMoE: not standard ONNX"
    )
    add_argument(
        "--draft",
        metavar="MODE",
        help="dspark requires the checkpoint's draft layers, and none omits them (default: include any)",
    )
    add_argument("--revision", help="a Hub branch, tag or commit")
    add_argument("--no-verify", dest="verify", action="store_false", help="skip verification")
    add_argument("--overwrite", action="store_true", help="replace an earlier export in OUT")

    add_argument = add_command("generate", "continue a text with a whole model's export").add_argument
    add_argument(
        "prompt", metavar="PROMPT", nargs="?", help="the text to continue, or - to read it from standard input"
    )
    add_argument("--prompt-file", metavar="FILE", help="read the prompt from a UTF-8 file")
    token_limit_help = (
        f"it also stops at the end of the text (default: the checkpoint's limit, or {DEFAULT_MAX_NEW_TOKENS})"
    )
    add_argument("--max-new-tokens", type=int, metavar="N", help=token_limit_help)
    add_argument("--temperature", type=float, metavar="T", help="sample, instead of greedy decoding")
    add_argument("--top-p", type=float, metavar="P", help="cumulative probability for nucleus sampling (default: 1)")
    add_argument("--top-k", type=int, metavar="K", help="sample from only the K likeliest tokens")
    add_argument("--min-p", type=float, metavar="P", help="omit tokens below this fraction of the top probability")
    add_argument("--repetition-penalty", type=float, metavar="X", help="divides the logits of all earlier tokens")
    add_argument("--presence-penalty", type=float, metavar="X", help="subtracted for a token that the reply has")
    add_argument("--frequency-penalty", type=float, metavar="X", help="subtracted for each use of a token in the reply")
    add_argument("--stop", action="append", metavar="TEXT", help="end the reply before this text; may be repeated")
    add_argument("--json-schema", metavar="JSON", help="constrain the reply to this JSON schema")
    add_argument("--seed", type=int, metavar="S", help="makes sampling repeatable")
    add_argument("--chat", action="store_true", help="take the prompt as a user's turn, and give the reply")
    add_argument("--system", metavar="TEXT", help="with --chat: the system text")

    add_argument = add_command("serve", "serve a whole model's export through OpenAI's API").add_argument
    add_argument("--host", help="default: 127.0.0.1. Any other than loopback needs --api-key or --no-auth")
    add_argument("--port", type=int, metavar="N", help="default: 8000. With 0, the system chooses")
    add_argument("--api-key", metavar="KEY", help="the bearer token that clients need (default: CSAPORT_API_KEY)")
    add_argument("--no-auth", action="store_true", help="serve anyone who can connect")
    add_argument("--model-name", metavar="NAME", help="the only model that requests may name (default: any)")
    add_argument("--max-sequences", type=int, metavar="N", help=f"replies in a step (default: {DEFAULT_MAX_SEQUENCES})")
    add_argument("--max-queue", type=int, metavar="N", help=f"further replies that wait (default: {DEFAULT_MAX_QUEUE})")
    add_argument("--prefill-tokens", type=int, metavar="N", help="prompt tokens beside decoding (default: a chunk)")
    add_argument("--prefix-cache-bytes", type=int, metavar="N", help="memory for reusing prefixes; 0 disables that")

    add_argument = add_command("verify", "check an export's numbers against a float64 reference").add_argument
    add_argument("--inputs", metavar="FILE.npy", help="check these hidden states instead of the standard scenarios")
    add_argument(
        "--text", metavar="FILE", help="for a whole model: also compare perplexity and predictions on this text"
    )
    add_argument("--plot", metavar="FILE.png", help="draw error against position, and the selected entries")

    add_argument = add_command("build", "compile an export's graphs to TensorRT engines").add_argument
    add_argument("--backend", choices=["tensorrt", "tensorrt-rtx"], help="default: the one that is installed")
    add_argument(
        "--target", metavar="smNN", help="the GPU's compute capability, such as sm89 (default: this machine's GPU)"
    )

    add_argument = add_command("bench", "time an export's prefill and decode").add_argument
    add_argument(
        "--context", dest="contexts", type=int, nargs="+", metavar="N", help="context lengths (default: several)"
    )

    add_argument = add_command("inspect", "show an export's contents, and its placement on GPUs").add_argument
    add_argument(
        "--device-memory", type=_parse_gigabytes, metavar="LIST", help="plan for GPUs with these free GB, such as 96,96"
    )
    add_argument("--max-sequences", type=int, metavar="N", help="sequences to plan for (default: the export's batch)")
    return root_parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = vars(create_parser().parse_args(arguments))
    command, as_json = options.pop("command"), options.pop("json", False)
    log, handler = logging.getLogger("csaport"), logging.StreamHandler()
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)  # SIGTERM cleans up like SIGINT
    try:
        return _run_command(command, options, as_json)
    except KeyboardInterrupt:
        print("csaport: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:  # the reader, such as head, has closed the pipe
        _discard_stdout()
        return 0
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
        log.removeHandler(handler)


def _discard_stdout() -> None:
    """Redirect a closed pipe, so that flushing it at exit does not fail again."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _print_unbuffered(text: str) -> None:
    """Print and flush `text`. A character that the terminal cannot encode becomes a question mark."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "replace").decode(encoding), end="", flush=True)


def _run_command(command: str, options: dict[str, Any], as_json: bool) -> int:
    from .progress import enable_progress_bars  # slow to import

    if command == "generate" and not as_json:
        options["on_text"] = _print_unbuffered
    if options.get("prompt") == "-" and "prompt_file" not in options:
        options["prompt_file"] = options.pop("prompt")
    try:
        with enable_progress_bars(logging.getLogger("csaport")):
            result = getattr(importlib.import_module(__package__), command)(**options)
    except BrokenPipeError:
        raise
    except (CsaportError, OSError, MemoryError, RuntimeError) as error:
        # PyTorch has no MemoryError on the CPU.
        is_out_of_memory = isinstance(error, MemoryError) or "can't allocate memory" in str(error)
        if not (is_out_of_memory or isinstance(error, CsaportError | OSError)):
            raise
        if report := getattr(error, "report", None):
            try:
                print(json.dumps(report, indent=1) if as_json else reports.format_verification(report), flush=True)
            except BrokenPipeError:  # the exit status must still report the failure
                _discard_stdout()
        print(f"csaport: error: {_OUT_OF_MEMORY_MESSAGE if is_out_of_memory else error}", file=sys.stderr)
        return getattr(error, "exit_status", 2)
    if command == "serve":
        return 0
    if command == "export":
        output_directory = os.fsencode(options["out"]).decode(errors="replace")
        print(f"{reports.format_verification(result.verification)}\nExported to {output_directory}", flush=True)
        return 0
    if command == "generate" and not as_json:
        print(flush=True)
        print(reports.format_generation(result), file=sys.stderr)
        return 0
    formatters: dict[str, Callable[[Any], str]] = {
        "verify": reports.format_verification,
        "build": reports.format_build,
        "bench": reports.format_benchmark,
        "inspect": functools.partial(format_inspection, show_layers="layers" in options),
    }
    print(json.dumps(result, indent=1) if as_json else formatters[command](result), flush=True)
    return 0
