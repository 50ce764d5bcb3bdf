"""Drafts on against drafts off, over HTTP, on servers that take turns.

python -m benchmarks.drafts head MODEL [--quantization int8]   # a folder or a GGUF file with an MTP head
python -m benchmarks.drafts ngram
"""

import argparse
import contextlib
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

from safetensors.torch import load_file, save_file

from benchmarks.child_server import COMPLETIONS_ROUTE, NO_DRAFTS, ChildServer, Measure, complete, together
from benchmarks.common import WORK, token_ids
from benchmarks.speeds import WARM_UP
from benchmarks.tables import by_turns, medians, paired_ratio, print_table
from warmstate.api.cli.client import CHAT_ROUTE, Client

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
OFF = shlex.split(NO_DRAFTS)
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

TURNS = 5  # in a round: single turns on a shared host differ by more than the few percent that matter here


def reply_speed(client: Client, body: dict[str, object]) -> float:
    route = CHAT_ROUTE if "messages" in body else COMPLETIONS_ROUTE
    return client.stream(body | {"max_tokens": 150, "ignore_eos": True}, route=route).tokens_per_second


HEAD_SPEEDS: list[Measure] = [
    lambda client: {"prefill, 512 tokens": 512 / complete(client, token_ids(512), 1).first_token_seconds},
    lambda client: {"decode, 1 stream": complete(client, token_ids(8), 128).tokens_per_second},
    lambda client: {"decode, 8 streams": 8 * 64 / together(client, [token_ids(1) for _ in range(8)], 64)},
]
NGRAM_SPEEDS: list[Measure] = [
    lambda client: {"a file with an edit": reply_speed(client, {"prompt": EDIT, "temperature": 0})},
    lambda client: {"a story, at temperature 1": reply_speed(client, {"prompt": STORY, "temperature": 1, "seed": 0})},
]


def with_a_wrong_head(model: Path, folder: Path) -> Path:
    """Copies a model, with its head's input columns reversed."""
    shutil.copytree(model, folder, dirs_exist_ok=True)
    for shard in folder.glob("*.safetensors"):
        tensors = load_file(model / shard.name)
        if "mtp.fc.weight" in tensors:
            save_file(tensors | {"mtp.fc.weight": tensors["mtp.fc.weight"].flip(1)}, shard, {"format": "pt"})
    return folder


def compare(servers: dict[str, list[object]], measures: list[Measure], num_rounds: int) -> None:
    """Prints each server's speeds, and their ratio to those of the first. Each round starts the servers anew."""
    turns: dict[str, list[dict[str, float]]] = {name: [] for name in servers}
    for number in range(num_rounds):
        with contextlib.ExitStack() as stack:
            clients = {}
            for name in list(servers)[:: -1 if number % 2 else 1]:
                clients[name] = Client(stack.enter_context(ChildServer(*servers[name], "--cache-memory", "1GiB")).url)
                together(clients[name], [[1000 + stream] * 8 for stream in range(8)], WARM_UP)
            for name, figures in by_turns(clients, measures, TURNS).items():
                turns[name] += figures
                print(name, *(f"{turn[key]:.4g}" for key in figures[0] for turn in figures), file=sys.stderr)
            drafts = [clients[name].http.get("/v1/cache/stats").json()["total"]["drafts"] for name in servers]
    off, *others = turns.values()
    rows = [
        [key, f"{speed:.1f}", *(f"{medians(on)[key]:.1f} ({paired_ratio(on, off, key):.2f})" for on in others)]
        for key, speed in medians(off).items()
    ]
    accepted = [f"{counts['accepted']} of {counts['proposed']}" for counts in drafts]
    print_table(["tokens/s", *servers], [*rows, ["drafts accepted in the last round", *accepted]])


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
        return compare(servers, NGRAM_SPEEDS, args.rounds)
    if Path(args.model).is_file():
        return compare(servers, HEAD_SPEEDS, args.rounds)
    WORK.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=WORK) as scratch:
        servers["a head that is always wrong"] = [with_a_wrong_head(Path(args.model), Path(scratch)), *flags]
        return compare(servers, HEAD_SPEEDS, args.rounds)


if __name__ == "__main__":
    main()
