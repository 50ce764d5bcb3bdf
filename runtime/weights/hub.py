"""Finds a model's files, on this host or on the Hugging Face hub, and picks one among several GGUF quantisations."""

import contextlib
import glob
import logging
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from warmstate.runtime.protocol.errors import StartupError, first_line
from warmstate.runtime.weights.shards import INDEX_FILE, WEIGHTS_FILE, shard_names

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_FILES = (ADAPTER_CONFIG, "adapter_model.safetensors", "adapter_model.bin")  # PEFT's
# Ask only for files that we read. Offline, the client refuses a cache that lacks any file that matches.
SMALL_FILES = ["config.json", "generation_config.json", INDEX_FILE, "chat_template.jinja", "tokenizer_config.json"]
SMALL_FILES += ["tokenizer.json", "tokenizer.model", "tiktoken.model", "vocab.json", "merges.txt"]
SMALL_FILES += ["special_tokens_map.json", "added_tokens.json", "additional_chat_templates/*.jinja", ADAPTER_CONFIG]
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")

PART_SUFFIX = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
QUANTIZATION = re.compile(r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d|BF16|FP?16|FP?32|MXFP4|NVFP4)[A-Z0-9_]*", re.IGNORECASE)
NOT_A_MODEL = re.compile(r"mmproj|^imatrix|imatrix\.gguf$|^mtp-", re.IGNORECASE)
HEAD_BYTES = 32 << 20  # about twice the header of a GGUF file with the largest vocabularies
HeadCheck = Callable[[Path, bytes], object]  # takes a GGUF file's name on the hub and its first bytes, and may raise

MMPROJ_TYPES = ("BF16", "F16", "FP16", "F32", "FP32")  # best first, and all before quantised ones


class ModelFiles(NamedTuple):
    path: Path  # a GGUF file, or the folder of a safetensors model
    commit: str | None = None  # of a hub model


class HoldsAdapterError(StartupError):
    """A name that was to be a model's is an adapter's."""


def locate(
    name: str, revision: str | None = None, beside_adapter: bool = False, check: HeadCheck | None = None
) -> ModelFiles:
    """Finds a file, a folder or a hub model. The last two may end in a GGUF quantisation, such as ":Q4_K_M".

    From the hub it downloads a GGUF model whole, once `check` has passed it, and any other without its weights.
    Only there does `revision` count.
    With `beside_adapter`, the caller knows that an adapter may lie among the files.
    """
    if Path(name).is_file():
        return ModelFiles(Path(name).absolute())  # not resolved: a link's target may have no other parts beside it
    place, wanted = _split(name)
    if Path(place).is_dir():
        return ModelFiles(_in_folder(place, wanted, beside_adapter))
    if not is_on_hub(name):
        raise StartupError(f"{name} is not a folder or a file")
    return _on_hub(place, wanted, revision, beside_adapter, check)


def locate_adapter(name: str, revision: str | None = None) -> Path:
    """Finds an adapter's folder, or downloads one from the hub."""
    if "\0" not in name and os.path.isdir(folder := os.path.expanduser(name)):
        return Path(folder).resolve()
    if not is_repository(name):
        raise StartupError("it is not a folder")
    return _download(name, revision, [*ADAPTER_FILES, "chat_template.jinja"])


