"""A sliding window's ring, and attention over it, however a sequence is cut into steps."""

from dataclasses import replace

import pytest
import torch

from warmstate.kernels.cpu.backend import CpuKernels, instruction_sets
from warmstate.kernels.interface import Batch, BatchRow, Snapshot

CPU, LENGTH, HEADS, KV_HEADS, WIDTH = torch.device("cpu"), 600, 6, 2, 32


class Sequence:
    """Runs in slot 0, which starts dirty, after a row of three tokens that moves it off the edges of the pages."""

    def __init__(self, kernels, window):
        random = torch.Generator().manual_seed(0)
        self.qkv = torch.randn(LENGTH, (HEADS + 2 * KV_HEADS) * WIDTH, generator=random)
        self.kernels, self.length = kernels, 0
        self.rings = torch.full((3, 2, KV_HEADS, window, WIDTH), torch.nan, dtype=kernels.dtype)

    def step(self, end, rejected=0, snapshots=()):
        kernels, kept = self.kernels, end - self.length
        row = BatchRow([0] * (kept + rejected), self.length, 0, self.length > 0, [0], snapshots, kept)
        batch = Batch.of([BatchRow([0] * 3, 0, 1, 0, [0]), row], 2 * LENGTH, CPU)
        qkv = torch.cat([-self.qkv[:3], self.qkv[self.length : end], -self.qkv[:rejected]])
        fresh, in_order = kernels.fresh_pages(self.rings, batch)
        q = kernels.rotate_and_store(qkv, None, None, fresh.fill_(torch.nan), in_order)
        y = kernels.window_attention(q, None, 0.2, fresh, self.rings, batch)
        kernels.advance_windows(fresh, self.rings, replace(batch, kept_lengths=0 * batch.kept_lengths))
        kernels.advance_windows(fresh, self.rings, batch)
        self.length = end
        return y[3 : 3 + kept].clone()


def check_chunks(kernels, window):
    whole = Sequence(kernels, window)
    expected = whole.step(LENGTH)
    cut = Sequence(kernels, window)
    for number, end in enumerate([1, 2, 9, 40, 255, 256, 257, 258, 276, 277, 511, 513, 599, LENGTH]):
        first = cut.length
        assert torch.equal(cut.step(end, rejected=number % 4), expected[first:end]), end
        saving = Sequence(kernels, window)
        saving.step(min(end + 30, LENGTH), snapshots=[Snapshot(end, 2)])
        assert torch.equal(cut.rings[0], saving.rings[2]), end
    assert torch.equal(cut.rings[0], whole.rings[0])


@pytest.mark.parametrize("isa", instruction_sets())
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("window", [1, 21, 256, 300])
def test_results_and_rings_have_the_same_bits_in_any_chunks(isa, dtype, window):
    check_chunks(CpuKernels(dtype, 2, isa=isa), window)
