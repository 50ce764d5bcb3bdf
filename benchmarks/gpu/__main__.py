"""Checks and times the CUDA path, from a bare checkout, within ten minutes.

    PYTHONPATH=src python -m benchmarks.gpu --out DIR
    PYTHONPATH=src python -m benchmarks.gpu --out DIR --rehearse    # the same stages on tiny shapes, with no GPU

It needs no install, no Ray and no network. Each stage has a process, a time limit, a log and a file of results.
"""

import argparse
import contextlib
import importlib
import json
import os
import signal
import subprocess
import sys
import time
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from benchmarks.tables import format_table

TOTAL_SECONDS = 580


class Stage(NamedTuple):
    function: str  # in this package
    seconds: float


STAGES = {
    "compile": Stage("kernels.compile_all", 120),
    "kernels": Stage("kernels.compare_all", 90),
    "agreement": Stage("agreement.compare_paths", 120),
    "synchronisations": Stage("waits.count", 60),
    "tensor-parallel": Stage("tensor_parallel.compare", 90),
    "speed-dense": Stage("speed.dense", 120),
    "speed-moe": Stage("speed.moe", 180),
    "transformers": Stage("speed.transformers", 90),
}


def run_here(name: str, out: Path, rehearse: bool) -> None:
    from benchmarks.gpu.setting import Setting

    module, function = STAGES[name].function.split(".")
    setting = Setting(out / f"{name}.jsonl", rehearse)
    getattr(importlib.import_module(f"benchmarks.gpu.{module}"), function)(setting)


def run_apart(name: str, out: Path, rehearse: bool, seconds: float) -> str:
    """Runs a stage in a process of its own, and says how it ended."""
    command = [sys.executable, "-u", "-m", "benchmarks.gpu", "--out", str(out), "--in-process", name]
    if rehearse:
        command.append("--rehearse")
    (out / f"{name}.jsonl").write_text("")
    with (out / f"{name}.log").open("w") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, process_group=0)
    try:
        status = process.wait(seconds)
    except subprocess.TimeoutExpired:
        return f"FAILED: not done in {seconds:.0f} s"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    if status or any(row.get("passed") is False for row in results(out, name)):
        return "FAILED"
    return "passed"


def results(out: Path, name: str) -> list[dict[str, object]]:
    return [json.loads(line) for line in (out / f"{name}.jsonl").read_text().splitlines()]


def section(out: Path, name: str, verdict: str, seconds: float) -> str:
    tables = [format_table(keys, map(dict.values, rows)) for keys, rows in groupby(results(out, name), list)]
    if verdict != "passed":
        log = (out / f"{name}.log").read_text(errors="replace")
        tables.append(f"The end of {name}.log:\n\n```\n{log[-4000:]}\n```\n")
    return "\n".join([f"## {name}: {verdict} ({seconds:.0f} s)\n", *tables, ""])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=list(STAGES))
    parser.add_argument("--in-process", choices=STAGES, help="run one stage here, with no time limit")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    if args.in_process:
        run_here(args.in_process, args.out, args.rehearse)
        return

    from benchmarks.gpu.setting import describe_machine

    deadline, verdicts = time.monotonic() + TOTAL_SECONDS, []
    with (args.out / "summary.md").open("w") as summary:

        def say(text: str) -> None:
            for file in (summary, sys.stdout):
                print(text, file=file, flush=True)

        say(f"# {describe_machine(args.rehearse)}\n")
        for name in args.stages:
            started = time.monotonic()
            seconds = max(0, min(STAGES[name].seconds, deadline - started))
            verdicts.append(run_apart(name, args.out, args.rehearse, seconds))
            say(section(args.out, name, verdicts[-1], time.monotonic() - started))
    sys.exit(any(verdict != "passed" for verdict in verdicts))


if __name__ == "__main__":
    main()
