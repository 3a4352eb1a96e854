"""Runs check_ray.py in a subprocess, because a Ray driver installs signal handlers and threads."""

import subprocess
import sys

import pytest

from ..helpers import ROOT


@pytest.mark.slow
def test_checks(tmp_path):
    arguments = "-m", "pytest", "tests/pipeline/check_ray.py", "--basetemp", tmp_path, "-pno:cacheprovider"
    result = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0 and " skipped" not in result.stdout, result.stdout + result.stderr
