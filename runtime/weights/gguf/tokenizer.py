"""Rebuilds a model's tokenizer from the vocabulary in its GGUF file.

transformers' converter gives other ids than the models' own tokenizers: it has neither Qwen's NFC nor SmolLM's
split at each digit.
"""

from typing import NamedTuple

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from warmstate.runtime.protocol.errors import StartupError
from warmstate.runtime.protocol.values import Json
from warmstate.runtime.weights.gguf.file import GgufFile

PREFIX = "tokenizer.ggml."
SPACE = "▁"
# A file names one end token, where the model's generation config may have had several.
END_TOKENS = ("<|endoftext|>", "<|im_end|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|role_end|>")
NAMED_TOKENS = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
SPACES = (r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+")


class Splitting(NamedTuple):
    """How a byte-level BPE cuts text into words. A file holds only the name of this."""

    patterns: tuple[str, ...]  # applied in turn
    nfc: bool = False  # unless the file says
    whole_words: bool = False  # a word that is in the vocabulary is one token, whatever the merges would make
    add_bos: bool = False  # unless the file says


def _words(letters: str, digits: str) -> str:
    """Gives the pattern that Llama 3 and Qwen share."""
    word = rf"[^\r\n\p{{L}}\p{{N}}]?[{letters}]+"
    punctuation = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return "|".join([CONTRACTION, word, digits, punctuation, *SPACES])


def _cased_words(digits: str, letters: str = "", ending: str = "", after_punctuation: str = "") -> str:
    """Gives a pattern that starts a word at each capital. `letters` narrows the classes of letters."""
    start = r"[^\r\n\p{L}\p{N}]?"
    upper, lower = (rf"[{case}\p{{Lm}}\p{{Lo}}\p{{M}}{letters}]" for case in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
    words = f"{start}{upper}*{lower}+{ending}", f"{start}{upper}+{lower}*{ending}"
    return "|".join([*words, digits, rf" ?[^\s\p{{L}}\p{{N}}]+[\r\n{after_punctuation}]*", *SPACES])


GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
KIMI_WORDS = r"[\p{Han}]+|" + _cased_words(r"\p{N}{1,3}", r"&&[^\p{Han}]", f"{CONTRACTION}?")
LLAMA3 = Splitting((_words(r"\p{L}", r"\p{N}{1,3}"),), whole_words=True, add_bos=True)
QWEN2 = Splitting((_words(r"\p{L}", r"\p{N}"),), nfc=True)
STARCODER = Splitting((r"\p{N}", GPT2_WORDS))
TEKKEN = Splitting((_cased_words(r"\p{N}", after_punctuation="/"),), whole_words=True, add_bos=True)
SPLITTINGS = {
    "bailingmoe": QWEN2,  # Ling writes the same pattern in another way
    "bailingmoe2": QWEN2,
    "dbrx": Splitting(LLAMA3.patterns),  # Granite 4
    "deepseek-r1-qwen": QWEN2,
    "falcon-h1": LLAMA3,
    "gpt-2": Splitting((GPT2_WORDS,)),
    "kimi-k2": Splitting((KIMI_WORDS,), whole_words=True),
    "lfm2": LLAMA3,
    "llama-bpe": LLAMA3,
    "llama-v3": LLAMA3,
    "llama3": LLAMA3,
    "pixtral": TEKKEN,  # Nemotron
    "qwen2": QWEN2,
    "qwen35": Splitting((_words(r"\p{L}\p{M}", r"\p{N}"),), nfc=True),
    "refact": STARCODER,  # Granite 3
    "smollm": STARCODER,
    "tekken": TEKKEN,
}


def build_tokenizer(file: GgufFile) -> Tokenizer:
    """Gives the tokenizer that a tokenizer.json would hold."""
    if splitting := splitting_of(file):
        tokenizer, add_bos = _byte_level(file, splitting), splitting.add_bos
    else:
        tokenizer, add_bos = _sentencepiece(file), True
    special = _tokens_of_type(file, TokenType.CONTROL, TokenType.UNKNOWN)
    tokenizer.add_special_tokens([AddedToken(token, normalized=False, special=True) for token in special])
    ordinary = _tokens_of_type(file, TokenType.USER_DEFINED)
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in ordinary])
    bos = file.metadata.get(f"{PREFIX}bos_token_id")
    if bos is not None and file.metadata.get(f"{PREFIX}add_bos_token", add_bos):
        first = {"id": "bos", "ids": [bos], "tokens": [tokenizer.id_to_token(bos)]}
        tokenizer.post_processor = processors.TemplateProcessing(single="bos $A", special_tokens=[first])
    return tokenizer


