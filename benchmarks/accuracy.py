"""Perplexity of SmolLM2-135M-Instruct on real text, in each precision.

    python -m benchmarks.accuracy

The text is the Python language reference, as every Python installation ships it for help().
"""

import math
import statistics
from pydoc_data.topics import topics

from benchmarks.tables import print_table
from warmstate import LLM, SamplingParams
from warmstate.runtime.models.weights.download import locate
from warmstate.runtime.tokenizer import Tokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PASSAGES, LENGTH = 32, 512
PRECISIONS = {"float32": {"dtype": "float32"}, "bf16": {}, "int8": {"quantization": "int8"}}


def main() -> None:
    tokenizer = Tokenizer(locate(MODEL))
    encoded = (tokenizer.encode(text, 1 << 20).ids for text in topics.values())
    passages = [ids[:LENGTH] for ids in encoded if len(ids) >= LENGTH][:PASSAGES]
    perplexity = {}
    for name, options in PRECISIONS.items():
        llm = LLM(MODEL, cache_memory="256MiB", max_model_len=LENGTH, device="cpu", **options)
        scored = llm.generate(passages, SamplingParams(max_tokens=0, prompt_logprobs=0))
        perplexity[name] = math.exp(-statistics.fmean(s.logprob for passage in scored for s in passage.prompt_logprobs))
    print(f"{len(passages)} passages of {LENGTH} tokens\n")
    rows = [(name, f"{value:.4f}", f"{value / perplexity['float32'] - 1:+.3%}") for name, value in perplexity.items()]
    print_table(["precision", "perplexity", "against float32"], rows)


if __name__ == "__main__":
    main()
