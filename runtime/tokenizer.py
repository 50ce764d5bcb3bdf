"""The model's tokenizer, with each token's exact bytes."""

import json
import re
from functools import cache
from pathlib import Path
from typing import Any

from tokenizers import Encoding

from warmstate.runtime.errors import RequestError, StartupError, first_line

SLICE_CHARACTERS = 1 << 18


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        from transformers import AutoTokenizer

        if not any((folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
            raise StartupError(f"{folder} has no tokenizer.json")
        try:
            self.hf: Any = AutoTokenizer.from_pretrained(folder)
            self._core = self.hf.backend_tokenizer
        except Exception as error:
            raise StartupError(f"cannot load the tokenizer in {folder}: {first_line(error)}") from error
        self._core.no_truncation()
        self._core.no_padding()
        self._added = self._core.get_added_tokens_decoder()
        self._byte_level = "ByteLevel" in json.dumps(json.loads(self._core.decoder.__getstate__()))
        self.eos_token_ids = frozenset({self.hf.eos_token_id} - {None})
        self.token_bytes = cache(self._token_bytes)

    def encode(self, text: str, limit: int, add_special_tokens: bool = True) -> Encoding:
        """Does not hold the GIL. A text of far more than `limit` tokens is refused part-way."""
        if len(text) > max(limit, SLICE_CHARACTERS):
            count = 0
            for start in range(0, len(text), SLICE_CHARACTERS):
                count += len(self._core.encode_batch_fast([text[start : start + SLICE_CHARACTERS]])[0])
                if count > limit + 1024:  # a cut can add a few tokens
                    raise RequestError(f"the prompt is over the maximum context length of {limit} tokens", "prompt")
        return self._core.encode_batch([text], add_special_tokens=add_special_tokens)[0]

    def decode(self, ids: list[int]) -> str:
        return str(self._core.decode_batch([ids], skip_special_tokens=False)[0])

    def added_token_id(self, text: str) -> int | None:
        return next((i for i, token in self._added.items() if token.content == text), None)

    def is_special(self, token_id: int) -> bool:
        return token_id in self._added and self._added[token_id].special

    def _token_bytes(self, token_id: int) -> bytes:
        """Empty for the ids with which a model pads its vocabulary."""
        piece: str = self._core.id_to_token(token_id) or ""
        if token_id in self._added:
            return piece.encode()
        if self._byte_level:
            return b"".join(_BYTE_OF.get(character) or character.encode() for character in piece)
        if byte := re.fullmatch("<0x([0-9A-F]{2})>", piece):
            return bytes.fromhex(byte[1])
        return piece.replace("▁", " ").encode()


def _byte_level_alphabet() -> dict[str, bytes]:
    """Byte-level BPE spells printable bytes as themselves, and the rest as U+0100 onwards."""
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(b): bytes([b]) for b in printable} | {chr(256 + i): bytes([b]) for i, b in enumerate(others)}


_BYTE_OF = _byte_level_alphabet()
