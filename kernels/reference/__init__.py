"""The kernel interface, and its meaning in plain PyTorch. The longer definitions lie beside this file.

A back end is a subclass in a folder of its own that overrides what it can do faster.
Activations are [tokens, width] and may be column slices of a wider tensor.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from warmstate.kernels.formats import Format, Quantization
from warmstate.kernels.formats.matrix import Matrix
from warmstate.kernels.formats.quants import INT4_GROUP, round_to_int4
from warmstate.kernels.formats.table import Table
from warmstate.kernels.interface import Batch, Event, HostEvent
from warmstate.kernels.params import (
    UNSCALED,
    Activation,
    Conv,
    Experts,
    GatedNorm,
    Gelu,
    Groups,
    KernelCase,
    KvScales,
    LayerNorm,
    NgramGate,
    NgramHash,
    Norm,
    Recurrence,
    Rotary,
    Weight,
)
from warmstate.kernels.reference import linear_state, paged, products, sparse, windows
from warmstate.kernels.sampling import NO_EDIT, Draw, Edit, edit_row, gumbel_sample

T = TypeVar("T")


class CaptureError(Exception):
    """A forward cannot be captured, because its graph would leave part of it out."""


class Kernels:
    name = "reference"
    # The numbers of tokens that are worth a graph: in a step of decodes, and in one with prompts.
    graph_sizes: tuple[int, ...] = ()
    mixed_graph_sizes: tuple[int, ...] = ()
    capturable_references: tuple[str, ...] = ()  # the kernels whose reference version a graph can hold
    runs_models = True  # false if it only takes a model's tensors, to have the loader check them
    is_asynchronous = False  # whether the host goes on while kernels run
    rounds_inputs = False  # of some products, to FP8
    varies_by_size = False  # whether large batches run other code, which the self-check must then reach
    embeds_gated = True  # whether `embed` can read the rows of a SwiGLU weight
    checked_formats: tuple[Format, ...] = ()  # those that the self-check must add to reach all of `matmul`

    def __init__(self, device: torch.device, dtype: torch.dtype, quantization: Quantization | None = None) -> None:
        self.device = device
        self.quantization = quantization  # the reference rounds to int4, and not to int8
        self.dtype = dtype  # of weights and the conv window
        self.kv_dtype = dtype  # or FP8
        self.warnings: list[str] = []
        self.activation_dtype = torch.float32 if device.type == "cpu" else dtype

    def capture(self, run: Callable[[], T]) -> Callable[[], T]:
        """Captures `run` as a graph. Gives the function that launches it, on whatever its input tensors hold by then.

        A result is good until the next launch of any graph. Capturing may call `run`.
        Raises `CaptureError` if `run` does something that the back end cannot capture.
        """
        return run

    def release_model(self) -> None:
        """Gives back the memory of a model and its graphs, once nothing refers to them, before another is loaded."""

    def record_event(self) -> Event:
        """Marks the end of the work that has been queued so far."""
        if self.device.type != "cuda":
            return HostEvent()
        event: Event = torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))
        return event

    @classmethod
    def release_unused(cls) -> None:
        """Gives the system back what the back end still holds for models that are gone."""
        torch.cuda.empty_cache()

    def to_host(self, tensor: Tensor) -> Tensor:
        """Queues a copy, which may be read once a later event has been reached."""
        return tensor.to("cpu", non_blocking=True)

    def call_torch(self, function: Callable[..., object], *tensors: Tensor) -> None:
        """Calls a function that is no kernel, such as a collective, in a way that a graph can hold.

        The function writes its results into the tensors, and may use no other tensor of the forward.
        """
        function(*tensors)

    def empty(self, rows: int, width: int, dtype: torch.dtype | None = None) -> Tensor:
        """Allocates an activation, or a tensor of another type whose rows are multiples of four bytes."""
        return torch.empty(rows, width, dtype=dtype or self.activation_dtype, device=self.device)

    def stand_bys(self, kernel: str) -> Iterator[str]:
        """Switches a kernel that failed its check to each other fast version in turn, and names it."""
        return iter(())

    def choose(self, cases: Sequence[KernelCase], heads: tuple[Weight, Weight] | None, has_graphs: bool) -> None:
        """Finds the fastest of the back end's ways to run a loaded model. `heads` are its head and a coarse copy."""

    def pack(self, matrix: Matrix, activation: Activation = Activation.NONE, sensitive: bool = False) -> Weight:
        """Copies a matrix into the back end's layout. A `sensitive` one is never rounded to int4."""
        *_, rows, inputs = matrix.shape
        rounded = Matrix(*(round_to_int4(part, self._int4_group(sensitive)) for part in matrix.parts))
        data = rounded.widened().to(self.device, self.dtype, copy=True)
        return Weight(data, rows // activation.rows_per_output, inputs, activation)

    def pack_unrounded(self, matrix: Matrix) -> Weight:
        """Packs a matrix as if there were no `quantization`."""
        return self.pack(matrix, sensitive=True)

    def pack_coarse(self, matrix: Matrix) -> Weight | None:
        """Packs a smaller, less exact copy, for drafting. Gives None if the back end has no such format."""
        return None

    def likely_logits(self, x: Tensor, head: Weight, coarse: Weight) -> Tensor:
        """Gives logits for drafting, of which only the highest need be exact."""
        logits = self.matmul(x, coarse)
        self.refine_logits(logits, x, head)
        return logits

    def refine_logits(self, logits: Tensor, x: Tensor, weight: Weight) -> None:
        """Takes the product with a coarse copy. Its highest logits become the weight's, and others may become -inf."""
        logits.copy_(self.matmul(x, weight))

    def embed(self, token_ids: Tensor, weight: Weight, scale: float = 1.0) -> Tensor:
        x = F.embedding(token_ids, weight.data).to(self.activation_dtype)
        return x if scale == 1 else x * scale

    def matmul(self, x: Tensor, weight: Weight) -> Tensor:
        """Multiplies by the weight, adds each row's delta, and applies the weight's activation."""
        return products.matmul(x, weight)

    def matmul_by_head(self, x: Tensor, weight: Weight) -> Tensor:
        """Multiplies each head's columns by its own matrix. A weight holds heads as it would hold experts."""
        heads = x.split_with_sizes([weight.inputs] * len(weight.data), dim=1)
        return torch.cat([products.matmul(own, weight, head) for head, own in enumerate(heads)], dim=1)

    def experts(self, x: Tensor, router_logits: Tensor, experts: Experts, shared: Tensor | None) -> Tensor:
        """Mixes each token's top experts, and adds `shared`. A router logit past the experts' own gates that."""
        return products.experts(x, router_logits, experts, shared)

    def add(self, x: Tensor, delta: Tensor, scale: float = 1.0) -> None:
        """Adds `scale * delta` to `x` in place. Both are contiguous."""
        x.add_(delta, alpha=scale)

    def scale(self, x: Tensor, factor: float) -> None:
        """Multiplies `x` in place."""
        x.mul_(factor)

    def concat(self, left: Tensor, right: Tensor) -> Tensor:
        """Puts two contiguous activations of one shape side by side."""
        return torch.cat([left, right], dim=1)

    def rms_norm(self, x: Tensor, norm: Norm) -> None:
        """Normalises `x` in place."""
        x.copy_(paged.rms_norm(x, norm))

    def add_rms_norm(self, residual: Tensor, delta: Tensor | None, norm: Norm, scale: float = 1.0) -> Tensor:
        """Adds `scale * delta` to `residual` in place, and returns the sum's norm."""
        if delta is not None:
            residual.add_(delta, alpha=scale)
        return paged.rms_norm(residual, norm).to(residual.dtype)

    def spread_streams(self, x: Tensor, count: int) -> Tensor:
        """Puts `count` copies of a contiguous `x` side by side."""
        return x.repeat(1, count)

    def write_streams(
        self, streams: Tensor, count: int, write: tuple[Tensor, Tensor] | None, norm: Norm | None
    ) -> Tensor:
        """Adds `2 * sigmoid(gate) * delta` to each stream in place, for a `write` of (delta, gates [tokens, count]).

        Returns the streams, each normalised by itself if there is a `norm`. That is as wide as all of them.
        """
        each = streams.view(len(streams), count, -1)
        if write:
            delta, gates = write
            each += 2 * gates.float().sigmoid()[:, :, None] * delta[:, None]
        if not norm:
            return streams
        return (F.rms_norm(each.float(), each.shape[2:], eps=norm.eps).flatten(1) * norm.weight).to(streams.dtype)

    def mix_streams(self, streams: Tensor, logits: Tensor, count: int) -> Tensor:
        """Adds up the streams, each value times the sigmoid of its logit. Both are contiguous."""
        return (streams * logits.float().sigmoid()).view(len(streams), count, -1).sum(1).to(streams.dtype)

    def silu(self, x: Tensor) -> None:
        """Applies SiLU in place."""
        F.silu(x, inplace=True)

    def gated_rms_norm(self, x: Tensor, gate: Tensor, norm: GatedNorm) -> Tensor:
        """Normalises each group of columns, and multiplies by the gate's SiLU or sigmoid before or after."""
        gate = gate.float().sigmoid() if norm.sigmoid else F.silu(gate.float())
        y = x * gate if norm.gate_first else x.float()
        if norm.normalizes:
            y = F.rms_norm(y.unflatten(1, (-1, norm.group_size)), [norm.group_size], eps=norm.eps).flatten(1)
        y = y * norm.weight
        return (y if norm.gate_first else y * gate).to(x.dtype)

    def causal_conv(
        self,
        x: Tensor,
        conv: Conv,
        state: Tensor,
        batch: Batch,
        gates: tuple[Tensor, Tensor] | None = None,
        silu: bool = True,
    ) -> Tensor:
        """Runs a depthwise conv, and updates `state` [slots, conv_kernel - 1, channels] and its snapshots.

        The result is conv(x), through `silu` if that is set. With `gates` (B, C), which have x's
        strides, it is C * conv(B * x).
        """
        return linear_state.causal_conv(x, conv, state, batch, gates, silu)

    def recurrence(
        self, qkv: Tensor, gates: Tensor, rule: Recurrence, state: Tensor, batch: Batch, channels: Tensor | None = None
    ) -> Tensor:
        """Runs S = a * S + k u^T and y = S^T q. Updates `state` [slots, heads, key dim, value dim] and its snapshots.

        The gated delta rule has u = beta * (v - S^T k), unit q and k, and `gates` [beta's logits, dt].
        KDA is that rule with `gates` [beta's logits], and in `channels` a dt for each row of S.
        Mamba-2 has u = dt * v, adds skip * v to y, and has `gates` [dt].
        """
        return linear_state.recurrence(qkv, gates, rule, state, batch, channels)

    def hash_ngrams(self, hash: NgramHash, recent: Tensor, batch: Batch) -> Tensor:
        """Gives each token's row of a table for each head, as int32. Padding gets row 0.

        It updates `recent` [slots, RECENT_TOKENS], the last token ids, and its snapshots.
        """
        return linear_state.hash_ngrams(hash, recent, batch)

    def read_rows(self, table: Table, picked: Tensor) -> Tensor:
        """Puts each token's rows of the table side by side."""
        y = self.empty(len(picked), picked.shape[1] * table.width)
        self.call_torch(table.read, y, picked)
        return y

    def gate_ngrams(self, x: Tensor, keys_and_value: Tensor, gate: NgramGate) -> tuple[Tensor, Tensor]:
        """Gives each stream of `x` the value, gated by how well its key matches the stream, and that normed.

        Both inputs are contiguous.
        """
        width = keys_and_value.shape[1] - x.shape[1]

        def normed(streams: Tensor) -> Tensor:
            return F.rms_norm(streams.float().unflatten(1, (-1, width)), [width], eps=gate.eps)

        keys, value = keys_and_value.tensor_split([-width], dim=1)
        scores = (normed(x) * normed(keys) * gate.score_weight.view(-1, width)).sum(2, keepdim=True) / math.sqrt(width)
        y = ((scores.abs().clamp(min=1e-6).sqrt() * scores.sign()).sigmoid() * value[:, None]).flatten(1)
        return y.to(x.dtype), (normed(y).flatten(1) * gate.conv_weight).to(x.dtype)

    def rotate_and_store(
        self,
        qkv: Tensor,
        norms: tuple[Norm, Norm] | None,
        rotary: Rotary | None,
        kv: Tensor,
        batch: Batch,
        kv_scales: KvScales = UNSCALED,
    ) -> Tensor:
        """Norms and rotates q and k, writes k and v to `kv` [pages, 2, heads, block, width], returns q."""
        return paged.rotate_and_store(qkv, norms, rotary, kv, batch, kv_scales)

    def attention(
        self,
        q: Tensor,
        gate: Tensor | None,
        scale: float,
        kv: Tensor,
        batch: Batch,
        skips_first_key: bool = False,
        kv_scales: KvScales = UNSCALED,
    ) -> Tensor:
        """Runs causal attention over pages, times sigmoid(gate). What lies past a row's end may be NaN.

        With `skips_first_key`, only the query at position 0 sees the key there.
        """
        return paged.attention(q, gate, scale, kv, batch, skips_first_key, kv_scales)

    def fresh_pages(self, rings: Tensor, batch: Batch) -> tuple[Tensor, Batch]:
        """Allocates pages for a step's own KV, and gives the batch that `rotate_and_store` fills them in order with."""
        tokens, (_, _, kv_heads, _, width) = len(batch.token_ids), rings.shape
        shape = 2, kv_heads, windows.FRESH_BLOCK, width
        pages = self.empty(-(-tokens // windows.FRESH_BLOCK), math.prod(shape), rings.dtype)
        return pages.view(-1, *shape), replace(batch, kv_places=self._count_up(tokens))

    def window_attention(
        self, q: Tensor, gate: Tensor | None, scale: float, fresh: Tensor, rings: Tensor, batch: Batch
    ) -> Tensor:
        """Runs `attention` over each token's window, in `rings` [slots, 2, heads, window, width] and `fresh` pages."""
        return paged.gated(windows.attend(q, scale, fresh, rings, batch), gate)

    def advance_windows(self, fresh: Tensor, rings: Tensor, batch: Batch) -> Tensor:
        """Moves the kept tokens' KV into `rings`, which it returns, and writes the snapshots."""
        windows.advance(fresh, rings, batch)
        return rings

    def pool_and_store(
        self,
        qk: Tensor,
        norms: tuple[Norm, Norm],
        rotary: Rotary | None,
        groups: Groups,
        keys: Tensor,
        open_groups: Tensor,
        batch: Batch,
        advances: bool = True,
    ) -> Tensor:
        """Norms and rotates an indexer's q, and returns it. Each group that closes gets its mean k, treated alike.

        `qk` is contiguous. Those go to `keys` [pages, block / group size, width]. If the call `advances`, it
        updates `open_groups` [slots, width + OPEN_GROUP_ROOM] and its snapshots.
        """
        _, entries, width = keys.shape
        tokens, k, positions = sparse.pool(qk[:, -width:].float(), groups, open_groups, batch, advances)
        q, k = paged.rms_norm(qk[:, :-width].unflatten(1, (-1, width)), norms[0]), paged.rms_norm(k[:, None], norms[1])
        if rotary:
            q, k = paged.rotate(q, rotary, batch.rotary_positions), paged.rotate(k, rotary, positions)
        places = batch.kv_places[tokens].long() // groups.size
        keys[places // entries, places % entries] = paged.saturated(k[:, 0], keys.dtype)
        return q.flatten(1).to(qk.dtype)

    def pick_groups(self, q: Tensor, groups: Groups, keys: Tensor, batch: Batch) -> Tensor:
        """Gives each token's best whole groups in ascending order, and then `NO_GROUP`: int32 [tokens, top_k].

        A score is the sum over heads of relu(q . key). Of equal scores, the earlier group's wins.
        """
        return sparse.pick(q, groups, keys, batch)

    def sparse_attention(
        self,
        q: Tensor,
        gate: Tensor | None,
        scale: float,
        kv: Tensor,
        picks: Tensor,
        groups: Groups,
        batch: Batch,
        kv_scales: KvScales = UNSCALED,
    ) -> Tensor:
        """Runs `attention` over each token's picked groups and its open one. Any `gate` is as wide as `q`."""
        return paged.attention(q, gate, scale, kv, batch, bool(groups.first), kv_scales, (picks, groups))

    def layer_norm(self, x: Tensor, norm: LayerNorm) -> Tensor:
        """`x` is contiguous."""
        return F.layer_norm(x.float(), norm.weight.shape, *norm).to(x.dtype)

    def add_bias(self, x: Tensor, bias: Tensor, gelu: Gelu) -> None:
        """Adds a float32 bias to a contiguous `x` in place, and then applies any GELU."""
        x += bias
        if gelu is not Gelu.NONE:
            x.copy_(F.gelu(x, approximate="tanh" if gelu is Gelu.TANH else "none"))

    def rotate_patches(self, qkv: Tensor, turns: Tensor, by_head: Tensor) -> None:
        """Writes a contiguous projection to `by_head` [3, heads, patches, width], with q and k rotated by halves.

        `turns` has each patch's cosines and sines: float32 [patches, 2, width / 2].
        """
        _, heads, patches, width = by_head.shape
        parts = qkv.view(patches, 3, heads, width).permute(1, 2, 0, 3)
        (a, b), (cos, sin) = parts[:2].chunk(2, dim=-1), turns.unbind(1)
        by_head[:2], by_head[2] = torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1), parts[2]

    def attend_patches(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Lets every query see every key. All three are parts of a `by_head`, whose patches are a multiple of four."""
        return F.scaled_dot_product_attention(q[None], k[None], v[None])[0].transpose(0, 1).flatten(1)

    def store_latents(
        self,
        compressed: Tensor,
        q_shared: Tensor,
        norm: Norm,
        rotary: Rotary | None,
        kv: Tensor,
        batch: Batch,
        kv_scale: float = 1.0,
    ) -> None:
        """Writes each token's latent, normed, and its shared key, rotated, to `kv` [pages, block, width].

        Each head's query for the shared key is rotated in place.
        """
        paged.store_latents(compressed, q_shared, norm, rotary, kv, batch, kv_scale)

    def latent_attention(
        self,
        q: Tensor,
        q_shared: Tensor,
        gate: Tensor | None,
        scale: float,
        kv: Tensor,
        batch: Batch,
        kv_scale: float = 1.0,
    ) -> Tensor:
        """Gives each head's causal mix of the latents, times the sigmoid of its one gate.

        The contiguous `q` has the queries for the latents. What lies past a row's end may be NaN.
        """
        return paged.latent_attention(q, q_shared, gate, scale, kv, batch, kv_scale)

    def copy_slots(self, state: Tensor, pairs: Sequence[tuple[int, int]]) -> None:
        """Copies each (source, target) slot in every layer of `state` [layers, slots, ...]."""
        for source, target in pairs:
            state[:, target] = state[:, source]

    def edit_logits(self, logits: Tensor, edits: list[Edit], token_ids: Tensor) -> None:
        """Changes each row of float32 logits in place. `token_ids` are the batch's, where the edits' drafts lie."""
        for row, edit in enumerate(edits):
            if edit is not NO_EDIT:
                edit_row(logits[row], edit, token_ids)

    def sample(self, logits: Tensor, draws: list[Draw]) -> Tensor:
        """Picks a token from each row of float32 logits: min-p, top-k, top-p, then the Gumbel trick.

        Each token draws its own noise, so a rounding change in one logit cannot shift the others.
        """
        tokens = logits.argmax(-1)
        for limited in (True, False):  # apart, so that only rows with no top-k pay for a full sort
            if rows := [i for i, draw in enumerate(draws) if draw.temperature and (draw.top_k > 0) == limited]:
                tokens[rows] = gumbel_sample(logits[rows], [draws[i] for i in rows])
        return tokens

    def _count_up(self, count: int) -> Tensor:
        return torch.arange(count, dtype=torch.int32, device=self.device)

    def _int4_group(self, sensitive: bool) -> int:
        return INT4_GROUP if self.quantization == "int4" and not sensitive else 0
