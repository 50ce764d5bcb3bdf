"""Finds each of transformers' tensors in a GGUF file, by the names that the file's architecture declares."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from warmstate.runtime.protocol.errors import StartupError
from warmstate.runtime.protocol.values import Json
from warmstate.runtime.weights.gguf.architecture import ROPE_DIVISORS, Architecture, Keys, Names, Order, Piece
from warmstate.runtime.weights.gguf.config import architecture_of, model_config
from warmstate.runtime.weights.gguf.file import GgufFile, GgufTensor

SCALE_SUFFIXES = (".scale", ".input_scale")  # these go with a matrix, and are no tensors of the model


class Located(NamedTuple):
    """A piece, with the stored tensor that holds it."""

    stored: GgufTensor
    piece: Piece

    @property
    def shape(self) -> tuple[int, ...]:
        *outer, width = self.stored.shape
        if self.piece.transposed:
            return (*outer[:-1], width, outer[-1])
        rows, columns = self.piece.rows, self.piece.columns
        return (*(outer if rows is None else [len(rows)]), width if columns is None else len(columns))

    @property
    def is_as_stored(self) -> bool:
        """Whether it is whole rows with the stored values, so that their blocks can be kept."""
        return not (self.piece.restore or self.piece.transposed) and self.shape[-1] == self.stored.shape[-1]

    @property
    def moved_columns(self) -> Tensor | None:
        columns = self.piece.columns
        return None if columns is None or _is_run(columns) else torch.from_numpy(columns)

    def read(self) -> Tensor:
        """Reads its rows, in its order, as they are stored."""
        rows = self.piece.rows
        if rows is None:
            return self.stored.read(range(self.stored.rows))
        first = int(rows.min())
        run = self.stored.read(range(first, int(rows.max()) + 1))
        return run if _is_run(rows) else run.index_select(0, torch.from_numpy(rows - first))


def locate_tensors(file: GgufFile, known: Mapping[str, Architecture]) -> dict[str, list[Located]]:
    """Gives the parts of every tensor, by its name in transformers. One that has no such name is a `StartupError`."""
    architecture, keys = architecture_of(file, known), Keys(file)
    config = model_config(file, architecture)
    unread = (ROPE_DIVISORS, *architecture.unread)
    if not architecture.draft_head:
        unread += tuple(f"blk.{depth}." for depth in range(keys.layers, keys["block_count"]))
    left = {
        name: stored
        for name, stored in file.tensors.items()
        if not name.startswith(unread) and not name.endswith(SCALE_SUFFIXES)
    }
    found = defaultdict(list)
    for block, at, names in _tables(architecture, config, keys):
        for key, entry in names.items():
            suffix = "" if block + key in left else ".weight"
            if stored := left.pop(block + key + suffix, None):
                pieces = [Piece(entry)] if isinstance(entry, str) else entry if isinstance(entry, list) else [entry]
                _check_sizes(stored, pieces)
                for piece in pieces:
                    found[at + piece.name + suffix].append(Located(stored, piece))
    if unknown := next(iter(left.values()), None):
        raise StartupError(f"{unknown.file} has an unknown tensor, {unknown.name}")
    return dict(found)


def _tables(architecture: Architecture, config: Json, keys: Keys) -> Iterator[tuple[str, str, Names]]:
    """Gives each table of names, after what its stored names and transformers' start with."""
    yield "", "", architecture.outside(config) if callable(architecture.outside) else architecture.outside
    for depth in range(keys.layers):
        yield f"blk.{depth}.", f"model.layers.{depth}.", architecture.layer(config, depth)
    if architecture.draft_head:
        for depth in range(keys.layers, keys["block_count"]):
            yield f"blk.{depth}.", "", architecture.draft_head(config)
            yield f"blk.{depth}.", f"mtp.layers.{depth - keys.layers}.", architecture.layer(config, depth)


def _check_sizes(stored: GgufTensor, pieces: list[Piece]) -> None:
    """Pieces that choose rows or columns must have all of them between them."""
    rows = sum(len(piece.rows) for piece in pieces if piece.rows is not None)
    columns = sum(len(piece.columns) for piece in pieces if piece.columns is not None)
    for implied, size in ((rows, stored.rows), (columns, stored.shape[-1])):
        if implied not in (0, size):
            found = f"{stored.name} has shape {list(stored.shape)}"
            raise StartupError(f"{found}, but the metadata implies a size of {implied}")


def _is_run(order: Order) -> bool:
    return bool((np.diff(order) == 1).all())
