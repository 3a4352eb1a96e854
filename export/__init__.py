"""Exports checkpoints to verified ONNX graphs and TensorRT engines."""

from typing import TYPE_CHECKING

from ..runtime.lazy import create_lazy_getattr

if TYPE_CHECKING:
    from ..runtime.server.serving import serve
    from .engines.builder import build
    from .generation import generate
    from .inspection import inspect
    from .modules import load_block, load_model
    from .pipeline import export
    from .swap.swapping import swap_attention
    from .timing.benchmark import bench
    from .verification.command import verify
    from .verification.verifier import VerificationError

__all__ = [
    "VerificationError",
    "bench",
    "build",
    "export",
    "generate",
    "inspect",
    "load_block",
    "load_model",
    "serve",
    "swap_attention",
    "verify",
]

__getattr__ = create_lazy_getattr(
    __name__,
    VerificationError="verification.verifier",
    bench="timing.benchmark",
    build="engines.builder",
    export="pipeline",
    generate="generation",
    inspect="inspection",
    load_block="modules",
    load_model="modules",
    serve=".runtime.server.serving",
    swap_attention="swap.swapping",
    verify="verification.command",
)
