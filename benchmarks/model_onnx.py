"""model.onnx in stock ONNX Runtime with I/O binding, against `Model` on the same export."""

import numpy as np
import onnxruntime as ort

from .common import CHUNK_SIZE, THREAD_COUNT, BenchmarkCase, log_progress, print_table, time_interleaved
from .models import CONTEXTS, FLASH, STEP_SHAPES, ExportedModel, export_model, format_column_headers
from .whole_export import register_preset

VARIANTS = {"fp32": {}, "`--weights int8`": {"weights": "int8"}}


class BoundModel:
    """Caches are written in place. The other state alternates between two buffers."""

    def __init__(self, export_directory, manifest):
        options = ort.SessionOptions()
        options.intra_op_num_threads = THREAD_COUNT
        self._session = ort.InferenceSession(export_directory / "model.onnx", options, ["CPUExecutionProvider"])
        self._binding, self._rng = self._session.io_binding(), np.random.default_rng(0)
        self._decoder, self._buffers = manifest.decoder, {}
        for state in self._decoder.model.state:
            current = np.zeros(manifest.buffers[state.buffer].shape, np.float32)
            self._buffers[state.name] = [current, current if state.stride else current.copy()]

    def restore(self, snapshot):
        self._position = snapshot.positions[0]
        for state in self._decoder.model.state:
            rows = snapshot.rows[0][state.buffer]
            self._buffers[state.name][0].reshape(-1)[: rows.size] = rows.reshape(-1)

    def run(self, token_count):
        token_ids = self._rng.integers(self._decoder.vocabulary, size=(1, token_count))
        step = {"input_ids": token_ids, "positions": np.array([self._position]), "lengths": np.array([token_count])}
        for name, values in step.items():
            self._binding.bind_cpu_input(name, values)
        self._binding.bind_output("logits")
        for name, pair in self._buffers.items():
            self._binding.bind_cpu_input(name, pair[0])
            self._binding.bind_output(f"next_{name}", "cpu", 0, np.float32, pair[1].shape, pair[1].ctypes.data)
            pair.reverse()
        self._session.run_with_iobinding(self._binding)
        self._position += token_count

    def create_case(self, snapshot, token_count, call_count):
        return BenchmarkCase(lambda: self.run(token_count), lambda: self.restore(snapshot), call_count)


def measure_export(export_directory):
    """Return the milliseconds of `Model` and of model.onnx, for each step and context."""
    model = ExportedModel(export_directory)
    bound_model, cells = BoundModel(export_directory, model.manifest), []
    for token_count, call_count in STEP_SHAPES.values():
        for context in CONTEXTS:
            cases = {
                "Model": model.create_case(context, token_count, call_count),
                "model.onnx": bound_model.create_case(model.create_snapshot(context), token_count, call_count),
            }
            cells.append(time_interleaved(cases, 3 if token_count == CHUNK_SIZE else 9))
            log_progress(f"{token_count} at {context}: {cells[-1]}")
    return cells


def run(tmp_path):
    source, rows = register_preset("flash-two-layers", FLASH), []
    for variant, options in VARIANTS.items():
        cells = measure_export(export_model(source, tmp_path / "out", **options))
        rows += [[f"{variant}, {name}", *(cell[name] for cell in cells)] for name in ("Model", "model.onnx")]
        rows.append(["**model.onnx's speed over `Model`'s**", *(f"{x['Model'] / x['model.onnx']:.2f}" for x in cells)])
    print_table("model.onnx on two Flash layers", ["ms", *format_column_headers()], rows)
