"""Opens a model by file, folder or hub name: its configuration, and its weights in whichever format they are."""

import logging
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import torch

from warmstate.runtime.models import draft_head
from warmstate.runtime.models.configs import GENERATION_FILE, read_optional, read_spec
from warmstate.runtime.models.decoder import HEAD
from warmstate.runtime.models.families import GGUF_ARCHITECTURES
from warmstate.runtime.models.overrides import (
    SAMPLING_DEFAULTS,
    check_sampling,
    override_config,
)
from warmstate.runtime.models.spec import ModelSpec, OtherTokenizer
from warmstate.runtime.models.vision.describing import WITH_TOWERS, from_configs, from_mmproj
from warmstate.runtime.models.vision.spec import WITHOUT_TOWER, VisionSpec
from warmstate.runtime.protocol.errors import StartupError
from warmstate.runtime.protocol.values import Json
from warmstate.runtime.weights.hub import (
    PROCESSOR_FILES,
    ModelFiles,
    download_processor,
    download_shards,
    locate,
    locate_tokenizer,
    mmproj_files,
)
from warmstate.runtime.weights.identity import Identity, digest_of, unchanged
from warmstate.runtime.weights.inventory import Footprint
from warmstate.runtime.weights.safetensors import SafetensorsSource
from warmstate.runtime.weights.shards import WEIGHTS_FILE, read_header, shard_names
from warmstate.runtime.weights.source import PATCH_EMBEDDING, Progress, WeightSource
from warmstate.runtime.weights.tiktoken import with_tokenizer_json

log = logging.getLogger(__name__)


def open_model(
    name: str,
    revision: str | None = None,
    overrides: Json | None = None,
    unused_defaults: Collection[str] = (),
    language_model_only: bool = False,
    mmproj: Path | None = None,
    *,
    beside_adapter: bool = False,
) -> ModelSpec:
    """Reads the configuration and the weights' headers, and fixes the model's identity, which reads all the weights.

    `unused_defaults` are the sampling defaults that the caller replaces or drops, so the model's may be invalid.
    `mmproj` is a GGUF model's vision tower, where that is not the one beside it.
    """
    spec = _find_model(name, revision, overrides, unused_defaults, beside_adapter)
    files = weight_files(spec)
    with unchanged(files) as stamps:
        if not language_model_only:
            spec = replace(spec, vision=_open_tower(spec, mmproj))
        if (converted := with_tokenizer_json(spec.folder)) != spec.folder:
            origin = name if spec.commit else str(spec.folder)
            spec = replace(spec, other_tokenizer=OtherTokenizer(origin, converted, spec.commit))
        tokenizer = digest_of(list(spec.tokenizer_folder.glob("tokenizer.json")))
        return replace(weighed(spec), identity=Identity(spec.identity.config, digest_of(files), tokenizer, stamps))


def with_tokenizer(spec: ModelSpec, name: str, revision: str | None = None) -> ModelSpec:
    """Takes the tokenizer and the chat template from another folder or hub model."""
    other = _find_tokenizer(name, revision)
    identity = spec.identity._replace(tokenizer=digest_of(list(other.folder.glob("tokenizer.json"))))
    return replace(spec, other_tokenizer=other, identity=identity)


def _find_tokenizer(name: str, revision: str | None) -> OtherTokenizer:
    found = locate_tokenizer(name, revision)
    return OtherTokenizer(name, with_tokenizer_json(found.path), found.commit)


def _find_model(
    name: str, revision: str | None, overrides: Json | None, unused_defaults: Collection[str], beside_adapter: bool
) -> ModelSpec:
    """Reads the configuration. Safetensors are downloaded only for one that we run."""
    found = locate(name, revision, beside_adapter, _check_gguf_head)
    if found.path.is_file():
        spec = _read_gguf_spec(found.path, name, overrides)
    else:
        spec = read_spec(found.path / "config.json", name, overrides)
    used = {key: value for key, value in spec.sampling_defaults.items() if key not in unused_defaults}
    check_sampling(used, found.path if spec.gguf_parts else found.path / GENERATION_FILE)
    if not spec.gguf_parts:
        download_shards(name, found)
    return replace(spec, commit=found.commit)


