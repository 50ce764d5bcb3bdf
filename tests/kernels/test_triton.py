"""The CUDA path, as far as it can be checked without a GPU. Each part changes Triton for its whole process."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")


def run_apart(file, *flags, **environment):
    command = [sys.executable, "-m", "pytest", "-q", "-x", Path(__file__).with_name(file), *flags]
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-6000:]


def test_under_the_interpreter():
    run_apart("interpreted.py", TRITON_INTERPRET="1")


def test_through_the_compiler_on_a_stub_driver():
    """`make test-cuda` has the other models and GPUs."""
    run_apart("stubbed.py", "-k", "35b-a3b-fp8 or counts", CAPABILITY="90")