def is_repository(name: str) -> bool:
    """Whether a name has the form OWNER/REPO, and is no path here."""
    return bool(re.fullmatch(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", name, re.ASCII)) and is_on_hub(name)


def has_weights(name: str, folder: Path) -> bool:
    """Whether an adapter's folder or repository has a model's own safetensors too."""
    on_hub = _files_on_hub(name, folder.name) if is_on_hub(name) else None
    return bool(shard_names(folder)) or WEIGHTS_FILE in (on_hub or ())


def is_on_hub(name: str) -> bool:
    """Whether a name can only mean a hub model."""
    place, _ = _split(name)
    looks_local = place.startswith(("/", ".", "~")) or place.lower().endswith(".gguf")
    return not (looks_local or Path(place).exists() or Path(name).exists())


def download_shards(name: str, found: ModelFiles) -> None:
    """Completes a safetensors model that `locate` found on the hub."""
    if found.commit:
        _download(name, found.commit, [WEIGHTS_FILE, *shard_names(found.path)])


def download_processor(name: str, commit: str | None) -> None:
    """Fetches the settings for images. Offline, a cache that was filled for text alone lacks them, and still serves."""
    if commit:
        with contextlib.suppress(StartupError):
            _download(name, commit, list(PROCESSOR_FILES))


def mmproj_files(name: str, model: ModelFiles) -> list[Path]:
    """Lists the files that may hold a GGUF model's tower, the likeliest first. From the hub it downloads that one."""
    folder = model.path.parent
    if model.commit:
        repo, _ = _split(name)
        folder = next(parent for parent in model.path.parents if parent.name == model.commit)
        if listed := _towers_among(_files_on_hub(repo, model.commit) or [], model.path):
            _download(repo, model.commit, [glob.escape(listed[0])])
    files = _files_in(folder) if model.commit else [path.name for path in folder.glob("*")]
    return [folder / file for file in _towers_among(files, model.path)]


def _towers_among(files: list[str], model: Path) -> list[str]:
    """Sorts mmproj files: first those whose names say least that the model's does not, then by their types."""

    def words(file: str) -> set[str]:
        return set(re.findall(r"[a-z0-9]+", QUANTIZATION.sub("", PurePosixPath(file).stem).lower())) - {"mmproj"}

    def rank(file: str) -> tuple[int, int, int, str]:
        own, kind = words(model.name), _short_name(file)
        precision = MMPROJ_TYPES.index(kind) if kind in MMPROJ_TYPES else len(MMPROJ_TYPES)
        return len(words(file) - own), -len(words(file) & own), precision, file

    return sorted((file for file in files if re.search(r"mmproj[^/]*\.gguf$", file, re.IGNORECASE)), key=rank)


def locate_tokenizer(name: str, revision: str | None = None) -> ModelFiles:
    """Finds a folder or a hub model of which only the tokenizer and the chat template are wanted."""
    if Path(name).is_dir():
        return ModelFiles(Path(name).resolve())
    if not is_on_hub(name):
        raise StartupError(f"the tokenizer {name} is not a folder")
    folder = _download(name, revision, SMALL_FILES)
    return ModelFiles(folder, folder.name)


def _split(name: str) -> tuple[str, str | None]:
    """Separates a place from the quantisation that follows it, if any does."""
    if ":" not in name or Path(name).is_dir():
        return name, None
    place, _, wanted = name.rpartition(":")
    return place, wanted


def _in_folder(place: str, wanted: str | None, beside_adapter: bool) -> Path:
    folder = Path(place).resolve()
    if not wanted:
        if not beside_adapter:
            _refuse_adapter(place, folder)
        if shard_names(folder):
            return folder
    files = _files_in(folder)
    return folder / choose_quantization(place, files, wanted)[0] if wanted or _is_gguf_only(files) else folder


def _on_hub(
    repo: str, wanted: str | None, revision: str | None, beside_adapter: bool, check: HeadCheck | None
) -> ModelFiles:
    folder = _download(repo, revision, [] if wanted else SMALL_FILES)
    commit = folder.name
    if not wanted:
        if not beside_adapter:
            _refuse_adapter(repo, folder)
        if shard_names(folder):
            return ModelFiles(folder, commit)
    place, files = repo, _files_on_hub(repo, commit)
    if files is None:
        place, files = f"{repo}, as far as it is cached,", _files_in(folder)
    if not wanted and not _is_gguf_only(files):
        return ModelFiles(folder, commit)
    parts = choose_quantization(place, files, wanted)
    if check and not (folder / parts[0]).exists() and (head := _head_on_hub(repo, commit, parts[0])):
        check(Path(repo, parts[0]), head)
    return ModelFiles(_download(repo, commit, [glob.escape(part) for part in parts]) / parts[0], commit)


def _refuse_adapter(place: str, folder: Path) -> None:
    """transformers applies an adapter that it finds, so any weights beside one are not the model that is meant."""
    for name in ADAPTER_FILES:
        if (folder / name).exists():
            raise HoldsAdapterError(f"{place} holds a PEFT adapter ({name}), where a whole model is needed")


def _is_gguf_only(files: list[str]) -> bool:
    return WEIGHTS_FILE not in files and any(file.lower().endswith(".gguf") for file in files)


def _files_in(folder: Path) -> list[str]:
    """Lists a folder's files and those one level down, where a large quantisation keeps its parts."""
    return [path.relative_to(folder).as_posix() for pattern in ("*", "*/*") for path in folder.glob(pattern)]


def _files_on_hub(repo: str, commit: str) -> list[str] | None:
    """Lists a repository's files, or gives None if the hub cannot be asked."""
    from huggingface_hub import list_repo_files

    try:
        return list_repo_files(repo, revision=commit)
    except Exception:  # the client has no one class for being offline, unanswered or refused
        return None


def _head_on_hub(repo: str, commit: str, file: str) -> bytes | None:
    """Gives a file's first bytes, or None if they cannot be had. The download then says why."""
    from huggingface_hub import HfFileSystem

    try:
        with HfFileSystem().open(f"{repo}/{file}", revision=commit, block_size=0) as stream:
            return bytes(stream.read(HEAD_BYTES))
    except Exception:  # as above
        return None


def _download(name: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    logging.getLogger(snapshot_download.__module__).addFilter(_is_news)
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
    except Exception as error:
        raise StartupError(f"{name} is not a folder, and could not be downloaded: {_cause(error)}") from error


def _is_news(record: logging.LogRecord) -> bool:
    """Drops the client's warning that no file matched. A GGUF repository has none of the small files."""
    return not record.getMessage().startswith("No files matched")


def _cause(error: Exception) -> str:
    """Says why a download failed. The client's own messages start with a bare status code."""
    from huggingface_hub import constants, errors

    match error:
        case errors.GatedRepoError():
            return "it is gated: ask for access on its page, then set HF_TOKEN or run `hf auth login`"
        case errors.RepositoryNotFoundError():
            return "the hub has no such model, or it is private and needs HF_TOKEN"
        case errors.RevisionNotFoundError():
            return "it has no such branch, tag or commit"
        case errors.LocalEntryNotFoundError() if constants.HF_HUB_OFFLINE:
            return "its files are not all in the cache, and HF_HUB_OFFLINE is set"
    return first_line(error)


def part_names(name: str) -> list[str]:
    """Names all parts of a model, given the name of one."""
    suffix = PART_SUFFIX.search(name)
    if not suffix or not int(suffix[2]):
        return [name]
    count = int(suffix[2])
    return [PART_SUFFIX.sub(f"-{part:05}-of-{count:05}", name) for part in range(1, count + 1)]


def quantizations(files: Iterable[str]) -> dict[str, str]:
    """Gives each model's first part by a short name, such as Q4_K_M, or by its path where that is not unique."""
    firsts = sorted({part_names(file)[0] for file in files if _is_model(file)})
    counts = Counter(_short_name(file) for file in firsts)
    return {_short_name(file) if counts[_short_name(file)] == 1 else file: file for file in firsts}


def choose_quantization(place: str, files: list[str], wanted: str | None) -> list[str]:
    """Names the parts of the quantisation that is wanted, or of the only one there is."""
    choices = quantizations(files)
    if not choices:
        raise StartupError(f"{place} has no GGUF file of a model")
    listed = ", ".join(choices)
    if not wanted and len(choices) > 1:
        example = "Q4_K_M" if "Q4_K_M" in choices else next(iter(choices))
        raise StartupError(f"{place} has several quantisations: add one, as in {place}:{example}. It has {listed}")
    first = _find(choices, wanted) if wanted else next(iter(choices.values()))
    if not first:
        raise StartupError(f"{place} has no one file for {wanted!r}. It has {listed}")
    for part in part_names(first):
        if part not in files:
            raise StartupError(f"the part {part} is missing from {place}")
    return part_names(first)


def _find(choices: dict[str, str], wanted: str) -> str | None:
    """Looks up a short name or a path. Q4_K_XL also finds UD-Q4_K_XL."""
    known = {name.lower(): file for name, file in choices.items()} | {file.lower(): file for file in choices.values()}
    return known.get(wanted.lower()) or known.get(f"ud-{wanted.lower()}")


def _is_model(file: str) -> bool:
    return file.lower().endswith(".gguf") and not NOT_A_MODEL.search(PurePosixPath(file).name)


def _short_name(file: str) -> str:
    found = QUANTIZATION.findall(PART_SUFFIX.sub("", file))
    return str(found[-1]).upper() if found else file
