"""Seeded batches, weights and caches to run kernels on."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from warmstate.kernels.deltas import ENTRY_WORDS, Deltas, Factors, Piece, Selection, upload
from warmstate.kernels.formats import FP8_BLOCK, GGUF_BLOCKS, Format
from warmstate.kernels.formats.matrix import Matrix
from warmstate.kernels.formats.quants import MatrixPart
from warmstate.kernels.interface import AXES, Batch, BatchRow, Snapshot
from warmstate.kernels.params import (
    Activation,
    Groups,
    Norm,
    Rotary,
    SparseDims,
    Weight,
)
from warmstate.kernels.reference import Kernels

Rows = Sequence[tuple[int, int]]  # for each row, its tokens that are already computed and its new ones

MIXED = ((0, 70), (21, 2), (0, 1), (300, 1), (35, 19))  # cold and warm prefills, short resumes, and decodes
DECODES = ((300, 1), (0, 1), (17, 1))
DRAFTS = ((300, 5), (9, 1), (17, 4), (0, 0))  # decodes with their drafts, and an empty row as padding
LONG = ((0, 530), (600, 20), (700, 1))  # for the largest tiles, and a prefill whose keys are split

# Where a GGUF block has its fp16 numbers, and the scale at which random bits give weights of about 1.
_HALVES = {
    Format.Q4_0: ((0,), 1 / 4),
    Format.Q4_1: ((0, 1), 1 / 8),
    Format.Q5_0: ((0,), 1 / 8),
    Format.Q5_1: ((0, 1), 1 / 16),
    Format.Q8_0: ((0,), 1 / 64),
    Format.Q2_K: ((40, 41), 1 / 16),
    Format.Q3_K: ((54,), 1 / 32),
    Format.Q4_K: ((0, 1), 1 / 256),
    Format.Q5_K: ((0, 1), 1 / 512),
    Format.Q6_K: ((104,), 1 / 1024),
    Format.IQ2_XXS: ((0,), 1 / 64),
    Format.IQ2_XS: ((0,), 1 / 64),
    Format.IQ2_S: ((0,), 1 / 64),
    Format.IQ3_XXS: ((0,), 1 / 128),
    Format.IQ3_S: ((0,), 1 / 128),
    Format.IQ4_NL: ((0,), 1 / 64),
    Format.IQ4_XS: ((0,), 1 / 1024),
}
SWIGLU_LIMIT = 1.5  # which many factors reach
TOP_KS = 5, 66  # of groups, at most, so that short rows choose: within one split of keys, and in two


class Inputs:
    """Equal arguments give equal inputs on any back end. Memory that must not be read holds NaN.

    With `snapshots`, each row asks for its state after its first token, half way and at its end.
    With `rejects`, each row keeps only the first half of its tokens, rounded down.
    With `is_captured`, the host does not know the batch's rows, as in a graph.
    """

    def __init__(
        self,
        kernels: Kernels,
        rows: Rows = MIXED,
        block_size: int = 16,
        outputs: int = 208,
        format: Format = Format.DENSE,
        snapshots: bool = False,
        rejects: bool = False,
        is_captured: bool = False,
    ) -> None:
        self.kernels, self.block_size, self.outputs, self.format = kernels, block_size, outputs, format
        self._random = torch.Generator().manual_seed(0)
        counts = [-(-(past + new) // block_size) for past, new in rows]
        pages = torch.randperm(sum(counts), generator=self._random).split(counts)
        self.num_slots = len(rows) + 1
        self.rows: list[BatchRow] = []
        for i, (past, new) in enumerate(rows):
            token_ids = [7 * at % outputs for at in range(past, past + new)]
            points = sorted({1, (new + 1) // 2, new}) if snapshots and new else []
            wanted = [Snapshot(point, self.num_slots + j) for j, point in enumerate(points)]
            self.num_slots += len(wanted)
            kept = new // 2 if rejects else None
            self.rows.append(BatchRow(token_ids, past, len(rows) - i, past > 0, pages[i].tolist(), wanted, kept))
        self.batch = Batch.of(self.rows, block_size, kernels.device)
        if is_captured:
            self.batch = replace(self.batch, rows=())

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._random)

    def parameter(self, *shape: int) -> Tensor:
        return self.normal(*shape).to(self.kernels.device)

    def columns(self, width: int) -> Tensor:
        """Makes activations that are a column slice, as a projection's parts are."""
        wider = self.normal(len(self.batch.token_ids), width + 16)
        return wider.to(self.kernels.device, self.kernels.activation_dtype)[:, 16:]

    def contiguous(self, width: int) -> Tensor:
        return self.columns(width).contiguous()

    def norm(self, width: int) -> Norm:
        return Norm(1 + self.parameter(width) / 8, 1e-6)

    def rotation(self, width: int) -> tuple[Rotary | None, Batch]:
        """Gives RoPE for so many dimensions, if any, and the batch with positions as inside an image."""
        device, positions = self.kernels.device, self.batch.rotary_positions
        frequencies = torch.logspace(0, -5, width // 2).to(device)
        axes = (torch.arange(len(frequencies), dtype=torch.int32) % AXES).to(device)
        shifts = (torch.arange(len(positions), dtype=torch.int32) % 5).to(device)
        rotary = Rotary(frequencies, axes, 1.1) if width else None
        return rotary, replace(self.batch, rotary_positions=positions + shifts)

    def weight(self, *shape: int, activation: Activation = Activation.NONE, limited: bool = False) -> Weight:
        *experts, outputs, inputs = shape
        stored = *experts, outputs * activation.rows_per_output, inputs
        weight = self.kernels.pack(random_matrix(self.format, stored, self._random), activation)
        return replace(weight, limit=SWIGLU_LIMIT) if limited else weight

    def adapted(self, weight: Weight, experts: int = 1) -> Weight:
        """Gives the rows two adapters and none, in turn. The first has two modules, and leaves some outputs alone."""
        kernels, outputs = self.kernels, torch.arange(weight.rows)
        selection = Selection(len(self.batch.token_ids), kernels.device)
        selection.set([(1 + row) % 3 for row in range(len(self.rows))], [len(row.token_ids) for row in self.rows])
        deltas = Deltas(selection, torch.zeros(3, ENTRY_WORDS, dtype=torch.int64, device=kernels.device), 24)
        for place, modules in (1, [(outputs[:9], 3), (outputs[9:-20], 18)]), (2, [(outputs, 8)]):
            pieces = [
                Piece(
                    own,
                    self.normal(experts, rank, weight.inputs) / weight.inputs**0.5,
                    self.normal(experts, len(own), rank) / rank**0.5,
                )
                for own, rank in modules
            ]
            [deltas.factors[place]] = upload([Factors.pack(pieces, weight.rows, kernels.dtype)], kernels.device)
            deltas.table[place] = torch.tensor(deltas.factors[place].entry)
        return replace(weight, deltas=deltas)

    def slots(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Makes one layer's state in every slot, with a gap between slots."""
        state = torch.full((self.num_slots, 2, *shape), torch.nan)
        for row in self.rows:
            if row.has_initial_state:
                state[row.slot, 1] = self.normal(*shape)
        return state.to(self.kernels.device, dtype)[:, 1]

    def pages(self, kv_heads: int, head_dim: int) -> Tensor:
        """Makes one layer's KV in every page, with a gap between pages."""
        kv = self.normal(len(self.batch.pages), 2, kv_heads, self.block_size, head_dim)
        for row in self.rows:
            used = (row.start + len(row.token_ids) - 1) % self.block_size + 1
            kv[list(row.pages[-1:]), :, :, used:] = torch.nan
        return torch.stack([kv, kv], dim=1).to(self.kernels.device, self.kernels.kv_dtype)[:, 1]

    def groups(self, dims: SparseDims) -> list[Groups]:
        """Gives the layer's groups, cut down to fit these pages and rows."""
        size, top_k, first = dims.groups
        return [Groups(math.gcd(size, self.block_size), few, first) for few in sorted({min(top_k, k) for k in TOP_KS})]

    def index_keys(self, width: int, groups: Groups) -> Tensor:
        """Makes one layer's index keys in every page. They are whole numbers, so that scores are exact and tie."""
        by_token = self.pages(1, width)[:, :, 0].float().round()
        last = (groups.first - 1) % groups.size
        return by_token[:, :, last :: groups.size].contiguous().to(self.kernels.kv_dtype)[:, 1]


def random_matrix(format: Format, shape: tuple[int, ...], random: torch.Generator) -> Matrix:
    """Makes weights that keep the size of their inputs. Rows must be whole blocks of the format."""
    *rows, inputs = shape
    size = inputs**-0.5

    def normal(*last: int) -> Tensor:
        return torch.randn(*rows, *last, generator=random)

    def below(limit: int, *last: int) -> Tensor:
        return torch.randint(limit, (*rows, *last), dtype=torch.uint8, generator=random)

    if format is Format.DENSE:
        return Matrix((normal(inputs) * size).bfloat16())
    if format is Format.FP8:
        return Matrix.fp8(normal(inputs).to(torch.float8_e4m3fn), normal(-(-inputs // FP8_BLOCK)).abs() * size)
    if format is Format.INT4:
        scales = (normal(inputs // 32) * size / 8).bfloat16()
        return Matrix.int4(below(256, inputs // 2), scales, below(17, inputs // 32))
    if format is Format.NVFP4:
        scales = below(127, inputs // 16).view(torch.float8_e4m3fn)
        return Matrix.nvfp4(below(256, inputs // 2), scales, normal(1) * size / 256)
    block, (places, scale) = GGUF_BLOCKS[format], _HALVES[format]
    blocks = below(256, inputs // block.inputs, block.bytes)
    for place in places:
        blocks.view(torch.float16)[..., place] = normal(inputs // block.inputs) * size * scale
    return Matrix(MatrixPart(format, blocks.flatten(-2)))
