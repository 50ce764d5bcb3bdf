"""Times a model in transformers."""

import time
from typing import Any

import torch


@torch.inference_mode()
def step_seconds(model: Any, rows: int, prompt: int, steps: int) -> list[float]:
    """The first step is the prefill, and the others are decodes."""
    ids, cache, seconds = torch.randint(model.config.vocab_size, (rows, prompt), device=model.device), None, []
    for _ in range(steps):
        started = time.perf_counter()
        output = model(ids, past_key_values=cache, use_cache=True, logits_to_keep=1)
        ids, cache = output.logits.argmax(-1), output.past_key_values
        ids.tolist()  # a server must see its tokens
        seconds.append(time.perf_counter() - started)
    return seconds
