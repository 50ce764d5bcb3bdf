"""Writes synthetic Mooncake-format traces, so that policies are judged on more than one kind of traffic.

python -m benchmarks.traces documents documents.jsonl
"""

import argparse
import itertools
import json
import random
from collections.abc import Iterator
from pathlib import Path

BLOCK = 512
SECONDS = 3600
_ids = itertools.count()

Arrival = tuple[float, list[int]]  # seconds, and the prompt's whole blocks


def fresh(blocks: float) -> list[int]:
    return [next(_ids) for _ in range(int(blocks))]


def documents(rng: random.Random) -> Iterator[Arrival]:
    """Long documents, each asked a heavy-tailed number of separate questions over some minutes."""
    for _ in range(2500):
        at, document = rng.uniform(0, SECONDS), fresh(min(rng.lognormvariate(3.2, 0.7), 200))
        for _ in range(min(int(rng.paretovariate(1.0)), 60)):
            yield at, document + fresh(rng.choice((0, 0, 1, 2, 4)))
            at += rng.expovariate(1 / 45)


def agents(rng: random.Random) -> Iterator[Arrival]:
    """A few long system prompts, and tool loops that grow quickly and sometimes back up."""
    systems = [fresh(rng.uniform(6, 24)) for _ in range(12)]
    for _ in range(700):
        at, turns = rng.uniform(0, SECONDS), [rng.choice(systems) + fresh(rng.uniform(1, 6))]
        for _ in range(min(int(rng.expovariate(1 / 12)), 60) + 1):
            yield at, turns[-1]
            at += rng.lognormvariate(2.5, 1.2)
            turns.append((rng.choice(turns) if rng.random() < 0.08 else turns[-1]) + fresh(rng.expovariate(1 / 3)))


def main() -> None:
    kinds = {"documents": documents, "agents": agents}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=kinds)
    parser.add_argument("out", type=Path)
    args, rng = parser.parse_args(), random.Random(0)
    with args.out.open("w") as file:
        for at, blocks in sorted(kinds[args.kind](rng)):
            lengths = {
                "input_length": BLOCK * len(blocks) + rng.randrange(1, BLOCK),
                "output_length": rng.randrange(20, 500),
            }
            print(json.dumps({"timestamp": int(1000 * at), **lengths, "hash_ids": blocks + fresh(1)}), file=file)


if __name__ == "__main__":
    main()
