"""Makes a tokenizer.json from Kimi's tiktoken.model, so that the code in its repository need not run.

That code holds the split regex. transformers, left to itself, converts the file with GPT-4's.
"""

import base64
import json
from pathlib import Path

from warmstate.runtime.protocol.errors import StartupError, first_line
from warmstate.runtime.protocol.values import Json
from warmstate.runtime.weights.derived import derived_folder

RANKS_FILE = "tiktoken.model"
KIMI_CLASS = "TikTokenTokenizer"
_KEPT_FILES = ("tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")


def with_tokenizer_json(folder: Path) -> Path:
    """Gives the folder itself, unless it has only Kimi's tiktoken.model: then one with a tokenizer and a template."""
    if (folder / "tokenizer.json").exists() or not (folder / RANKS_FILE).exists():
        return folder
    try:
        contents = {name: (folder / name).read_bytes() for name in _KEPT_FILES if (folder / name).exists()}
        config = json.loads(contents.get("tokenizer_config.json", b"{}"))
        if config.get("tokenizer_class") != KIMI_CLASS:
            return folder  # its split regex is unknown
        contents["tokenizer.json"] = _convert(folder / RANKS_FILE, config.get("added_tokens_decoder", {})).encode()
    except Exception as error:  # the tokenizers library raises nothing narrower
        raise StartupError(f"cannot read {folder / RANKS_FILE}: {first_line(error)}") from error
    return derived_folder("tiktoken", contents)


def _convert(path: Path, added: Json) -> str:
    from tokenizers import AddedToken
    from transformers.convert_slow_tokenizer import TikTokenConverter

    from warmstate.runtime.weights.gguf.tokenizer import KIMI_WORDS

    ranks = {base64.b64decode(token): int(rank) for token, rank in map(bytes.split, path.read_bytes().splitlines())}
    if len(ranks) < 256 or sorted(ranks.values()) != list(range(len(ranks))):
        raise ValueError("it lacks some tokens; is it truncated?")

    class Converter(TikTokenConverter):
        @staticmethod
        def load_tiktoken_bpe(tiktoken_url: str) -> dict[bytes, int]:
            return ranks  # tiktoken's reader keeps a copy by path, which goes stale

    tokenizer = Converter(pattern=KIMI_WORDS).converted()  # type: ignore[no-untyped-call]
    ids = range(len(ranks), max(map(int, added), default=0) + 1)
    tokens = (added.get(str(i), {"content": f"<|reserved_token_{i}|>", "special": True}) for i in ids)
    tokenizer.add_tokens([AddedToken(t["content"], normalized=False, special=bool(t.get("special"))) for t in tokens])
    return str(tokenizer.to_str())
