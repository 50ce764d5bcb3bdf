"""The kernels' tiles. They are chosen to fit registers and shared memory, and none has been timed on a GPU."""

from typing import NamedTuple

import torch
from triton import cdiv

from warmstate.kernels.interface import Batch

MAX_SPLIT_ROWS = 256  # a product with more has enough tiles to fill a GPU
BUSY_WARPS = 4096  # enough to keep a large GPU's memory busy
MIN_FLASH_TOKENS = 256  # a shorter row would not repay the copy of its KV
MAX_SHORT_TOKENS = 16  # a decode with all its drafts
ANY_LENGTH = 1 << 30


class MatmulTile(NamedTuple):
    rows: int
    columns: int
    depth: int  # at most a block of FP8
    warps: int
    stages: int


class AttentionTile(NamedTuple):
    """It serves the rows with `fewest_tokens` to `most_tokens` new tokens."""

    fewest_tokens: int
    most_tokens: int
    queries: int
    keys: int
    warps: int
    stages: int
    busy_programs: int  # enough to fill a large GPU

    def most_tiles(self, batch: Batch, group: int) -> int:
        """Bounds the number of tiles of queries for one KV head, by sizes that are fixed when a graph is captured."""
        tokens = len(batch.token_ids)
        rows = min(batch.num_rows, tokens // self.fewest_tokens)
        longest = min(batch.max_query_length, self.most_tokens)
        return min(rows * cdiv(longest * group, self.queries), rows + tokens * group // self.queries)


FEW_ROWS = MatmulTile(16, 32, 128, warps=4, stages=4)  # bound by memory, so many loads are in flight
SOME_ROWS = MatmulTile(64, 64, 64, warps=8, stages=3)
MANY_ROWS = MatmulTile(128, 64, 64, warps=8, stages=3)
FLOAT32_ROWS = MatmulTile(16, 32, 32, warps=8, stages=2)  # no tensor cores, so a tile's operands are in registers

SHORT_ROWS = AttentionTile(1, MAX_SHORT_TOKENS, queries=16, keys=32, warps=4, stages=5, busy_programs=512)
LONG_ROWS = AttentionTile(MAX_SHORT_TOKENS + 1, ANY_LENGTH, queries=64, keys=32, warps=4, stages=2, busy_programs=256)
HOPPER_LONG_ROWS = LONG_ROWS._replace(queries=128, keys=64, warps=8)
PICKED_KEYS = AttentionTile(1, ANY_LENGTH, queries=16, keys=32, warps=4, stages=3, busy_programs=512)
FLOAT32_ATTENTION = AttentionTile(1, ANY_LENGTH, queries=16, keys=16, warps=8, stages=1, busy_programs=512)
# A latent is twice as wide as the widest head, and so are a query's sums.
SHORT_LATENTS = SHORT_ROWS._replace(warps=8, stages=3)
LONG_LATENTS = LONG_ROWS._replace(queries=32, warps=8, stages=3)


def for_matmul(rows: int, dtype: torch.dtype) -> MatmulTile:
    if dtype == torch.float32:
        return FLOAT32_ROWS
    if rows <= 2 * FEW_ROWS.rows:
        return FEW_ROWS
    return SOME_ROWS if rows <= MAX_SPLIT_ROWS else MANY_ROWS


def splits(tile: MatmulTile, rows: int, outputs: int, inputs: int) -> int:
    """Gives the number of programs that share a tile's inputs. Each has enough of them to fill its pipeline."""
    warps = cdiv(rows, tile.rows) * cdiv(outputs, tile.columns) * tile.warps
    return int(max(1, min(cdiv(BUSY_WARPS, warps), inputs // (tile.depth * tile.stages))))


def for_experts(mean_rows: float, dtype: torch.dtype) -> MatmulTile:
    if dtype == torch.float32:
        return FLOAT32_ROWS
    if mean_rows <= FEW_ROWS.rows:
        return FEW_ROWS
    return SOME_ROWS if mean_rows <= MANY_ROWS.rows else MANY_ROWS


def for_attention(capability: tuple[int, int], dtype: torch.dtype, has_fp8_kv: bool) -> list[AttentionTile]:
    if dtype == torch.float32:
        return [FLOAT32_ATTENTION]
    if capability == (9, 0):
        return [SHORT_ROWS, HOPPER_LONG_ROWS]
    return [SHORT_ROWS, LONG_ROWS._replace(warps=8) if has_fp8_kv else LONG_ROWS]  # widening takes registers


def for_latents(dtype: torch.dtype) -> list[AttentionTile]:
    return [FLOAT32_ATTENTION] if dtype == torch.float32 else [SHORT_LATENTS, LONG_LATENTS]
