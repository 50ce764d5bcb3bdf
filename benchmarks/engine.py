"""Kernels and the in-process engine, beside transformers and the bandwidth limit.

    PYTHONPATH=src python -m benchmarks.engine --shape qwen3.5-9b

It is meant for a bare GPU box: it needs no install, no Ray and no network, and makes its weights
on the device.
"""

import argparse
import gc
import random
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.tables import print_table
from warmstate.cache.hashing import HashedTokens, root_hash
from warmstate.kernels.matrix import Matrix
from warmstate.kernels.reference import Kernels
from warmstate.kernels.selfcheck import check_and_repair
from warmstate.kernels.timing import DECODE, PREFILL, kernel_seconds, median_seconds
from warmstate.runtime.config import EngineConfig
from warmstate.runtime.engine import Engine
from warmstate.runtime.hub import read_spec
from warmstate.runtime.models.loader import load_model
from warmstate.runtime.models.shapes import CONFIGS
from warmstate.runtime.models.spec import Dims
from warmstate.runtime.models.weights.source import WeightSource
from warmstate.runtime.request import Request, SamplingParams
from warmstate.runtime.synthetic import SMALL, make_config
from warmstate.runtime.worker.sizing import settle
from warmstate.runtime.worker.startup import assemble, kernels_for

PROMPT, REPLY = 512, 64


class RandomWeights(WeightSource):
    def __init__(self, device: torch.device) -> None:
        self._device = device

    def __contains__(self, name: str) -> bool:
        return name != "lm_head.weight"  # so a tied model stays tied

    def has_prefix(self, prefix: str) -> bool:
        return True

    def discard(self, prefix: str) -> list[str]:
        return []

    def shape(self, name: str) -> tuple[int, ...]:
        raise NotImplementedError("random weights take whatever shape is asked for")

    def tensor(self, name: str, *shape: int) -> Tensor:
        return torch.randn(shape, device=self._device, dtype=torch.bfloat16) * shape[-1] ** -0.5

    def matrix(self, name: str, *shape: int) -> Matrix:
        return Matrix(self.tensor(name, *shape))

    def finish(self) -> None:
        pass


def bandwidth(device: torch.device) -> float:
    """Bytes a second: the better of reading a large tensor and copying it."""
    source, target = torch.ones(2, 1 << 28, device=device)
    read, copy = (median_seconds(run, device) for run in (source.sum, lambda: target.copy_(source)))
    return source.nbytes / min(read, copy / 2)


def engine_speeds(engine: Engine, streams: int, vocab: int) -> tuple[float, float]:
    """Prefill until every stream has a token, then decode until one ends. Both in tokens a second."""
    for number in range(streams):
        prompt = HashedTokens(root_hash("benchmark"), 16, random.choices(range(vocab), k=PROMPT))
        engine.scheduler.add(Request(str(number), prompt, SamplingParams(temperature=0), PROMPT))
    started, begun = time.perf_counter(), set()
    while len(begun) < streams:
        begun.update(output.request_id for output in engine.step())
    prefilled = time.perf_counter()
    tokens = sum(len(output.token_ids) for _ in range(REPLY) for output in engine.step())
    speeds = streams * PROMPT / (prefilled - started), tokens / (time.perf_counter() - prefilled)
    for request_id in begun:
        engine.scheduler.abort(request_id)
    while not engine.scheduler.is_idle:
        engine.step()
    return speeds


@torch.inference_mode()
def transformers_speeds(model: Any, streams: int, prompt: int, reply: int) -> tuple[float, float]:
    ids, cache, marks = torch.randint(model.config.vocab_size, (streams, prompt), device=model.device), None, []
    for _ in range(reply + 1):
        marks.append(time.perf_counter())
        output = model(ids, past_key_values=cache, use_cache=True, logits_to_keep=1)
        ids, cache = output.logits.argmax(-1), output.past_key_values
        ids.tolist()  # a server must see its tokens
    return streams * prompt / (marks[1] - marks[0]), streams * reply / (time.perf_counter() - marks[1])


def report_kernels(kernels: Kernels, dims: Dims) -> None:
    reference, rows = Kernels(kernels.device, kernels.dtype), []
    cases = dims.kernel_cases()
    for name, fault in check_and_repair(kernels, cases):
        pairs = [
            [1e6 * kernel_seconds(side, name, cases, batch) for side in (kernels, reference)]
            for batch in (DECODE, PREFILL)
        ]
        rows.append([name, fault or "ok", *(f"{ours:.0f} ({theirs / ours:.1f}x)" for ours, theirs in pairs)])
    print_table(["kernel", "check", "decode, µs (against the reference)", "prefill"], rows)


def decode_bytes(dims: Dims, streams: int) -> int:
    """The least that a step must read. Streams might all choose the same experts."""
    weights = 2 * (dims.body_parameters(active=True) + dims.vocab * dims.hidden)
    return weights + streams * (dims.state_bytes(2) + PROMPT * dims.kv_bytes_per_token(2))


def main() -> None:
    from transformers import AutoModelForCausalLM

    shapes = CONFIGS | {"small": SMALL}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=shapes, default="qwen3.5-9b")
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 8, 64])
    parser.add_argument("--enforce-eager", action="store_true")
    args = parser.parse_args()

    hf_config = make_config(shapes[args.shape])
    with tempfile.TemporaryDirectory() as folder:
        hf_config.save_pretrained(folder)
        spec = read_spec(Path(folder, "config.json"), args.shape)
    dims = spec.dims
    config = settle(
        EngineConfig(
            max_model_len=4096,
            max_num_seqs=max(args.streams),
            enforce_eager=args.enforce_eager,
            speculative_config={"method": "none"},
        ),
        spec,
    )
    kernels, missing = kernels_for(config)
    device, limit = kernels.device, bandwidth(kernels.device)
    where = torch.cuda.get_device_name() if device.type == "cuda" else "CPU"
    print(f"{args.shape} on {where}, {missing or kernels.name}, {limit / 1e9:.0f} GB/s\n")
    report_kernels(kernels, dims)

    engine = Engine(assemble(spec, config, load_model(spec, RandomWeights(device), kernels)), config)
    ours = [[engine_speeds(engine, streams, dims.vocab) for _ in range(2)][1] for streams in args.streams]
    del engine, kernels
    gc.collect()
    torch.cuda.empty_cache()
    with device:
        model = AutoModelForCausalLM.from_config(
            hf_config, dtype=torch.bfloat16 if device.type == "cuda" else torch.float32
        )
    rows = []
    for streams, speeds in zip(args.streams, ours, strict=True):
        theirs = [transformers_speeds(model.eval(), streams, PROMPT, 16) for _ in range(2)][1]
        share = speeds[1] / streams * decode_bytes(dims, streams) / limit
        rows.append(
            [streams, *(f"{a:.0f} ({a / b:.1f}x)" for a, b in zip(speeds, theirs, strict=True)), f"{share:.0%}"]
        )
    print_table(
        ["streams", "prefill, tokens/s (against transformers)", "decode", "decode's share of the bandwidth"], rows
    )


if __name__ == "__main__":
    main()
