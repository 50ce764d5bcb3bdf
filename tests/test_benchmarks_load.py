"""The benchmarks run too seldom for anyone to notice that a name which one imports has gone."""

import subprocess
import sys
from pathlib import Path

CHECKOUT = Path(__file__).parents[1]


def test_every_benchmark_can_be_imported():
    names = [f"benchmarks.{file.stem}" for file in CHECKOUT.glob("benchmarks/[a-z]*.py")]
    names += [f"benchmarks.{file.parent.name}.__main__" for file in CHECKOUT.glob("benchmarks/*/__main__.py")]
    code = f"import sys; sys.path.append('tests'); import {', '.join(names)}"
    result = subprocess.run([sys.executable, "-c", code], cwd=CHECKOUT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
