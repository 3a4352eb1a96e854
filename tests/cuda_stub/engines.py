"""A fake TensorRT, whose engines are ONNX models that run on the CPU, on the stub's memory and in the stub's queue.

It tests csaport's API calls and device state management, not TensorRT itself.
"""

import ctypes
import enum
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace

import onnx

from ..helpers import create_stock_session
from .control import create_host_view, stub

SCRATCH_BYTES = 3 << 20
_kernel_callbacks = []  # never freed, because a captured graph may call a kernel at any later time


class ILogger:
    INTERNAL_ERROR, ERROR = range(2)


class OnnxParser:
    def __init__(self, network, logger):
        self._network = network

    def parse(self, model):
        self._network.append(model)
        return True


class ITimingCache:
    def __init__(self, content):
        self._content = content

    def serialize(self):
        return self._content + b"timed."


class IOptimizationProfile:
    def set_shape(self, name, minimum, typical, maximum):
        assert minimum <= typical <= maximum


class IBuilderConfig:
    def clear_flag(self, flag):
        pass

    def set_flag(self, flag):
        pass

    def add_optimization_profile(self, profile):
        pass

    def set_compute_capability(self, capability, index):
        return True

    def create_timing_cache(self, content):
        return ITimingCache(content)

    def set_timing_cache(self, cache, ignore_mismatch):
        return not cache._content.replace(b"timed.", b"")


class Builder:
    def __init__(self, logger):
        pass

    def create_network(self, flags):
        return []

    def create_optimization_profile(self):
        return IOptimizationProfile()

    def create_builder_config(self):
        return IBuilderConfig()

    def build_serialized_network(self, network, config):
        return network[0]


class IRuntimeCache:
    _content = b""

    def deserialize(self, content):
        self._content = content

    def serialize(self):
        return self._content + b"compiled."


class IRuntimeConfig:
    def set_execution_context_allocation_strategy(self, strategy):
        self._strategy = strategy

    def create_runtime_cache(self):
        return IRuntimeCache()

    def set_runtime_cache(self, cache):
        pass


class IExecutionContext:
    def __init__(self, engine):
        self._engine, self._addresses, self._scratch = engine, {}, None

    def set_device_memory(self, pointer, size):
        assert type(pointer) is int and size >= SCRATCH_BYTES
        self._scratch = pointer
        self._engine._runtime._scratch_pointers.add(pointer)

    def set_tensor_address(self, name, pointer):
        self._addresses[name] = pointer
        return type(pointer) is int

    def set_optimization_profile_async(self, index, stream):
        return index in (0, 1)

    def set_input_shape(self, name, shape):
        self._row_count = shape[0]
        return True

    def is_stream_capturable(self, stream):
        return True

    def execute_async_v3(self, stream):
        graph, session, addresses = self._engine._graph, self._engine._session, dict(self._addresses)
        in_place = {node.output[0] for node in graph.node if node.op_type == "TensorScatter"}
        overlapping = {x.name for x in graph.output if addresses[x.name] in (addresses[y.name] for y in graph.input)}
        assert self._scratch and overlapping == in_place

        def get_tensor_view(value):
            tensor = value.type.tensor_type
            shape = [dim.dim_value or self._row_count for dim in tensor.shape.dim]
            return create_host_view(
                addresses[value.name], shape, onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
            )

        def run_kernel():
            results = session.run(None, {value.name: get_tensor_view(value) for value in graph.input})
            for value, result in zip(graph.output, results, strict=True):
                get_tensor_view(value)[...] = result

        _kernel_callbacks.append(ctypes.CFUNCTYPE(None)(run_kernel))
        return stub.stub_queue_call(ctypes.c_void_p(stream), _kernel_callbacks[-1]) == 0


class ICudaEngine:
    device_memory_size_v2 = SCRATCH_BYTES

    def __init__(self, runtime, model):
        self._runtime, self._graph, self._session = (
            runtime,
            onnx.load_from_string(model).graph,
            create_stock_session(model),
        )
        self._names = [value.name for value in (*self._graph.input, *self._graph.output)]

    @property
    def num_io_tensors(self):
        return len(self._names)

    def get_tensor_name(self, index):
        return self._names[index]

    def create_runtime_config(self):
        return IRuntimeConfig()

    def create_execution_context(self, config_or_strategy):
        assert getattr(config_or_strategy, "_strategy", config_or_strategy) == "user managed"
        return IExecutionContext(self)


class Runtime:
    _latest = None

    def __init__(self, logger):
        Runtime._latest, self._scratch_pointers, self._load_count = self, set(), 0

    def deserialize_cuda_engine(self, model):
        self._load_count += 1
        return ICudaEngine(self, model)


CLASSES = (OnnxParser, ITimingCache, IBuilderConfig, Builder, IRuntimeCache, IRuntimeConfig)
CLASSES += (IOptimizationProfile, IExecutionContext, ICudaEngine, Runtime)
CONSTANTS = {
    "BuilderFlag": SimpleNamespace(TF32=0, REQUIRE_USER_ALLOCATION=1),
    "NetworkDefinitionCreationFlag": SimpleNamespace(STRONGLY_TYPED=0),
    "ExecutionContextAllocationStrategy": SimpleNamespace(USER_MANAGED="user managed"),
    "ComputeCapability": enum.Enum("ComputeCapability", "SM86 SM89"),
}


def create_module(name):
    fake_module = ModuleType(name)
    fake_module.__dict__.update({cls.__name__: cls for cls in (ILogger, *CLASSES)}, __version__="stand-in", **CONSTANTS)
    fake_module.__spec__ = ModuleSpec(name, None)
    return fake_module
