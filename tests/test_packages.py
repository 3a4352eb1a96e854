"""The manually maintained package and dependency lists of the full and slim distributions."""

import tomllib

import pytest
from packaging.requirements import Requirement

from .helpers import ROOT

FULL_PYPROJECT, SLIM_PYPROJECT = (
    tomllib.loads((ROOT / directory / "pyproject.toml").read_text()) for directory in (".", "runtime")
)


def test_each_distribution_lists_all_its_packages():
    init_files = (
        path for root_package in ("graphs", "export", "runtime") for path in (ROOT / root_package).rglob("__init__.py")
    )
    packages = {".".join(("csaport", *path.parent.relative_to(ROOT).parts)) for path in init_files}
    packages = {name for name in packages if ".build." not in name}
    assert set(FULL_PYPROJECT["tool"]["setuptools"]["packages"]) == packages
    assert set(SLIM_PYPROJECT["tool"]["setuptools"]["packages"]) == {
        name for name in packages if name.startswith("csaport.runtime")
    }


def test_slim_distribution_has_the_same_version_and_requirements():
    assert all(
        SLIM_PYPROJECT["project"][key] == FULL_PYPROJECT["project"][key] for key in ("version", "requires-python")
    )
    assert set(SLIM_PYPROJECT["project"]["dependencies"]) - set(FULL_PYPROJECT["project"]["dependencies"]) == {
        "onnxruntime>=1.24"
    }


@pytest.mark.parametrize(
    ("system", "machine", "package"),
    [
        ("linux", "x86_64", "onnxruntime-gpu"),
        ("win32", "AMD64", "onnxruntime-gpu"),
        ("linux", "aarch64", "onnxruntime"),
        ("darwin", "arm64", "onnxruntime"),
    ],
)
def test_each_platform_requires_one_onnx_runtime_package(system, machine, package):
    requirements = (
        Requirement(line) for line in FULL_PYPROJECT["project"]["dependencies"] if line.startswith("onnxruntime")
    )
    assert [
        requirement.name
        for requirement in requirements
        if requirement.marker.evaluate({"sys_platform": system, "platform_machine": machine})
    ] == [package]
