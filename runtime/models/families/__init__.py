"""The models that we serve. A new family is one file with a function from its config to `Dims`, and a line here."""

from collections.abc import Callable
from typing import Any

from warmstate.runtime.models.families import (
    bailing_hybrid,
    falcon_h1,
    granite,
    kimi_linear,
    lfm2,
    lfm3,
    llama,
    nemotron_h,
    olmo_hybrid,
    qwen3,
    qwen3_5,
    qwen3_next,
    qwen4,
)
from warmstate.runtime.models.spec import Dims

FAMILIES: dict[str, Callable[[Any], Dims]] = {
    "bailing_hybrid": bailing_hybrid.describe,
    "falcon_h1": falcon_h1.describe,
    "granitemoehybrid": granite.describe,
    "kimi_linear": kimi_linear.describe,
    "lfm2": lfm2.describe,
    "lfm2_moe": lfm2.describe_moe,
    "lfm3": lfm3.describe,
    "llama": llama.describe,
    "nemotron_h": nemotron_h.describe,
    "olmo_hybrid": olmo_hybrid.describe,
    "qwen3": qwen3.describe,
    "qwen3_moe": qwen3.describe_moe,
    "qwen3_5": qwen3_5.describe,
    "qwen3_5_moe": qwen3_5.describe_moe,
    "qwen3_next": qwen3_next.describe,
    "qwen4": qwen4.describe,
    "qwen4_exp": qwen4.describe_moe,
    "qwen4_moe": qwen4.describe_moe,
}
CONFIG_MENDS = {"bailing_hybrid": bailing_hybrid.mend_config}  # these run before transformers reads a config
GGUF_ARCHITECTURES = {
    architecture.name: architecture
    for architecture in (
        *bailing_hybrid.GGUF,
        *falcon_h1.GGUF,
        *granite.GGUF,
        *kimi_linear.GGUF,
        *lfm2.GGUF,
        *lfm3.GGUF,
        *llama.GGUF,
        *nemotron_h.GGUF,
        *qwen3.GGUF,
        *qwen3_5.GGUF,
        *qwen3_next.GGUF,
        *qwen4.GGUF,
    )
}
