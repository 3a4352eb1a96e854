"""Runs an export. This package imports neither PyTorch nor the rest of csaport."""

import os
from typing import TYPE_CHECKING

from .errors import CheckError, CsaportError, InputError, ProviderError
from .lazy import create_lazy_getattr

if TYPE_CHECKING:
    from .backends.gpu.tensors import DeviceTensor
    from .decoder.ngram_tables import NgramTables
    from .engine.engine import Engine
    from .model import Model
    from .server.serving import serve
    from .session import Session
    from .stack import Stack
    from .state.snapshot import Snapshot
    from .text.sampling_params import SamplingParams

__all__ = [
    "CheckError",
    "CsaportError",
    "DeviceTensor",
    "Engine",
    "InputError",
    "Model",
    "NgramTables",
    "ProviderError",
    "SamplingParams",
    "Session",
    "Snapshot",
    "Stack",
    "serve",
]

# ONNX Runtime reads this on import. By default it sends telemetry, from a thread that hangs forked children.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__getattr__ = create_lazy_getattr(
    __name__,
    DeviceTensor="backends.gpu.tensors",
    Engine="engine.engine",
    Model="model",
    NgramTables="decoder.ngram_tables",
    SamplingParams="text.sampling_params",
    Session="session",
    Stack="stack",
    Snapshot="state.snapshot",
    serve="server.serving",
)
