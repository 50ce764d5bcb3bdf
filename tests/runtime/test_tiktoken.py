"""A model that has only Kimi's tiktoken.model is served, without the code in its repository."""

import base64
import json
import shutil

import pytest
from huggingface_hub import constants

from warmstate import LLM, SamplingParams
from warmstate.runtime.models.opening import on_this_host, open_model, with_tokenizer
from warmstate.runtime.protocol.errors import StartupError
from warmstate.runtime.text.tokenizer import Tokenizer
from warmstate.runtime.weights.hub import SMALL_FILES

WORDS = ["aB", "a中", "'s", "it", "it's", "12", "123", "1234"]  # GPT-4's regex would split otherwise
RANKS = [*(bytes([byte]) for byte in range(256)), *(word.encode() for word in WORDS)]
ADDED = {0: "<|im_start|>", 1: "<|im_end|>", 4: "<think>"}


@pytest.fixture
def kimi(model, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    folder = shutil.copytree(model(), tmp_path / "model")
    (folder / "tokenizer.json").unlink()
    (folder / "tiktoken.model").write_bytes(
        b"".join(b"%s %d\n" % (base64.b64encode(t), i) for i, t in enumerate(RANKS))
    )
    added = {len(RANKS) + i: {"content": text, "special": "|" in text} for i, text in ADDED.items()}
    config = {"tokenizer_class": "TikTokenTokenizer", "auto_map": {"AutoTokenizer": ["remote.TikTokenTokenizer", None]}}
    config |= {"added_tokens_decoder": added, "eos_token": "<|im_end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "remote.py").write_text("raise SystemExit('remote code ran')")
    return folder


def test_words_are_split_as_kimi_splits_them_and_added_tokens_keep_their_ids(kimi):
    tokenizer = Tokenizer(open_model(str(kimi)).tokenizer_folder)

    def pieces(text):
        return [tokenizer.token_bytes(token) for token in tokenizer.encode(text, 99).ids]

    assert pieces("aB") == [b"a", b"B"] and len(pieces("a中")) == 4
    assert pieces("it's") == [b"it's"] and pieces("1234") == [b"123", b"4"]
    assert tokenizer.encode("".join(ADDED.values()), 99).ids == [len(RANKS) + i for i in ADDED]
    assert tokenizer.special_ids == {len(RANKS) + i for i in range(4)} and tokenizer.eos_token_ids == {len(RANKS) + 1}
    assert "tiktoken.model" in SMALL_FILES


def test_it_chats_under_a_grammar(kimi):
    llm = LLM(kimi, cache_memory="8MiB", max_model_len=512)
    off = {"enable_thinking": False}
    chat = [{"role": "user", "content": "Hi"}]
    [reply] = llm.chat(chat, SamplingParams(max_tokens=20), schema={"enum": ["it's"]}, chat_template_kwargs=off)
    assert json.loads(reply.text) == "it's"


def test_another_host_and_another_model_get_the_same_tokenizer(kimi, model):
    spec = open_model(str(kimi))
    assert with_tokenizer(open_model(str(model())), str(kimi)).identity.tokenizer == spec.identity.tokenizer
    shutil.rmtree(spec.tokenizer_folder)
    assert (on_this_host(spec).tokenizer_folder / "tokenizer.json").exists()


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("tiktoken.model", "IQ== 0\n", "tiktoken.model: .*truncated"),
        ("tokenizer_config.json", "{}", "no tokenizer.json"),
    ],
)
def test_a_file_that_cannot_be_converted_is_named(kimi, name, content, cause):
    (kimi / name).write_text(content)
    with pytest.raises(StartupError, match=cause):
        Tokenizer(open_model(str(kimi)).tokenizer_folder)
