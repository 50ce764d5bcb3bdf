"""Seeded inputs for every kernel at a model's shapes: for the self-check, tests and benchmarks."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from warmstate.kernels.dims import Dims, LinearDims
from warmstate.kernels.interface import FP8_BLOCK, Batch, BatchRow, Draw, Experts, Matrix, Norm, Rotary, Weight
from warmstate.kernels.reference import Kernels

Case = Callable[[], Sequence[Tensor]]  # runs a kernel; returns its output and what it changed

# (tokens already computed, new tokens): cold and warm prefills, short resumes, and decodes.
MIXED = ((0, 70), (21, 2), (0, 1), (300, 1), (35, 19))
DECODES = ((300, 1), (0, 1), (17, 1))


class Cases:
    """Equal arguments give equal inputs on any back end. Memory that must not be read holds NaN."""

    def __init__(
        self,
        kernels: Kernels,
        dims: Dims,
        rows: Sequence[tuple[int, int]] = MIXED,
        block_size: int = 16,
        outputs: int = 200,
        fp8: bool = False,
    ) -> None:
        self.kernels, self.dims, self.block_size, self.outputs, self.fp8 = kernels, dims, block_size, outputs, fp8
        self._random = torch.Generator().manual_seed(0)
        counts = [-(-(past + new) // block_size) for past, new in rows]
        pages = torch.randperm(sum(counts), generator=self._random).split(counts)
        self.rows = [
            BatchRow([7 * at % outputs for at in range(past, past + new)], past, len(rows) - i, past > 0, own.tolist())
            for i, ((past, new), own) in enumerate(zip(rows, pages, strict=True))
        ]
        self.batch = Batch.of(self.rows, block_size, kernels.device)
        self.tokens = len(self.batch.token_ids)

    @staticmethod
    def names(dims: Dims) -> list[str]:
        """The kernels that a model of these sizes uses."""
        names = ["linear", "embed", "add_rms_norm", "rotate_and_store", "attention", "sample"]
        names += ["causal_conv", "gated_delta", "gated_rms_norm", "copy_slots"] if dims.linear else []
        return names + (["experts"] if dims.experts else [])

    def get(self, name: str) -> Case:
        case: Case = getattr(self, f"_{name}")()
        return case

    def _linear(self) -> Case:
        x, wide = self._input(self.dims.hidden), self._input(self.dims.inner)
        gated = self._weight(2 * self.outputs, self.dims.hidden, gated=True)
        plain = self._weight(self.outputs, self.dims.inner)
        return lambda: [self.kernels.linear(x, gated), self.kernels.linear(wide, plain)]

    def _embed(self) -> Case:
        table = self.kernels.pack(Matrix(self._normal(self.outputs, self.dims.hidden).bfloat16()))
        return lambda: [self.kernels.embed(self.batch.token_ids, table)]

    def _experts(self) -> Case:
        d = self.dims.experts
        assert d
        count, hidden = min(d.count, d.top_k + 3), self.dims.hidden
        gate_up, down = self._weight(count, 2 * d.inner, hidden, gated=True), self._weight(count, hidden, d.inner)
        x, logits, shared = (self._input(width).contiguous() for width in (hidden, count + 1, hidden))
        logits.copy_(logits.argsort(-1) / 4)  # no ties, which back ends may break differently
        return lambda: [self.kernels.experts(x, logits, Experts(gate_up, down, d.top_k, d.renormalize), shared / 8)]

    def _add_rms_norm(self) -> Case:
        residual, delta = (self._input(self.dims.hidden).contiguous() for _ in range(2))
        norm = self._norm(self.dims.hidden)
        return lambda: [*(self.kernels.add_rms_norm(residual, d, norm) for d in (None, delta)), residual]

    def _gated_rms_norm(self) -> Case:
        d = self._linear_dims
        x, gate = (self._input(d.value_heads * d.value_width) for _ in range(2))
        x, norm = x.contiguous(), self._norm(d.value_width)
        return lambda: [self.kernels.gated_rms_norm(x, gate, norm)]

    def _causal_conv(self) -> Case:
        d = self._linear_dims
        x, taps = self._input(d.channels), self._normal(d.taps, d.channels).to(self.kernels.device)
        state = self._slots(d.conv_shape, self.kernels.dtype)
        return lambda: [self.kernels.causal_conv(x, taps, state, self.batch), state]

    def _gated_delta(self) -> Case:
        d = self._linear_dims
        qkv, ba = self._input(d.channels).contiguous(), self._input(2 * d.value_heads)
        decay = torch.stack([-torch.logspace(-3, 0, d.value_heads), self._normal(d.value_heads)])
        decay, state = decay.to(self.kernels.device), self._slots(d.ssm_shape, torch.float32)
        return lambda: [self.kernels.gated_delta(qkv, ba, decay, state, self.batch), state]

    def _copy_slots(self) -> Case:
        d = self._linear_dims
        conv = self._normal(4, 2, *d.conv_shape).to(self.kernels.device, self.kernels.dtype).transpose(0, 1)
        ssm = self._normal(4, 2, *d.ssm_shape).to(self.kernels.device).transpose(0, 1)

        def run() -> list[Tensor]:
            self.kernels.copy_slots(conv, ssm, [(2, 0), (2, 3)])
            return [conv, ssm]

        return run

    def _rotate_and_store(self) -> Case:
        d = self.dims
        qkv, kv = self._input((d.heads + 2 * d.kv_heads) * d.head_width), self._pages()
        norms = (self._norm(d.head_width), self._norm(d.head_width)) if d.linear else None
        rotary = Rotary(torch.logspace(0, -5, d.rotary_width // 2).to(self.kernels.device), 1.1)
        return lambda: [self.kernels.rotate_and_store(qkv, norms, rotary, kv, self.batch), kv]

    def _attention(self) -> Case:
        q, gate = (self._input(self.dims.heads * self.dims.head_width) for _ in range(2))
        q, kv = q.contiguous(), self._pages()
        return lambda: [self.kernels.attention(q, gate if self.dims.linear else None, kv, self.batch)]

    def _sample(self) -> Case:
        settings = [(0, 0, 1, 0), (1, 0, 1, 0), (0.7, 20, 0.8, 0), (1.3, 0, 0.9, 0), (1, 0, 1, 0.05)]
        draws = [Draw(t, int(k), p, floor, 977 * i) for i, (t, k, p, floor) in enumerate(settings)]
        logits = 3 * self._normal(len(draws), self.dims.vocab).to(self.kernels.device)
        return lambda: [self.kernels.sample(logits, draws)]

    @property
    def _linear_dims(self) -> LinearDims:
        assert self.dims.linear
        return self.dims.linear

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._random)

    def _input(self, width: int) -> Tensor:
        """A column slice, as a projection's parts are."""
        return self._normal(self.tokens, width + 16).to(self.kernels.device, self.kernels.activation_dtype)[:, 16:]

    def _norm(self, width: int) -> Norm:
        return Norm((1 + self._normal(width) / 8).to(self.kernels.device), 1e-6)

    def _weight(self, *shape: int, gated: bool = False) -> Weight:
        values = self._normal(*shape)
        if not self.fp8:
            return self.kernels.pack(Matrix((values / shape[-1] ** 0.5).bfloat16()), gated)
        scales = self._normal(*shape[:-1], -(-shape[-1] // FP8_BLOCK)).abs() / shape[-1] ** 0.5
        return self.kernels.pack(Matrix(values.to(torch.float8_e4m3fn), scales), gated)

    def _slots(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        state = torch.full((len(self.rows) + 1, 2, *shape), torch.nan)
        for row in self.rows:
            if row.has_initial_state:
                state[row.slot, 1] = self._normal(*shape)
        return state.to(self.kernels.device, dtype)[:, 1]

    def _pages(self) -> Tensor:
        kv = self._normal(len(self.batch.pages), 2, self.dims.kv_heads, self.block_size, self.dims.head_width)
        for row in self.rows:
            kv[row.pages[-1], :, :, (row.start + len(row.token_ids) - 1) % self.block_size + 1 :] = torch.nan
        return torch.stack([kv, kv], dim=1).to(self.kernels.device, self.kernels.dtype)[:, 1]
