"""A stage's graphs and weights, read or mapped so that a session outlives its export directory."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx.external_data_helper import ExternalDataInfo

from ..errors import CorruptExportError
from .files import compute_content_digest
from .mapped import MappedFile, check_digest, require_file
from .stages import Array, Graph, Stage


class StageFiles:
    """The graphs are read into memory and the weights are mapped. Both are unverified until `verify_checksums`.

    Instances that share a `graph_cache` store identical graphs once.
    """

    def __init__(self, export_directory: Path, stage: Stage, graph_cache: dict[bytes, bytes] | None = None) -> None:
        self.export_directory, self.stage, interned = (
            export_directory,
            stage,
            {} if graph_cache is None else graph_cache,
        )
        graph_files = (
            (graph.path, require_file(export_directory, graph).read_bytes()) for graph in stage.loadable_graphs
        )
        self._graph_contents = {path: interned.setdefault(content, content) for path, content in graph_files}
        self.weights_name, self.weights = "", np.empty(0, np.uint8)
        if stage.weights:
            self._file = MappedFile(export_directory, stage.weights)
            self.weights_name, self.weights = self._file.path.name, self._file.data
            self._modification_time = self._file.get_modification_time()

    def verify_checksums(self) -> None:
        """Raise CorruptExportError if any file's digest differs from the manifest's."""
        for graph in self.stage.loadable_graphs:
            check_digest(
                self.export_directory / graph.path,
                graph.digest,
                compute_content_digest(self._graph_contents[graph.path]),
            )
        self._verify_weights_checksum()

    def check_unchanged(self) -> None:
        """Verify the weights again if their file was modified, since writes reach the mapping. Else one system call."""
        if self.stage.weights and (current_time := self._file.get_modification_time()) != self._modification_time:
            self._verify_weights_checksum()
            self._modification_time = current_time

    def _verify_weights_checksum(self) -> None:
        if weights := self.stage.weights:
            self._file.get_modification_time()  # raises if the file is truncated
            check_digest(
                self.export_directory / weights.path, weights.digest, compute_content_digest(self.weights.data)
            )
            self.release_pages()

    @contextmanager
    def open_weights_path(self) -> Iterator[Path]:
        """Yield the path of a regular file with the mapped weights, for ONNX Runtime to open. It rejects a file with
        several hard links, so such a file is copied, as is one that has been moved or deleted."""
        assert self.stage.weights
        if self._file.count_links() == 1:
            yield self._file.path.resolve()
            if not self._file.count_links():
                raise CorruptExportError(f"{self._file.path} was replaced or removed while it was being loaded")
            return
        with tempfile.TemporaryDirectory() as temporary_directory:
            (copy_path := Path(temporary_directory).resolve() / self.weights_name).write_bytes(self.weights.data)
            self.release_pages()
            yield copy_path

    def release_pages(self) -> None:
        """Drop the weights' resident pages. A page that is still in use is faulted in on its next read."""
        if self.stage.weights:
            self._file.release_pages()

    def load_onnx_model(self, graph: Graph) -> onnx.ModelProto:
        """Parse `graph`. Its weights remain external data references into the weights file."""
        try:
            model = onnx.load_model_from_string(self._graph_contents[graph.path])
        except DecodeError:
            raise CorruptExportError(
                f"{self.export_directory / graph.path} is corrupt: it is not an ONNX file"
            ) from None
        for tensor in model.graph.initializer:
            if tensor.data_location == tensor.EXTERNAL:
                self.get_weight_bytes(tensor)
        return model

    def get_weight_array(self, tensor: onnx.TensorProto) -> Array:
        """Return the values of `tensor` as a view of the mapped weights file."""
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
        return self.get_weight_bytes(tensor).view(dtype).reshape(tuple(tensor.dims))

    def get_weight_bytes(self, tensor: onnx.TensorProto) -> Array:
        external_data = ExternalDataInfo(tensor)
        data = self.weights[external_data.offset or 0 :][: external_data.length]
        if external_data.location != self.weights_name or data.size != external_data.length:
            raise CorruptExportError(f"the external data of {tensor.name} is outside the layer's {self.weights_name}")
        return data
