"""Runs an ONNX Runtime session on the runtime's own tensors, weights included."""

import weakref
from collections.abc import Callable, Mapping

import onnx

from ..errors import ProviderError
from .gpu.tensors import DeviceTensor, Tensor
from .ort_library import ort


def weights_to_inputs(
    graph: onnx.GraphProto, is_selected: Callable[[onnx.TensorProto], bool]
) -> list[onnx.TensorProto]:
    """Turn the selected external initializers into inputs, so that many graphs can read one copy. Return them."""
    weights = [x for x in graph.initializer if x.data_location == x.EXTERNAL and is_selected(x)]
    for tensor in weights:
        graph.input.append(onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
        graph.initializer.remove(tensor)
    return weights


class BoundSession:
    """`fixed_inputs` are bound once. `output_names` maps each output port to the session's name for it.

    A port stays bound while it is called with the same tensor object, unless `always_rebind` is set: a provider with
    its own memory copies an input when it is bound. `int4_shapes` has the inputs that are given as packed bytes.
    """

    def __init__(
        self,
        session: ort.InferenceSession,
        fixed_inputs: Mapping[str, Tensor],
        output_names: Mapping[str, str] | None = None,
        *,
        always_rebind: bool = False,
        run_options: ort.RunOptions | None = None,
        int4_shapes: Mapping[str, tuple[int, ...]] | None = None,
    ) -> None:
        self._session, self._fixed_inputs, self._always_rebind = session, fixed_inputs, always_rebind
        self._binding, self._run_options, self._int4_shapes = session.io_binding(), run_options, int4_shapes or {}
        self._output_names = output_names or {output.name: output.name for output in session.get_outputs()}
        self._bound_tensors: dict[str, weakref.ref[Tensor]] = {}
        for name, tensor in fixed_inputs.items():
            self._bind(name, tensor)

    def __call__(self, tensors: Mapping[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            if self._always_rebind or (bound := self._bound_tensors.get(name)) is None or bound() is not tensor:
                self._bind(name, tensor)
        try:
            self._session.run_with_iobinding(self._binding, self._run_options)
        except RuntimeError as error:
            raise ProviderError(f"ONNX Runtime failed in a step: {error}") from None

    def _bind(self, name: str, tensor: Tensor) -> None:
        self._bound_tensors.pop(name, None)  # after an interruption, the binding is unknown
        if isinstance(tensor, DeviceTensor):
            device, pointer = ("cuda", tensor.gpu.index), tensor.pointer
        else:
            device, pointer = ("cpu", 0), tensor.ctypes.data
        element_type, shape = onnx.helper.np_dtype_to_tensor_dtype(tensor.dtype), tensor.shape
        if name in self._int4_shapes:
            element_type, shape = onnx.TensorProto.INT4, self._int4_shapes[name]
        bind = self._binding.bind_output if name in self._output_names else self._binding.bind_input
        bind(self._output_names.get(name, name), *device, element_type, shape, pointer)
        self._bound_tensors[name] = weakref.ref(tensor)
