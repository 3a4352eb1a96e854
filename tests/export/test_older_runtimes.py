"""Opset 18, and a second runtime. .ci/run also runs an export on ONNX Runtime 1.24."""

import functools
import sys

import onnx
import pytest

from csaport.export import verify
from csaport.export.verification import verifier
from csaport.runtime import InputError, ProviderError, Session
from csaport.runtime.backends import ort_library
from csaport.runtime.backends.base import Backend

from ..helpers import assert_close, copy_directory, run_failing_command, run_in_chunks, sample_normal

OPTIONS = [
    {"batch_size": 3},
    {"form": "mask", "layers": 1},
    {"rounding": "deepseek", "layers": 1},
    {"weights": "int8", "layers": 1},
    {"weights": "int8", "dtype": "fp16", "layers": 1},
    {"dtype": "bf16", "layers": 1},
]


@pytest.mark.parametrize(("source", "options"), [*(("tiny", x) for x in OPTIONS), ("csa_core", {})], ids=str)
@pytest.mark.slow
def test_opset_18_passes_verification_and_uses_only_opset_18_operators(create_export, source, options):
    for path in create_export(source, opset=18, **options).rglob("*.onnx"):
        model = onnx.load(path, load_external_data=False)
        assert (model.ir_version, [(x.domain, x.version) for x in model.opset_import]) == (9, [("", 18)])
        assert all(onnx.defs.get_schema(node.op_type, 18) for node in model.graph.node)


def test_state_is_portable_between_opsets(create_export):
    session_24, session_18, x = (
        Session(create_export(), 1),
        Session(create_export(opset=18, layers=1)),
        sample_normal(1, 300, 128),
    )
    session_24.run(x[:, :150])
    session_18.restore(session_24.snapshot())
    assert_close(run_in_chunks(session_18, [1, 149], x=x[:, 150:]), session_24.run(x[:, 150:]))


def test_weights_unsupported_by_opset_18_are_rejected(sources, tmp_path, capsys):
    message = run_failing_command(capsys, "export", sources["latent"], tmp_path / "out", "--opset", 18)
    assert "--opset 18 cannot express the ternary matrix wq" in message and not (tmp_path / "out").exists()


def test_old_onnx_runtime_error_suggests_opset_18(create_export, monkeypatch):
    opset_18_export, opset_24_export = create_export(opset=18, layers=1), create_export()
    monkeypatch.setattr(ort_library.ort, "__version__", "1.24.4")
    with pytest.raises(ProviderError, match=r"too old .* or export with --opset 18"):
        Session(opset_24_export, 1)
    assert Session(opset_18_export).run(sample_normal(1, 3, 128)).any()


def test_unsupported_opset_is_rejected(create_export):
    with pytest.raises(InputError, match="--opset must be one of 24, 18"):
        create_export(opset=17)


@functools.cache
def get_openvino_core():
    """Return the process-wide `Core`. Each instance installs a signal stack on its thread, and freeing two in creation
    order leaves an unmapped stack installed: a later signal then overwrites any memory since mapped at that address."""
    sys.modules["openvino_telemetry"] = None  # importing openvino would otherwise send telemetry to Intel
    import openvino

    return openvino.Core()


class OpenVinoBackend(Backend):
    """Run each ONNX file unmodified. OpenVINO shares no kernel with ONNX Runtime, and downcasts int64 to int32."""

    method = "OpenVINO"

    def load(self, stage, graph):
        config = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1, "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}
        model = get_openvino_core().compile_model(self.stages[stage].export_directory / graph.path, "CPU", config)

        def run(buffers):
            results = model({x.name: buffers[x.name] for x in graph.inputs})
            for value in graph.outputs:
                buffers[value.name][...] = results[value.name]

        return run


@pytest.mark.parametrize(
    ("source", "options"),
    [
        *(("tiny", {"opset": opset, "batch_size": 2}) for opset in (24, 18)),
        *(("tiny", {"opset": opset, "layers": 2, "max_context": 2**20}) for opset in (24, 18)),
        *(("csa_core", {"opset": opset}) for opset in (24, 18)),
        ("latent", {}),
        pytest.param("v41", {"layers": 5, "max_context": 200, "chunk_size": 8}, marks=pytest.mark.exhaustive),
        ("tiny", {"whole_model": True, "max_context": 16}),
    ],
    ids=str,
)
@pytest.mark.slow
def test_openvino_passes_verification(create_export, monkeypatch, tmp_path, source, options):
    directory = copy_directory(create_export(source, tune="gpu", verify=False, **options), tmp_path)
    monkeypatch.setattr(verifier, "open_backend", lambda stages, *_: OpenVinoBackend(stages))
    report = verify(directory)
    assert report["passed"] and report["method"] == "OpenVINO"