def tokenizer_config(file: GgufFile) -> Json:
    """Gives the contents of a tokenizer_config.json, with the chat template."""
    tokens = file.require(f"{PREFIX}tokens")
    config: Json = {"tokenizer_class": "PreTrainedTokenizerFast"}
    for stored, name in NAMED_TOKENS.items():
        token_id = file.metadata.get(f"{PREFIX}{stored}_token_id", -1)
        if 0 <= token_id < len(tokens):
            config[name] = tokens[token_id]
    if template := file.metadata.get("tokenizer.chat_template"):
        config["chat_template"] = template
    return config


def end_token_ids(file: GgufFile) -> list[int]:
    named = {file.metadata.get(f"{PREFIX}{name}_token_id") for name in ("eos", "eot", "eom")}
    control = _tokens_of_type(file, TokenType.CONTROL)
    known = {control.get(token) for token in END_TOKENS}
    return sorted(token_id for token_id in named | known if token_id is not None)


def splitting_of(file: GgufFile) -> Splitting | None:
    """Gives None for SentencePiece. A tokenizer that we cannot build is a `StartupError`."""
    model = file.require(f"{PREFIX}model")
    if model == "llama":
        return None
    if model != "gpt2":
        raise StartupError(f"unknown tokenizer {model!r} in {file.path}; supported: gpt2, llama")
    name = file.require(f"{PREFIX}pre")
    if name not in SPLITTINGS:
        raise StartupError(f"unknown pre-tokenizer {name!r} in {file.path}; supported: {', '.join(SPLITTINGS)}")
    return SPLITTINGS[name]


def _byte_level(file: GgufFile, splitting: Splitting) -> Tokenizer:
    merges = [tuple(merge.split(" ")) for merge in file.require(f"{PREFIX}merges")]
    tokenizer = Tokenizer(models.BPE(_vocabulary(file), merges, ignore_merges=splitting.whole_words))
    if file.metadata.get(f"{PREFIX}normalizer.nfc", splitting.nfc):
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece(file: GgufFile) -> Tokenizer:
    """Makes a BPE that merges as SentencePiece does: first the pair that gives the piece with the best score."""
    vocabulary, scores = _vocabulary(file), file.require(f"{PREFIX}scores")
    pieces = _tokens_of_type(file, TokenType.NORMAL)
    best_first = sorted(pieces, key=lambda piece: -scores[pieces[piece]])
    pairs = ((piece[:cut], piece[cut:]) for piece in best_first for cut in range(1, len(piece)))
    merges = [(left, right) for left, right in pairs if left in pieces and right in pieces]
    unknown = next(iter(_tokens_of_type(file, TokenType.UNKNOWN)), None)
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    encoding: list[normalizers.Normalizer] = [normalizers.Replace(" ", SPACE)]
    decoding = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if file.metadata.get(f"{PREFIX}add_space_prefix", True):
        encoding.insert(0, normalizers.Prepend(SPACE))
        decoding.append(decoders.Strip(" ", left=1))
    tokenizer.normalizer, tokenizer.decoder = normalizers.Sequence(encoding), decoders.Sequence(decoding)
    return tokenizer


def _vocabulary(file: GgufFile) -> dict[str, int]:
    """Gives each token's id. The fillers that pad a vocabulary to its matrix's height are left out."""
    tokens = list(file.require(f"{PREFIX}tokens"))
    types = file.require(f"{PREFIX}token_type")
    while tokens and types[len(tokens) - 1] == TokenType.UNUSED:
        tokens.pop()
    return {token: token_id for token_id, token in enumerate(tokens)}


def _tokens_of_type(file: GgufFile, *wanted: TokenType) -> dict[str, int]:
    tokens, types = file.require(f"{PREFIX}tokens"), file.require(f"{PREFIX}token_type")
    return {tokens[token_id]: token_id for token_id, kind in enumerate(types) if kind in wanted}
