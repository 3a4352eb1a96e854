"""Compiles one ONNX model to a serialised engine. TensorRT and TensorRT-RTX differ in how a target is named."""

import re
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import onnx

from ...runtime.backends.gpu.cache_file import CacheFile
from ...runtime.backends.gpu.device import Device
from ...runtime.backends.gpu.tensorrt_library import ANY_TARGET, load_tensorrt_library
from ...runtime.backends.gpu.tensorrt_matmul import Profile
from ...runtime.errors import CheckError, InputError, ProviderError


class CompiledEngine(NamedTuple):
    """`scratch_bytes` is parsed from the builder's log."""

    engine: bytes
    scratch_bytes: int | None


class Compiler:
    """`gpu` is the local GPU, or None if there is none."""

    def __init__(self, backend: str, target: str | None, gpu: Device | None) -> None:
        self._library, self._gpu, self._is_rtx = load_tensorrt_library(backend), gpu, backend == "tensorrt-rtx"
        api, local_target = self._library.api, gpu.target if gpu else None
        self.backend = backend
        self.version: str = api.__version__
        self.target = re.sub(r"[_ ]", "", (target or local_target or ANY_TARGET).lower())
        if not self._is_rtx and self.target != local_target:
            raise ProviderError(
                f"tensorrt builds only for the GPU that it runs on, which is {local_target or 'none'} on this machine. "
                "--backend tensorrt-rtx builds for a named --target with no GPU"
            )
        if self._is_rtx and self.target not in (ANY_TARGET, *(known_targets := self._library.get_supported_targets())):
            raise InputError(
                f"{backend} has no target {self.target!r}; choose from {', '.join(known_targets)}. For any other "
                "GPU, such as an H100, B200 or Orin, run pip install '.[tensorrt]' there and build with "
                "--backend tensorrt"
            )
        # TensorRT times its kernels on the GPU. TensorRT-RTX does not.
        self._timing_cache_file = (
            CacheFile(backend, self.version, gpu.name, "timings") if gpu and not self._is_rtx else None
        )

    def compile(self, model: onnx.ModelProto, name: str, profiles: Sequence[Profile] = ()) -> CompiledEngine:
        """`profiles` are the ranges of the first input's first dimension, if that is symbolic."""
        compile_model = partial(self._compile_model, model, name, profiles)
        return self._gpu.run_on_worker_thread(compile_model) if self._gpu else compile_model()

    def _compile_model(self, model: onnx.ModelProto, name: str, profiles: Sequence[Profile]) -> CompiledEngine:
        builder, scratch_sizes = self._library.api.Builder(self._library.logger), self._library.scratch_sizes
        (network, _parser), config = self.parse_network(builder, model, name), self.create_compiler_config(builder)
        for row_counts in profiles:
            profile, value = builder.create_optimization_profile(), model.graph.input[0]
            other_sizes = [dim.dim_value for dim in value.type.tensor_type.shape.dim[1:]]
            profile.set_shape(value.name, *((count, *other_sizes) for count in row_counts))
            config.add_optimization_profile(profile)
        timing_cache = self._load_timing_cache(config)
        scratch_sizes.clear()
        if (engine := builder.build_serialized_network(network, config)) is None:
            raise CheckError(f"TensorRT cannot build {name}: {self._library.pop_error_messages()}")
        if self._timing_cache_file and timing_cache is not None:
            self._timing_cache_file.write(timing_cache.serialize())
        return CompiledEngine(bytes(engine), max(scratch_sizes, default=None))

    def create_compiler_config(self, builder: Any) -> Any:
        config, api = builder.create_builder_config(), self._library.api
        config.clear_flag(api.BuilderFlag.TF32)  # float32 operations must keep full precision
        if self._is_rtx:
            config.set_flag(api.BuilderFlag.REQUIRE_USER_ALLOCATION)  # for CUDA graph capture
        if self._is_rtx and self.target != ANY_TARGET:
            config.num_compute_capabilities = 1
            if not config.set_compute_capability(getattr(api.ComputeCapability, self.target.upper()), 0):
                raise CheckError(f"cannot build for {self.target}: {self._library.pop_error_messages()}")
        return config

    def _load_timing_cache(self, config: Any) -> Any:
        """Attach the saved timing cache to `config`, or an empty one if it is corrupted or from another driver."""
        for content in (self._timing_cache_file.read(), b"") if self._timing_cache_file else ():
            timing_cache = config.create_timing_cache(content)
            if timing_cache is not None and config.set_timing_cache(timing_cache, ignore_mismatch=False):
                self._library.errors.clear()
                return timing_cache
        return None

    def parse_network(self, builder: Any, model: onnx.ModelProto, name: str) -> tuple[Any, Any]:
        """Return the network of `model`, and the parser that owns its constants."""
        api = self._library.api
        self._library.errors.clear()
        network = builder.create_network(1 << int(api.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser = api.OnnxParser(network, self._library.logger)
        if not parser.parse(model.SerializeToString()):
            errors = [parser.get_error(index) for index in range(parser.num_errors)]
            reasons = [f"node {error.node_name()} ({error.node_operator()}): {error.desc()}" for error in errors]
            raise CheckError(
                f"TensorRT cannot parse {name}: {'; '.join(reasons) or self._library.pop_error_messages()}"
            )
        return network, parser
