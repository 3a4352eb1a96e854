"""Build the stub, and run each check_*.py file in a subprocess that preloads the stub instead of CUDA."""

import os
import subprocess
import sys

import pytest

from ..helpers import ROOT
from . import build

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not build.PROVIDER.exists(), reason="the stub requires onnxruntime-gpu on Linux"),
]


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    return os.environ | build.build(tmp_path_factory.mktemp("stub"))


def run_python(environment, *arguments):
    return subprocess.run([sys.executable, *arguments], env=environment, cwd=ROOT, capture_output=True, text=True)


def run_checks(environment, tmp_path, file_name, marker_expression):
    arguments = f"tests/cuda_stub/{file_name}", "-m", marker_expression, "--basetemp", tmp_path, "-pno:cacheprovider"
    result = run_python(environment, "-m", "pytest", *arguments)
    assert result.returncode == 0 and " skipped" not in result.stdout, result.stdout + result.stderr


@pytest.mark.parametrize(
    ("file_name", "variables"),
    [
        ("check_provider.py", {"CSAPORT_GPU_KERNELS": "0"}),
        ("check_engines.py", {"CSAPORT_GPU_KERNELS": "0"}),
        ("check_tensors.py", {}),
        pytest.param("check_launches.py", {}, marks=pytest.mark.kernels),
        pytest.param("check_kernels.py", {"TRITON_INTERPRET": "1"}, marks=pytest.mark.kernels),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_checks(environment, tmp_path, file_name, variables):
    run_checks(environment | variables, tmp_path, file_name, "not exhaustive")


@pytest.mark.kernels
@pytest.mark.exhaustive
def test_exhaustive_kernel_checks(environment, tmp_path):
    run_checks(environment | {"TRITON_INTERPRET": "1"}, tmp_path, "check_kernels.py", "exhaustive")


def test_missing_cudnn_is_reported_when_the_session_opens(environment, create_export):
    libraries = [path for path in environment["LD_PRELOAD"].split() if not path.endswith(build.CUDNN)]
    hide_site_packages = "import site; site.getsitepackages = list; "  # PyTorch's CUDA build installs cuDNN
    probe_script = hide_site_packages + "import cuda.pathfinder as p; p.load_nvidia_dynamic_lib('cudnn')"
    if not run_python(os.environ, "-c", probe_script).returncode:
        pytest.skip("cuDNN is installed outside site-packages")
    session_script = (
        hide_site_packages + "import sys; from csaport.runtime import Session; Session(sys.argv[1], 0, 'cuda')"
    )
    result = run_python(
        environment | {"LD_PRELOAD": " ".join(libraries)}, "-c", session_script, create_export(tune="gpu")
    )
    assert "ProviderError: cuDNN 9 is missing" in result.stderr


def test_the_fake_tensorrt_api_is_a_subset_of_tensorrt_rtx(environment):
    pytest.importorskip("tensorrt_rtx", reason="TensorRT-RTX is not installed")
    script = (
        "from tests.cuda_stub.engines import CLASSES, CONSTANTS\n"
        "for name, x in ({x.__name__: x for x in CLASSES} | CONSTANTS).items():\n"
        "    print(*(f'{name}.{member}' for member in vars(x) if member[0] != '_'))"
    )
    names = run_python(environment, "-c", script).stdout.split()
    api = sys.modules["tensorrt_rtx"]
    assert len(names) > 20 and not [x for x in names if not hasattr(getattr(api, x.split(".")[0]), x.split(".")[1])]
