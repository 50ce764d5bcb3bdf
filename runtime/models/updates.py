"""Makes a trainer's folder into the next version of a served model: copied, made whole, and checked.

Only the weights are taken. The config, the tokenizer and the template stay those that the model was opened with.
"""

import json
import os
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from warmstate.kernels.formats.matrix import Matrix
from warmstate.kernels.params import Activation, Weight
from warmstate.kernels.reference import Kernels
from warmstate.runtime.models.configs import read_spec
from warmstate.runtime.models.decoder import load_model
from warmstate.runtime.models.opening import open_weights, weighed, weight_files
from warmstate.runtime.models.parallel.collectives import ALONE
from warmstate.runtime.models.spec import ModelSpec
from warmstate.runtime.models.vision.spec import WITHOUT_TOWER
from warmstate.runtime.protocol.config import EngineConfig
from warmstate.runtime.protocol.errors import RequestError, StartupError, UnavailableError, first_line
from warmstate.runtime.weights.copies import Copies
from warmstate.runtime.weights.hub import ADAPTER_CONFIG, PROCESSOR_FILES, SMALL_FILES
from warmstate.runtime.weights.identity import Stamp, digest_of, verified
from warmstate.runtime.weights.inventory import NOTHING, Mark
from warmstate.runtime.weights.shards import INDEX_FILE, WEIGHTS_FILE, StoredTensor, read_header, shard_names

# The parts that trainers leave out of what they save, by their tensors' names.
HEAD, TOWER = "draft head", "vision tower"
PARTS = {
    HEAD: re.compile(r"(model\.(language_model\.)*)?mtp\."),
    TOWER: re.compile(r"model\.(language_model\.)*visual\."),
}
FLOATS = ("F64", "F32", "F16", "BF16")
SIZE_SLACK = 1.01  # another dtype or layout of the same model is weighed a little differently


class Update(NamedTuple):
    spec: ModelSpec
    warnings: list[str]


def require_updatable(spec: ModelSpec) -> None:
    if spec.gguf_parts:
        raise StartupError("a GGUF model takes no new weights: serve the safetensors that it was made from")


def keep_first_version(spec: ModelSpec, copies: Copies) -> ModelSpec:
    """Moves a model to copies of its files, since a trainer may save over them. The hub's never change."""
    require_updatable(spec)
    if spec.commit:
        return spec
    small = [file for pattern in (*SMALL_FILES, *PROCESSOR_FILES) for file in spec.folder.glob(pattern)]
    try:
        with (
            copies.making(spec.folder, small) as folder,
            copies.making(spec.folder, _shards_in(spec.folder)) as weights,
        ):
            _write_index(weights)
            return _identified(replace(spec, folder=folder, weights_copy=weights))
    except UnavailableError as error:
        raise StartupError(str(error)) from error


def prepare_update(served: ModelSpec, path: str, config: EngineConfig, copies: Copies) -> Update:
    """Does all that can refuse an update, and touches nothing that serves. Raises RequestError with the cause."""
    given = Path(os.path.abspath(os.path.expanduser(path))) if path and "\0" not in path else None
    if not given or not os.path.isdir(given):
        raise RequestError(f"{path[:200]!r} is not a folder on the server's host")
    copy = given
    try:
        require_updatable(served)
        if (given / ADAPTER_CONFIG).exists():
            raise StartupError(f"{given} holds an adapter: load that as one, or merge it into the weights")
        _compare_config(served, given / "config.json")
        with copies.making(given, _shards_in(given)) as copy:
            return _check(served, copy, config)
    except StartupError as error:
        raise RequestError(str(error).replace(str(copy), str(given)).removesuffix(f"; {WITHOUT_TOWER}")) from error
    except OSError as error:
        raise RequestError(f"cannot read {given}: {error.strerror}") from error


