"""What the device reaches at best, and a step's time as a share of that."""

from typing import NamedTuple

import torch

from benchmarks.gpu.models import Model
from benchmarks.gpu.setting import Setting
from warmstate.kernels.checks.cases import median_seconds
from warmstate.runtime.models.spec import Dims

BYTES_PER_WEIGHT = {"bf16": 2, "fp8": 1 + 4 / 128, "int4": 0.5 + 2 / 128}


class Limits(NamedTuple):
    """What the device reaches on a large copy or sum, on a large product, and on a copy from pinned host memory."""

    bytes_per_second: float
    flops: float
    link_bytes_per_second: float

    @staticmethod
    def measure(setting: Setting) -> "Limits":
        device = torch.device(setting.device)
        side = 256 if setting.is_rehearsal else 8192
        source, target = torch.ones(2, 4 * side * side, device=device)
        read, copy = (median_seconds(run, device) for run in (source.sum, lambda: target.copy_(source)))
        matrix = torch.randn(side, side, device=device).bfloat16()
        on_host = torch.zeros(matrix.shape, dtype=matrix.dtype, pin_memory=not setting.is_rehearsal)
        limits = Limits(
            source.nbytes / min(read, copy / 2),
            2 * side**3 / median_seconds(lambda: matrix @ matrix, device),
            on_host.nbytes / median_seconds(lambda: matrix.copy_(on_host), device),
        )
        setting.report(
            gigabytes_a_second=round(limits.bytes_per_second / 1e9),
            teraflops=round(limits.flops / 1e12, 2),
            link_gigabytes_a_second=round(limits.link_bytes_per_second / 1e9),
        )
        return limits

    def of_step(self, model: Model, seconds: float, contexts: list[int], new: int) -> dict[str, object]:
        """The cells of a step that adds `new` tokens to each of these contexts."""
        dims, tokens = model.spec().dims, new * len(contexts)
        return {
            "ms": milliseconds(seconds),
            "tokens_a_second": round(tokens / seconds),
            "of_bandwidth": f"{_step_bytes(model, dims, contexts, tokens) / self.bytes_per_second / seconds:.0%}",
            "of_flops": f"{_step_flops(dims, contexts, new) / self.flops / seconds:.0%}",
        }

    def of_transfer(self, num_bytes: int, seconds: float) -> dict[str, object]:
        """The cells of a copy to or from the device."""
        return {
            "megabytes": round(num_bytes / 1e6, 1),
            "ms": milliseconds(seconds),
            "gigabytes_a_second": round(num_bytes / seconds / 1e9, 2),
            "of_link": f"{num_bytes / seconds / self.link_bytes_per_second:.0%}",
        }


def milliseconds(seconds: float) -> float:
    return round(1000 * seconds, 2)


def _step_bytes(model: Model, dims: Dims, contexts: list[int], tokens: int) -> float:
    """Counts what a step must move: weights and KV once, and each state both ways. Tokens choose experts at random."""
    active, total = dims.body_parameters(active=True), dims.body_parameters(active=False)
    unchosen = 1 - model.config.get("num_experts_per_tok", 1) / model.config.get("num_experts", 1)
    weights = total - (total - active) * unchosen ** (tokens - 1)
    read = sum(dims.kv_tokens_read(context, tokens // len(contexts)) for context in contexts)
    cache = 2 * len(contexts) * dims.state_bytes(2) + read * dims.kv_bytes_per_token(2)
    return float(weights * BYTES_PER_WEIGHT[model.stored] + 2 * dims.vocab * dims.hidden + cache)


def _step_flops(dims: Dims, contexts: list[int], new: int) -> float:
    attention = sum(new * dims.attention_flops(context + new // 2) for context in contexts)
    return 2 * len(contexts) * (new * dims.body_parameters(active=True) + dims.vocab * dims.hidden) + attention
