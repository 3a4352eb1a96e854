"""Runs model.onnx in an unmodified ONNX Runtime session on CUDA, under its CUDA graph option."""

import numpy as np
import onnx
import onnxruntime as ort

from csaport.runtime import DeviceTensor
from csaport.runtime.backends.binding import BoundSession
from csaport.runtime.backends.gpu.device import Device


def open_stock_decode_step(directory, batch_size=1, context=2048, options=None):
    """Return a function that runs one decode step, with every input and output bound on the GPU."""
    options = options or ort.SessionOptions()
    options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
    providers = [("CUDAExecutionProvider", {"enable_cuda_graph": "1"})]
    session, gpu = ort.InferenceSession(directory / "model.onnx", options, providers), Device("cuda")
    graph, tensors = onnx.load(directory / "model.onnx", load_external_data=False).graph, {}
    for value in (*graph.input, *graph.output):
        tensor_type, sizes = value.type.tensor_type, {"batch": batch_size, "tokens": 1}
        shape = [
            dim.dim_value or sizes.get(dim.dim_param) or context // int(dim.dim_param.removeprefix("cache_rows_"))
            for dim in tensor_type.shape.dim
        ]
        dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(tensor_type.elem_type))
        is_cache_output = len(shape) == 4 and value.name.startswith("next_")
        tensors[value.name] = (
            tensors[value.name[5:]] if is_cache_output else DeviceTensor.zeros(gpu, tuple(shape), dtype)
        )
    gpu.synchronize_stream()
    bound_session = BoundSession(session, tensors)
    return lambda: bound_session({})
