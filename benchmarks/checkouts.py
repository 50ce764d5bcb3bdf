"""This checkout's engine against another's, in alternating runs on the same weights.

    python -m benchmarks.checkouts OTHER_CHECKOUT [--quantization int8]

Both must have their C++ kernels built in place.
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.common import DEFAULT_SHAPE, medians, model_folder
from benchmarks.tables import print_table

# It runs under either checkout, so it uses only the exported names.
MEASURE = """
import json, random, sys, time
from warmstate import LLM, SamplingParams

llm = LLM(sys.argv[1], device="cpu", cache_memory="1GiB", max_model_len=2048, **json.loads(sys.argv[2]))

def seconds(streams, prompt, reply):
    prompts = [random.choices(range(1000, 50000), k=prompt) for _ in range(streams)]
    started = time.perf_counter()
    llm.generate(prompts, SamplingParams(max_tokens=reply, temperature=0, ignore_eos=True))
    return time.perf_counter() - started

seconds(8, 4, 2)
print(json.dumps({
    "prefill, 512 tokens": 512 / seconds(1, 512, 1),
    "decode, 1 stream": 48 / seconds(1, 1, 48),
    "decode, 8 streams": 8 * 24 / seconds(8, 1, 24),
}))
"""


def measure(checkout: Path, model: Path, quantization: str) -> dict[str, float]:
    environment = os.environ | {"PYTHONPATH": str(checkout.resolve() / "src")}
    options: dict[str, object] = {"quantization": quantization or None}
    if (checkout / "runtime/speculative.py").exists():  # random weights may repeat, which n-grams would guess
        options["speculative_config"] = {"method": "none"}
    command = [sys.executable, "-c", MEASURE, str(model), json.dumps(options)]
    output = subprocess.check_output(command, env=environment, cwd=model)
    return dict(json.loads(output.splitlines()[-1]))


def compare(other: Path, measure: Callable[[Path], dict[str, float]], num_rounds: int, unit: str) -> None:
    """Measures this checkout and another by turns, and prints the medians."""
    checkouts = {"this": Path(__file__).parents[1], "other": other}
    rounds: dict[str, list[dict[str, float]]] = {name: [] for name in checkouts}
    for number in range(num_rounds):
        for name in list(checkouts)[:: -1 if number % 2 else 1]:
            rounds[name].append(measure(checkouts[name]))
            print(name, *(f"{figure:.4g}" for figure in rounds[name][-1].values()), file=sys.stderr, flush=True)
    ours, theirs = medians(rounds["this"]), medians(rounds["other"])
    rows = [[name, f"{ours[name]:.3g}", f"{theirs[name]:.3g}", f"{ours[name] / theirs[name]:.3g}"] for name in ours]
    print_table([unit, "this checkout", str(other), "ratio"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path)
    parser.add_argument("--shape", default=DEFAULT_SHAPE)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--quantization", default="")
    args = parser.parse_args()
    one_run = partial(measure, model=model_folder(args.shape), quantization=args.quantization)
    compare(args.other, one_run, args.rounds, "tokens/s")


if __name__ == "__main__":
    main()
