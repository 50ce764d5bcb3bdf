"""How much one stream slows down as its context grows. Two conversations take turns on one server, without drafts.

python -m benchmarks.long_context MODEL [--contexts 4000 32000]
"""

import argparse
import shlex

from benchmarks.child_server import NO_DRAFTS, ChildServer, complete
from benchmarks.common import token_ids
from benchmarks.speeds import REPLY
from benchmarks.tables import by_turns, medians, paired_ratio, print_table
from warmstate.api.cli.client import Client

TURNS = 7
DECODE = "decode"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--contexts", type=int, nargs="+", default=[4000, 32000])
    args = parser.parse_args()

    prompts = {context: token_ids(context) for context in args.contexts}
    with ChildServer(args.model, "--cache-memory", "2GiB", *shlex.split(NO_DRAFTS)) as child:
        client = Client(child.url)

        def decode(prompt: list[int]) -> dict[str, float]:
            prompt += token_ids(8)
            return {DECODE: complete(client, prompt, REPLY).tokens_per_second}

        turns = by_turns(prompts, [decode], TURNS)
    first = turns[args.contexts[0]]
    rows = [
        [f"{context:,}", f"{medians(own)[DECODE]:.1f}", f"{paired_ratio(own, first, DECODE):.2f}"]
        for context, own in turns.items()
    ]
    print_table(["context", "tokens/s", "ratio"], rows)


if __name__ == "__main__":
    main()
