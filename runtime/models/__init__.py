"""Our own forward passes. A new model is one file with a subclass of `Llama`, and one line here."""

from warmstate.runtime.models.llama import Llama, Qwen3
from warmstate.runtime.models.qwen3_5 import Qwen35
from warmstate.runtime.models.qwen3_next import Qwen3Next

FAMILIES: dict[str, type[Llama]] = {
    "llama": Llama,
    "qwen3": Qwen3,
    "qwen3_5": Qwen35,
    "qwen3_5_moe": Qwen35,
    "qwen3_next": Qwen3Next,
}