def read_config(name: str) -> ModelSpec:
    """Reads only the configuration of a model, or of a lone config.json."""
    from warmstate.runtime.weights.gguf.file import is_gguf

    path = locate(name, check=_check_gguf_head).path
    if path.is_dir():
        path /= "config.json"
    return _read_gguf_spec(path, name) if is_gguf(path) else read_spec(path, name)


def on_this_host(spec: ModelSpec) -> ModelSpec:
    """Finds the model's files on another host of a cluster than the one that opened it."""
    if (other := spec.other_tokenizer) and not other.folder.is_dir():
        spec = replace(spec, other_tokenizer=_find_tokenizer(other.name, other.commit))
    if spec.folder.is_dir() and all(part.is_file() for part in spec.gguf_parts):
        return spec
    is_local_file = spec.gguf_parts and not spec.commit
    name = str(spec.gguf_parts[0]) if is_local_file else spec.name
    here = _find_model(name, spec.commit, spec.overrides, SAMPLING_DEFAULTS, beside_adapter=True)
    copy = spec.weights_copy if spec.weights_folder.is_dir() else None
    spec = replace(spec, folder=here.folder, gguf_parts=here.gguf_parts, weights_copy=copy)
    if spec.commit and spec.vision and (wanted := spec.vision.mmproj) and not wanted.is_file():
        copies = (file for file in _mmproj_files(spec) if file.name == wanted.name)
        spec = replace(spec, vision=replace(spec.vision, mmproj=next(copies, wanted)))
    return spec


def open_weights(
    spec: ModelSpec, progress: Progress = lambda share: None, wide: torch.dtype = torch.float32, is_sliced: bool = False
) -> WeightSource:
    """Reads every header, and so finds a missing or truncated file. Types that have no kernels will become `wide`."""
    source = _open_text_weights(spec, progress, wide, is_sliced)
    if spec.vision:
        source.tower = open_tower_weights(spec, spec.vision.mmproj, wide)
    return source


def _open_text_weights(spec: ModelSpec, progress: Progress, wide: torch.dtype, is_sliced: bool) -> WeightSource:
    if spec.gguf_parts:
        from warmstate.runtime.weights.gguf.file import read_gguf
        from warmstate.runtime.weights.gguf.names import locate_tensors
        from warmstate.runtime.weights.gguf.source import GgufSource

        file = read_gguf(spec.gguf_parts[0], with_vocabulary=False)
        return GgufSource(file, locate_tensors(file, GGUF_ARCHITECTURES), progress, wide)
    renames, has_centred_norms = spec.dims.renames, bool(spec.dims.norm_offset)
    source = SafetensorsSource(spec.weights_folder, spec.scheme, renames, has_centred_norms, progress, wide, is_sliced)
    source.discard(spec.dims.unused)
    return source


def open_tower_weights(spec: ModelSpec, mmproj: Path | None, wide: torch.dtype = torch.float32) -> WeightSource:
    """Without an mmproj file, the vision tower is in the model's own."""
    if mmproj:
        from warmstate.runtime.weights.gguf.file import read_gguf
        from warmstate.runtime.weights.gguf.mmproj import MmprojSource

        return MmprojSource(read_gguf(mmproj), wide=wide)
    return SafetensorsSource(
        spec.weights_folder, spec.scheme, (), False, lambda share: None, wide, False, of_tower=True
    )


def weight_files(spec: ModelSpec) -> list[Path]:
    """The files that the model's identity covers.

    A draft head's own file beside model.safetensors is left out, as in format 1 of the disk cache. It changes no reply.
    """
    folder = spec.weights_folder
    files = list(spec.gguf_parts) or [folder / name for name in shard_names(folder)]
    if not files:
        missing = f"{folder} has no {WEIGHTS_FILE} and no index of shards"
        raise StartupError(f"{missing}: only safetensors and GGUF are read")
    if folder / WEIGHTS_FILE in files:
        return [file for file in files if file.name == WEIGHTS_FILE or not _holds_only_a_draft_head(file)]
    return files


