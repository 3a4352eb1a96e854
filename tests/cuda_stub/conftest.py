import gc
import sys

import pytest

from csaport.runtime.backends.gpu.tensorrt_library import load_tensorrt_library


@pytest.fixture(autouse=True)
def assert_no_cuda_faults(request):
    if not request.path.name.startswith("check_"):
        yield
        return
    from .control import counting

    with counting() as test_counts:
        yield
        gc.collect(0)
    assert not test_counts.faults


@pytest.fixture
def install_fake_tensorrt(monkeypatch, tmp_path):
    from . import engines

    for name in ("tensorrt", "tensorrt_rtx"):
        monkeypatch.setitem(sys.modules, name, engines.create_module(name))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    load_tensorrt_library.cache_clear()
    # A fake kernel is Python code that runs under the stub's lock. Garbage-collecting a session there would deadlock.
    gc.disable()
    yield
    gc.enable()
