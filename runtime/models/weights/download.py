"""Finds a model's files, in a folder or on the Hugging Face hub."""

from pathlib import Path

from warmstate.runtime.errors import StartupError, first_line
from warmstate.runtime.models.weights.shards import INDEX_FILE, WEIGHTS_FILE, shard_names

# Only what is read: offline, the client refuses a cache that lacks any of the hub's files that match.
SMALL_FILES = ["config.json", "generation_config.json", INDEX_FILE, "chat_template.jinja", "tokenizer_config.json"]
SMALL_FILES += ["tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt"]
SMALL_FILES += ["special_tokens_map.json", "added_tokens.json", "additional_chat_templates/*.jinja"]


def locate(name: str, weights: bool = True, commit: str | None = None) -> Path:
    """Gives a model's folder, downloading it if need be.

    A hub model's folder is named after its commit, which by default is the latest.
    """
    if Path(name).is_dir():
        return Path(name).resolve()
    if name.startswith(("/", ".", "~")) or Path(name).exists():
        raise StartupError(f"{name} is not a folder")
    folder = _download(name, commit, SMALL_FILES)
    return _download(name, folder.name, [WEIGHTS_FILE, *shard_names(folder)]) if weights else folder


def _download(name: str, commit: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, revision=commit, allow_patterns=patterns))
    except Exception as error:
        raise StartupError(f"{name} is not a folder, and could not be downloaded: {_cause(error)}") from error


def _cause(error: Exception) -> str:
    """Says why a download failed. The client's own messages start with a bare status code."""
    from huggingface_hub import constants, errors

    match error:
        case errors.GatedRepoError():
            return "it is gated: ask for access on its page, then set HF_TOKEN or run `hf auth login`"
        case errors.RepositoryNotFoundError():
            return "the hub has no such model, or it is private and needs HF_TOKEN"
        case errors.LocalEntryNotFoundError() if constants.HF_HUB_OFFLINE:
            return "its files are not all in the cache, and HF_HUB_OFFLINE is set"
    return first_line(error)