def _check(served: ModelSpec, copy: Path, config: EngineConfig) -> Update:
    tensors = _tensors_in(sorted(copy.iterdir()))
    _require_finite(tensors)
    has_head = served.draft_footprint != NOTHING and config.speculative.wants_head
    # A cache that was laid out without a draft head has no room for one, so not even a restarted worker may load it.
    dims = served.dims if has_head else replace(served.dims, possible_head=None)
    warnings = []
    for part, is_loaded in ((HEAD, dims.possible_head), (TOWER, served.vision)):
        if is_loaded and not _of_part(part, tensors):
            _carry_over(part, served, copy)
            warnings.append(f"the new weights have no {part}, so the one that was loaded stays")
    _write_index(copy)
    spec = weighed(replace(served, dims=dims, weights_copy=copy, marks=served.marks & {Mark.NULL_ROPE}))
    _rehearse(spec)
    if spec.footprint.nbytes(config.itemsize) > SIZE_SLACK * served.footprint.nbytes(config.itemsize):
        raise StartupError("the new weights need more memory than the served ones: they are quantised or tied less")
    # Sizes go on being compared with the first version's, for which the memory was planned.
    return Update(_identified(replace(spec, footprint=served.footprint)), warnings)


def _compare_config(served: ModelSpec, path: Path) -> None:
    """Refuses a config that would compute anything else from the same tensors. Some trainers save none."""
    if not path.exists():
        return
    new = read_spec(path, served.name, served.overrides)
    aspects: dict[str, Callable[[ModelSpec], object]] = {
        "architecture": lambda spec: spec.model_type,
        "layers and sizes": lambda spec: replace(spec.dims, possible_head=None, draft_head=None),
        "RoPE": lambda spec: spec.ropes,
        "quantisation": lambda spec: spec.scheme,
    }
    for aspect, of in aspects.items():
        if of(new) != of(served):
            raise StartupError(f"{path} differs from the served model's config in its {aspect}")


def _shards_in(folder: Path) -> list[Path]:
    names = shard_names(folder)
    if not names:
        raise StartupError(f"{folder} has no {WEIGHTS_FILE} and no index of shards")
    if outside := [name for name in names if Path(name).name != name]:
        raise StartupError(f"{folder / INDEX_FILE} names {outside[0]!r}, which is not in its folder")
    return [folder / name for name in names]


def _tensors_in(files: list[Path]) -> list[StoredTensor]:
    return [stored for file in files for stored in read_header(file)]


def _of_part(part: str, tensors: list[StoredTensor]) -> list[StoredTensor]:
    return [stored for stored in tensors if PARTS[part].match(stored.name)]


def _require_finite(tensors: list[StoredTensor]) -> None:
    for stored in tensors:
        has_floats = stored.dtype in FLOATS and stored.end > stored.start
        if has_floats and not all(bound.isfinite() for bound in stored.read().aminmax()):
            raise StartupError(f"{stored.name} holds a NaN or an infinity, as after a run that has diverged")


def _carry_over(part: str, served: ModelSpec, copy: Path) -> None:
    path = copy / f"kept-{part.replace(' ', '-')}.safetensors"
    try:
        with verified(served.identity, weight_files(served)):
            tensors = _of_part(part, _tensors_in(_shards_in(served.weights_folder)))
            save_file({stored.name: stored.read() for stored in tensors}, path)
    except StartupError as error:
        cause = "the files that the loaded one came from have changed; enable_weight_updates keeps a copy of them"
        raise StartupError(f"the new weights have no {part}, and {cause}") from error
    except SafetensorError as error:
        raise UnavailableError(f"cannot write {path}: {first_line(error)}") from error


def _write_index(folder: Path) -> None:
    files = {stored.name: stored.file.name for stored in _tensors_in(sorted(folder.iterdir()))}
    (folder / INDEX_FILE).write_text(json.dumps({"weight_map": files}))


def _identified(spec: ModelSpec) -> ModelSpec:
    files = weight_files(spec)
    return replace(spec, identity=spec.identity._replace(weights=digest_of(files), stamps=tuple(map(Stamp.of, files))))


def _rehearse(spec: ModelSpec) -> None:
    """Runs the loader itself, which finds any tensor that is missing, misshapen or left over."""

    def refuse(warning: str) -> None:
        raise StartupError(warning.replace(", and is left out", ""))

    spec = spec.with_draft_head(spec.dims.possible_head)
    load_model(spec, open_weights(spec), _Rehearsal(torch.device("cpu"), torch.float32), refuse, ALONE)


class _Rehearsal(Kernels):
    """Keeps no matrix."""

    runs_models = False

    def pack(self, matrix: Matrix, activation: Activation = Activation.NONE, sensitive: bool = False) -> Weight:
        *_, rows, inputs = matrix.shape
        return Weight(torch.empty(0), rows // activation.rows_per_output, inputs, activation)
