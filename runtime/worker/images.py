"""Gives a row what its sequence's images change: their features in place of embeddings, and RoPE's positions.

An image that begins at position p gives its cell (y, x) the triple (p, p + y, p + x), and text goes on from
p + max(rows, columns). So each image shifts all that follows it, even one that lies inside the hit.
"""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from warmstate.kernels.interface import ImageTokens
from warmstate.runtime.models.vision.tower import Tower, TowerRun
from warmstate.runtime.protocol.images import PromptImage
from warmstate.runtime.protocol.step import Row, RowResult
from warmstate.runtime.protocol.tower import ImageOrder, KeptFeatures


class SequenceImages:
    """The images of a running sequence."""

    def __init__(self, images: Sequence[PromptImage]) -> None:
        self.all = list(images)
        self.run: TowerRun | None = None  # of the image that its rows have reached. Holding it keeps it alive.
        self._ends = [image.end for image in images]
        shifts = (max(image.rows, image.columns) - image.rows * image.columns for image in images)
        self._shifts = list(accumulate(shifts, initial=0))  # after each number of images

    def pass_image(self, index: int) -> None:
        """Frees an image's pixels, and its features unless another sequence is still at it."""
        self.all[index], self.run = replace(self.all[index], patches=None), None

    def rotary_shifts(self, start: int, end: int) -> int | NDArray[np.int32]:
        """Gives `BatchRow.rotary_shifts` for these tokens."""
        passed = bisect_right(self._ends, start)
        if passed == len(self.all) or end <= self.all[passed].start:
            return self._shifts[passed]
        shifts = np.full((end - start, 3), self._shifts[passed], np.int32)
        for index in range(passed, len(self.all)):
            image = self.all[index]
            if image.start >= end:
                break
            first, last = max(start, image.start), min(end, image.end)
            cells = np.arange(first, last) - image.start
            places = np.stack([0 * cells, *np.divmod(cells, image.columns)], axis=1)
            shifts[first - start : last - start] += places - cells[:, None]
            shifts[last - start :] = self._shifts[index + 1]
        return shifts


class TowerRunner:
    """Carries out rows' orders for the tower. It does whatever an order still needs, so a skipped row does no harm."""

    def __init__(self, tower: Tower) -> None:
        self._tower = tower
        self._runs = WeakValueDictionary[bytes, TowerRun]()
        self._kept = KeptFeatures[Tensor]()

    def tokens_for(self, row: Row, images: SequenceImages, result: RowResult) -> list[ImageTokens]:
        """Gives the features of the row's tokens that belong to images."""
        tokens, end = [], row.start + row.num_tokens
        for order in row.images:
            image = images.all[order.index_in_prompt]
            first, last = max(row.start, image.start), min(end, image.end)
            features = self._kept.get(order.name, image.end - first)
            if features is None:
                features = self._advance(order, images, result)
            if features is not None and first < last:
                cut = features[first - image.end :]  # counted from the end, which is all that may have been kept
                tokens.append(ImageTokens(first - row.start, cut[: last - first]))
            if features is not None and end >= image.end:
                images.pass_image(order.index_in_prompt)
                if order.kept_cells:
                    self._kept.put(order.name, features[-order.kept_cells :].clone())
        return tokens

    def _advance(self, order: ImageOrder, images: SequenceImages, result: RowResult) -> Tensor | None:
        run = self._runs.get(order.name)
        if run is None:
            run = self._runs[order.name] = TowerRun(self._tower, images.all[order.index_in_prompt])
            result.tower_runs += 1
        images.run = run
        run.advance(order.share)
        return run.features