def _check_gguf_head(name: Path, head: bytes) -> None:
    from warmstate.runtime.weights.gguf.config import check_head

    check_head(name, head, GGUF_ARCHITECTURES)


def _read_gguf_spec(path: Path, name: str, overrides: Json | None = None) -> ModelSpec:
    from warmstate.runtime.weights.gguf.config import architecture_of, write_folder
    from warmstate.runtime.weights.gguf.file import read_gguf

    file = read_gguf(path)
    folder = write_folder(file, architecture_of(file, GGUF_ARCHITECTURES))
    return replace(read_spec(folder / "config.json", name, overrides, path), gguf_parts=file.parts)


def _open_tower(spec: ModelSpec, mmproj: Path | None) -> VisionSpec | None:
    if mmproj and not (spec.gguf_parts and spec.model_type in WITH_TOWERS):
        raise StartupError(f"--mmproj goes with a GGUF file of Qwen3.5 or Qwen4, which {spec.name} is not")
    if spec.model_type not in WITH_TOWERS:
        return None
    if not spec.gguf_parts:
        return _open_own_tower(spec)
    if mmproj:
        return _open_mmproj(spec, mmproj.absolute())
    try:
        files = _mmproj_files(spec)
    except StartupError as error:
        raise StartupError(f"for the vision tower, {error}; {WITHOUT_TOWER}") from error
    for file in files:  # a folder may hold other models' towers
        try:
            return _open_mmproj(spec, file)
        except StartupError as error:
            log.warning("passing over an mmproj file: %s", error)
    return None


def _open_own_tower(spec: ModelSpec) -> VisionSpec | None:
    """Exports for text alone often keep the tower's config, so the tensors decide whether there is one."""
    top = read_optional(spec.folder / "config.json")
    if not top.get("vision_config") or PATCH_EMBEDDING not in (source := open_tower_weights(spec, None)):
        return None
    download_processor(spec.name, spec.commit)
    nested, plain = (read_optional(spec.folder / name) for name in PROCESSOR_FILES)
    top = override_config(top, spec.overrides) if spec.overrides else top
    try:
        vision = from_configs(top, nested.get("image_processor", plain))
    except Exception as error:  # transformers raises nothing narrower
        cause = " ".join(str(error).split())
        raise StartupError(f"the vision tower in {spec.folder} cannot run: {cause}; {WITHOUT_TOWER}") from error
    return replace(vision, footprint=Footprint.of(source.inventory().values()))


def _open_mmproj(spec: ModelSpec, path: Path) -> VisionSpec:
    from warmstate.runtime.weights.gguf.file import read_gguf

    if not path.is_file():
        raise StartupError(f"the mmproj {path} is not a file")
    with unchanged([path]) as stamps:
        vision = from_mmproj(read_gguf(path), read_gguf(spec.gguf_parts[0]))
        footprint = Footprint.of(open_tower_weights(spec, path).inventory().values())
        return replace(vision, footprint=footprint, mmproj_identity=Identity(weights=digest_of([path]), stamps=stamps))


def _mmproj_files(spec: ModelSpec) -> list[Path]:
    return mmproj_files(spec.name, ModelFiles(spec.gguf_parts[0], spec.commit))


def weighed(spec: ModelSpec) -> ModelSpec:
    """Adds what the weights will take in memory. As in the loader, a tied head is a copy only if it is equal."""
    source = open_weights(spec)
    tensors, spec = source.inventory(), replace(spec, marks=spec.marks | source.marks())
    tables = [f"{table}.weight" for table in (spec.dims.embedding, HEAD)]
    if spec.tied_embeddings and all(table in source for table in tables):
        embedding, head = (source.matrix(table, spec.dims.vocab, spec.dims.hidden) for table in tables)
        if embedding.equals(head):
            del tensors[tables[1]]
    drafting = [tensors.pop(name) for name in list(tensors) if name.startswith(draft_head.PREFIX)]
    return replace(spec, footprint=Footprint.of(tensors.values()), draft_footprint=Footprint.of(drafting))


def _holds_only_a_draft_head(file: Path) -> bool:
    return all(stored.name.startswith(("mtp.", "model.mtp.")) for stored in read_header(file))
