"""The generic back end, for any ONNX Runtime provider selected by name."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx

from ..errors import InputError, ProviderError
from ..format.stage_files import StageFiles
from ..format.stages import Graph
from .base import Backend, Executable
from .binding import BoundSession
from .ort_library import (
    MIN_VERSION_BY_OPSET,
    create_ort_session,
    create_session_options,
    get_upgrade_hint,
    ort,
    require_version,
)


class OrtBackend(Backend):
    """Tensors stay in host memory, and ONNX Runtime transfers them at every step.

    Each graph of each stage is a session, so none has its own thread pool for nodes that fall back to the CPU.
    """

    def __init__(
        self, stages: Sequence[StageFiles], config_entries: Mapping[str, str], provider: str, device: int
    ) -> None:
        super().__init__(stages)
        require_version(MIN_VERSION_BY_OPSET[24], provider)  # earlier versions do not report each node's provider
        self._config_entries, self._provider, self._device = config_entries, provider, device
        self.method = f"ONNX Runtime {ort.__version__}, {provider}"

    def load(self, stage: int, graph: Graph) -> Executable:
        files, options = self.stages[stage], create_session_options(self._config_entries, 1, self.profile_directory)
        model = files.load_onnx_model(graph)
        if any(tensor.data_location == tensor.EXTERNAL for tensor in model.graph.initializer):
            options.add_session_config_entry("session.use_external_initializer_file_buffers_directly", "1")
            data = files.weights
            options.add_external_initializers_from_files_in_memory([files.weights_name], [data], [data.size])
        session = create_provider_session(
            self._provider, graph.path, model, options, self._select_providers(options), "install its libraries"
        )
        return BoundSession(session, {}, always_rebind=True)

    def _select_providers(self, options: ort.SessionOptions) -> Any:
        """Return the session's `providers` argument, or None after adding a plugin's device to `options`."""
        provider, device_index = self._provider, self._device
        if plugin_devices := [device for device in ort.get_ep_devices() if device.ep_name == provider]:
            if device_index >= len(plugin_devices):
                raise InputError(
                    f"device={device_index} is out of range: {provider} has devices 0 to {len(plugin_devices) - 1}"
                )
            options.add_provider_for_devices([plugin_devices[device_index]], {})
            return None
        if provider not in ort.get_available_providers():
            raise ProviderError(
                f"there is no provider {provider!r}. Use cpu, cuda, tensorrt or one of "
                f"{', '.join(ort.get_available_providers())}; for any other, install the ONNX Runtime build that has "
                "it, or register its plugin with onnxruntime.register_execution_provider_library"
            )
        return [(provider, {"device_id": str(device_index)} if device_index else {})]


def create_provider_session(
    provider: str,
    model_name: str,
    model: onnx.ModelProto,
    options: ort.SessionOptions,
    providers: Any,
    remediation: str,
) -> ort.InferenceSession:
    """Create a session, or raise if `provider` fails or is assigned no node: ONNX Runtime would fall back to CPU."""
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    try:
        session = create_ort_session(model.SerializeToString(), options, providers)
    except Exception as error:  # ONNX Runtime's exceptions share no other base class
        raise ProviderError(
            f"{provider} cannot load {model_name}; {get_upgrade_hint() or remediation}. It reported: {error}"
        ) from None
    if all(assignment.ep_name != provider for assignment in session.get_provider_graph_assignment_info()):
        raise ProviderError(f"{provider} failed to initialise, or was assigned no node of {model_name}; {remediation}")
    return session
