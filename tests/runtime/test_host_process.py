"""The runtime embedded in a host application's process."""

import os
import subprocess
import sys
import textwrap

import pytest

from csaport.runtime import ProviderError, Session
from csaport.runtime.backends.ort_library import ort

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="requires fork or /proc")


def run_script(script, *arguments, **overrides):
    preamble = "import os, sys\nimport numpy as np\nx = np.ones((1, 140, 128))\n"
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"} | overrides
    command_line = [sys.executable, "-c", preamble + textwrap.dedent(script), *arguments]
    return subprocess.check_output(command_line, env=environment, text=True, timeout=60).split()


def test_telemetry_is_disabled_unless_the_user_sets_the_variable():
    """The script exits just before importing ONNX Runtime, so neither case sends telemetry."""
    script = """
        class ImportHook:
            def find_spec(name, *_):
                if name == "onnxruntime":
                    print(os.environ.get("ORT_DISABLE_TELEMETRY"))
                    sys.exit()
        sys.meta_path.insert(0, ImportHook)
        import csaport.export.timing.roofline
    """
    assert run_script(script) == ["1"]
    assert run_script(script, ORT_DISABLE_TELEMETRY="0") == ["0"]


@linux_only
def test_the_default_thread_count_respects_cpu_affinity(create_export):
    script = """
        mask = {min(os.sched_getaffinity(0))}
        os.sched_setaffinity(0, mask)
        from csaport.runtime import Session
        initial_threads = set(os.listdir("/proc/self/task"))
        session = Session(sys.argv[1], 1)
        session.run(x)
        print(len(set(os.listdir("/proc/self/task")) - initial_threads))
    """
    assert run_script(script, create_export()) == ["0"]


@linux_only
@pytest.mark.parametrize("options", [{}, {"weights": "int8"}], ids=str)
def test_a_forked_child_can_free_or_use_a_session(create_export, options):
    script = """
        import gc
        from csaport.runtime import Session
        session = Session(sys.argv[1], 1, threads=2)
        session.run(x)
        state = session.snapshot()
        expected = session.run(x)
        session.restore(state)
        for use_session in (False, True):
            if not (child_pid := os.fork()):
                matches = not use_session or np.array_equal(session.run(x), expected)
                del session
                gc.collect()
                sys.exit(0 if matches else 3)
            print(os.waitpid(child_pid, 0)[1], flush=True)
        print(np.array_equal(session.run(x), expected))
    """
    assert run_script(script, create_export(**options)) == ["0", "0", "True"]


def test_host_application_sessions_and_the_global_thread_pool_coexist_with_the_runtime(create_export):
    script = """
        from csaport.runtime import Session
        import onnxruntime as ort
        if sys.argv[2] == "pool":
            ort.set_global_thread_pool_sizes(2, 1)
        print(Session(sys.argv[1], 1, threads=2).run(x).shape[1])
        if sys.argv[2] == "own":
            ort.InferenceSession(f"{sys.argv[1]}/layer_0/decode.onnx", providers=["CPUExecutionProvider"])
    """
    assert run_script(script, create_export(), "own") == run_script(script, create_export(), "pool") == ["140"]


def test_an_unsupported_onnxruntime_version_is_reported(create_export, monkeypatch):
    export_directory = create_export()
    monkeypatch.setattr(ort, "__version__", "1.24.4")
    with pytest.raises(ProviderError, match=r"ONNX Runtime 1\.24\.4 is too old"):
        Session(export_directory, 1)
