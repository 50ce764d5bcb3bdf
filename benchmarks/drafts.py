"""Drafts on against drafts off, over HTTP, in alternating rounds.

python -m benchmarks.drafts head MODEL [--quantization int8]   # a folder with an MTP head
python -m benchmarks.drafts ngram
"""

import argparse
import json
import shutil
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from safetensors.torch import load_file, save_file

from benchmarks.common import GREEDY, WORK, complete, medians, together, token_ids
from benchmarks.tables import print_table
from warmstate.api.cli.child import ChildServer
from warmstate.api.cli.client import Client

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
OFF = ["--speculative-config", json.dumps({"method": "none"})]
FILE = '''import csv
from pathlib import Path


def read_prices(path):
    """Reads a table of items and their prices."""
    with Path(path).open(newline="") as file:
        return {row["item"]: float(row["price"]) for row in csv.DictReader(file)}


def total(order, prices, discount=0.0):
    """Adds up an order, which maps items to quantities."""
    missing = sorted(set(order) - set(prices))
    if missing:
        raise KeyError(f"no price for {', '.join(missing)}")
    gross = sum(prices[item] * quantity for item, quantity in order.items())
    return round(gross * (1 - discount), 2)
'''
EDIT = f"Here is shop.py:\n\n```python\n{FILE}```\n\nThe same, with `total` renamed to `bill`:\n\n```python\nimport"
STORY = "The lighthouse keeper had not spoken to anyone for a month, and"

Measure = Callable[[Client], dict[str, float]]


def head_speeds(client: Client) -> dict[str, float]:
    prefill = statistics.median(complete(client, token_ids(512), 1).first_token_seconds for _ in range(3))
    return {
        "prefill, 512 tokens": 512 / prefill,
        "decode, 1 stream": complete(client, token_ids(8), 128).tokens_per_second,
        "decode, 8 streams": 8 * 64 / together(client, [token_ids(1) for _ in range(8)], 64),
    }


def ngram_speeds(client: Client) -> dict[str, float]:
    bodies = {
        "a file with an edit": GREEDY | {"prompt": EDIT},
        "a story, at temperature 1": {"prompt": STORY, "ignore_eos": True, "temperature": 1, "seed": 0},
    }
    return {
        name: statistics.median(client.stream(body | {"max_tokens": 150}).tokens_per_second for _ in range(3))
        for name, body in bodies.items()
    }


def with_a_wrong_head(model: Path, folder: Path) -> Path:
    """Copies a model, with its head's input columns reversed."""
    shutil.copytree(model, folder, dirs_exist_ok=True)
    for shard in folder.glob("*.safetensors"):
        tensors = load_file(model / shard.name)
        if "mtp.fc.weight" in tensors:
            save_file(tensors | {"mtp.fc.weight": tensors["mtp.fc.weight"].flip(1)}, shard, {"format": "pt"})
    return folder


def compare(servers: dict[str, list[object]], measure: Measure, num_rounds: int) -> None:
    """Prints each server's speeds, and their ratio to those of the first.

    Each round starts the servers anew, because a process keeps the luck that it had with its memory's pages.
    """
    rounds: dict[str, list[dict[str, float]]] = {name: [] for name in servers}
    accepted = {}
    for number in range(num_rounds):
        for name in list(servers)[:: -1 if number % 2 else 1]:
            with ChildServer(*servers[name], "--cache-memory", "1GiB") as server:
                client = Client(server.url)
                together(client, [[1000 + stream] * 32 for stream in range(8)], 4)
                rounds[name].append(measure(client))
                drafts = client.http.get("/v1/cache/stats").json()["total"]["drafts"]
            accepted[name] = f"{drafts['accepted']} of {drafts['proposed']}"
            print(name, *(f"{figure:.4g}" for figure in rounds[name][-1].values()), file=sys.stderr, flush=True)
    off, *others = map(medians, rounds.values())
    rows = [[key, f"{off[key]:.1f}", *(f"{on[key]:.1f} ({on[key] / off[key]:.2f})" for on in others)] for key in off]
    print_table(["tokens/s", *servers], [*rows, ["drafts accepted in the last round", *accepted.values()]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", choices=["head", "ngram"])
    parser.add_argument("model", nargs="?", default=SMOLLM)
    parser.add_argument("--quantization")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    flags = ["--quantization", args.quantization] if args.quantization else []
    servers: dict[str, list[object]] = {"drafts off": [args.model, *flags, *OFF], "drafts": [args.model, *flags]}
    if args.source == "ngram":
        return compare(servers, ngram_speeds, args.rounds)
    WORK.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=WORK) as scratch:
        servers["a head that is always wrong"] = [with_a_wrong_head(Path(args.model), Path(scratch)), *flags]
        return compare(servers, head_speeds, args.rounds)


if __name__ == "__main__":
    main()
