"""The kernel interface, and its meaning in plain PyTorch.

A back end is a subclass in a folder of its own that overrides what it can do faster.
Activations are [tokens, width] and may be column slices of a wider tensor.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from warmstate.kernels import sparse, windows
from warmstate.kernels.formats import Format, Quantization
from warmstate.kernels.formats.matrix import Matrix
from warmstate.kernels.formats.quants import INT4_GROUP, round_to_int4
from warmstate.kernels.formats.table import Table
from warmstate.kernels.interface import AXES, NO_SNAPSHOT, Batch, Event, HostEvent
from warmstate.kernels.params import (
    UNSCALED,
    Activation,
    Conv,
    ExpertGroups,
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
    Routing,
    Weight,
)
from warmstate.kernels.sampling import NO_EDIT, Draw, Edit, edit_row, gumbel_sample

T = TypeVar("T")
FP8 = torch.float8_e4m3fn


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
        return _matmul(x, weight)

    def matmul_by_head(self, x: Tensor, weight: Weight) -> Tensor:
        """Multiplies each head's columns by its own matrix. A weight holds heads as it would hold experts."""
        heads = x.split_with_sizes([weight.inputs] * len(weight.data), dim=1)
        return torch.cat([_matmul(own, weight, head) for head, own in enumerate(heads)], dim=1)

    def experts(self, x: Tensor, router_logits: Tensor, experts: Experts, shared: Tensor | None) -> Tensor:
        """Mixes each token's top experts, and adds `shared`. A router logit past the experts' own gates that."""
        up, down, routing = experts
        logits, shared_logit = router_logits.float().tensor_split([len(down.data)], dim=1)
        shares, chosen = _route(logits, routing)
        mixed = torch.zeros_like(x, dtype=torch.float32)
        if shared is not None:
            mixed += shared * shared_logit.sigmoid() if shared_logit.numel() else shared
        for expert in sorted(set(chosen.flatten().tolist())):
            tokens, place = torch.where(chosen == expert)
            intermediate = _matmul(x[tokens], up, expert, tokens)
            output = _matmul(intermediate, down, expert, tokens)
            mixed[tokens] += output * shares[tokens, place, None]
        return mixed.to(x.dtype)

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
        x.copy_(_rms_norm(x, norm))

    def add_rms_norm(self, residual: Tensor, delta: Tensor | None, norm: Norm, scale: float = 1.0) -> Tensor:
        """Adds `scale * delta` to `residual` in place, and returns the sum's norm."""
        if delta is not None:
            residual.add_(delta, alpha=scale)
        return _rms_norm(residual, norm).to(residual.dtype)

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
        inputs = x.float() * gates[0] if gates else x
        out = torch.empty(x.shape, device=x.device)
        kept, snapshot_slots = state.shape[1], batch.snapshot_slots.tolist()
        for span, slot, warm, kept_length in _state_rows(batch):
            past = state[slot] if warm else torch.zeros_like(state[slot])
            window = torch.cat([past, inputs[span].to(past.dtype)]).float()
            out[span] = (window.unfold(0, kept + 1, 1) * conv.weight.T).sum(-1)
            if kept_length:
                state[slot] = window[kept_length : kept_length + kept]
            for done, snapshot in enumerate(snapshot_slots[span], start=1):
                if snapshot != NO_SNAPSHOT:
                    state[snapshot] = window[done : done + kept]
        if conv.bias is not None:
            out += conv.bias
        if gates:
            return (out * gates[1]).to(x.dtype)
        return (F.silu(out) if silu else out).to(x.dtype)

    def recurrence(
        self, qkv: Tensor, gates: Tensor, rule: Recurrence, state: Tensor, batch: Batch, channels: Tensor | None = None
    ) -> Tensor:
        """Runs S = a * S + k u^T and y = S^T q. Updates `state` [slots, heads, key dim, value dim] and its snapshots.

        The gated delta rule has u = beta * (v - S^T k), unit q and k, and `gates` [beta's logits, dt].
        KDA is that rule with `gates` [beta's logits], and in `channels` a dt for each row of S.
        Mamba-2 has u = dt * v, adds skip * v to y, and has `gates` [dt].
        """
        q, k, v = _recurrence_vectors(qkv, rule, state)
        write, log_decay = recurrence_gates(gates, rule) if channels is None else _kda_gates(gates, channels, rule)
        out, snapshot_slots = torch.empty_like(v), batch.snapshot_slots.tolist()
        for span, slot, warm, kept_length in _state_rows(batch):
            memory = state[slot].clone() if warm else torch.zeros_like(state[slot])
            for t in range(span.start, span.stop):
                memory *= log_decay[t].exp().view(len(memory), -1, 1)
                update = v[t] - (k[t, :, None] @ memory)[:, 0] if rule.skip is None else v[t]
                memory += k[t, :, :, None] * (update * write[t, :, None])[:, None]
                out[t] = (q[t, :, None] @ memory)[:, 0]
                if snapshot_slots[t] != NO_SNAPSHOT:
                    state[snapshot_slots[t]] = memory
                if t + 1 - span.start == kept_length:
                    state[slot] = memory
        out = out / math.sqrt(state.shape[2]) if rule.skip is None else out + rule.skip[:, None] * v
        return out.flatten(1).to(qkv.dtype)

    def hash_ngrams(self, hash: NgramHash, recent: Tensor, batch: Batch) -> Tensor:
        """Gives each token's row of a table for each head, as int32. Padding gets row 0.

        It updates `recent` [slots, RECENT_TOKENS], the last token ids, and its snapshots.
        """
        picked = batch.token_ids.new_zeros(len(batch.token_ids), len(hash.sizes))
        kept, snapshot_slots = recent.shape[1], batch.snapshot_slots.tolist()
        for span, slot, warm, kept_length in _state_rows(batch):
            past = recent[slot] if warm else torch.full_like(recent[slot], hash.eos_token_id)
            ids = torch.cat([past.long(), batch.token_ids[span]])
            picked[span] = _ngram_rows(ids.unfold(0, kept + 1, 1).flip(1), hash)
            if kept_length:
                recent[slot] = ids[kept_length : kept_length + kept]
            for done, snapshot in enumerate(snapshot_slots[span], start=1):
                if snapshot != NO_SNAPSHOT:
                    recent[snapshot] = ids[done : done + kept]
        return picked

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
        _, _, kv_heads, block_size, width = kv.shape
        heads = qkv.float().unflatten(1, (-1, width))
        q, k, v = heads.tensor_split([-2 * kv_heads, -kv_heads], dim=1)
        if norms:
            q, k = _rms_norm(q, norms[0]), _rms_norm(k, norms[1])
        if rotary:
            q, k = _rotate(q, rotary, batch.rotary_positions), _rotate(k, rotary, batch.rotary_positions)
        places = batch.kv_places.long()
        stored = torch.stack([k * (1 / kv_scales.k), v * (1 / kv_scales.v)], dim=1)
        kv[places // block_size, :, :, places % block_size] = _saturated(stored, kv.dtype)
        queries: Tensor = q.flatten(1)
        return queries.to(qkv.dtype)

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
        return _attention(q, gate, scale, kv, batch, skips_first_key, kv_scales)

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
        return _gated(windows.attend(q, scale, fresh, rings, batch), gate)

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
        q, k = _rms_norm(qk[:, :-width].unflatten(1, (-1, width)), norms[0]), _rms_norm(k[:, None], norms[1])
        if rotary:
            q, k = _rotate(q, rotary, batch.rotary_positions), _rotate(k, rotary, positions)
        places = batch.kv_places[tokens].long() // groups.size
        keys[places // entries, places % entries] = _saturated(k[:, 0], keys.dtype)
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
        return _attention(q, gate, scale, kv, batch, bool(groups.first), kv_scales, (picks, groups))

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
        latent, shared = compressed.float().tensor_split([len(norm.weight)], dim=1)
        if rotary:
            heads = torch.cat([shared, q_shared], dim=1).unflatten(1, (-1, shared.shape[1]))
            heads = _rotate(heads, rotary, batch.rotary_positions)
            shared, q_shared[:] = heads[:, 0], heads[:, 1:].flatten(1)
        stored, places = torch.cat([_rms_norm(latent, norm), shared], dim=1) * (1 / kv_scale), batch.kv_places.long()
        kv[places // kv.shape[1], places % kv.shape[1]] = _saturated(stored, kv.dtype)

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
        _, block_size, width = kv.shape
        heads = (q.shape[1] + q_shared.shape[1]) // width
        queries = torch.cat([part.unflatten(1, (heads, -1)) for part in (q, q_shared)], dim=2).float()
        out = q.new_empty(len(q), heads, q.shape[1] // heads)
        for span, length, first in _paged_rows(batch):
            keys = kv[batch.pages[first : first - (-length // block_size)].long()].flatten(0, 1)[:length]
            keys = keys.float() * kv_scale
            is_later = torch.arange(length, device=q.device) > batch.positions[span, None, None]
            scores = (queries[span] @ keys.T * scale).masked_fill(is_later, -torch.inf)
            out[span] = scores.softmax(-1) @ keys[:, : out.shape[2]]
        return (out if gate is None else out * gate.sigmoid()[:, :, None]).flatten(1)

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


def recurrence_gates(gates: Tensor, rule: Recurrence) -> tuple[Tensor, Tensor]:
    """Gives the strength of the write and the log of the decay: float32, [tokens, heads]."""
    rate, dt_bias = rule.decay
    gates = gates.float()
    write = dt = F.softplus(gates[:, -len(rate) :] + dt_bias).clamp(*rule.dt_limit)
    if rule.skip is None:
        write = rule.beta_scale * gates[:, : len(rate)].sigmoid()
    return write, rate * dt


def _kda_gates(gates: Tensor, channels: Tensor, rule: Recurrence) -> tuple[Tensor, Tensor]:
    """As `recurrence_gates`, with a decay for each key channel."""
    rate, dt_bias = rule.decay
    x = channels.float() + dt_bias
    log_decay = rule.floor * (-rate * x).sigmoid() if rule.floor else rate * F.softplus(x)
    return rule.beta_scale * gates.float().sigmoid(), log_decay


def _recurrence_vectors(qkv: Tensor, rule: Recurrence, state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Gives q, k and v: float32, [tokens, heads, width]."""
    _, heads, key_dim, value_dim = state.shape
    qk, v = qkv.float().tensor_split([-heads * value_dim], dim=1)
    qk = qk.unflatten(1, (2, -1, key_dim))
    if rule.skip is None:
        qk = qk * (qk.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
    q, k = qk.repeat_interleave(heads // qk.shape[2], dim=2).unbind(1)
    return q, k, v.unflatten(1, (heads, value_dim))


def _ngram_rows(latest: Tensor, hash: NgramHash) -> Tensor:
    """Takes each token and those before it, the latest first."""
    size = len(hash.multipliers)
    earlier = latest[:, 1:size]
    earlier = earlier.masked_fill((earlier == hash.eos_token_id).cumsum(1) > 0, hash.eos_token_id)
    terms = torch.cat([latest[:, :1], earlier], dim=1) * hash.multipliers
    hashes: Tensor = torch.stack(list(accumulate(terms.T, torch.bitwise_xor))[1:], dim=1)
    return hashes.repeat_interleave(len(hash.sizes) // (size - 1), dim=1) % hash.sizes + hash.offsets


def _route(logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    """Gives each token's shares and experts, both [tokens, top_k]."""
    if routing.bias is None:
        shares, chosen = logits.softmax(-1).topk(routing.top_k)
    else:
        scores = logits.sigmoid()
        chosen = _in_best_groups(scores + routing.bias, routing.groups).topk(routing.top_k).indices
        shares = scores.gather(1, chosen)
    if routing.renormalize:
        shares = shares / (shares.sum(-1, keepdim=True) + routing.eps)
    return shares * routing.scale, chosen


def _attention(
    q: Tensor,
    gate: Tensor | None,
    scale: float,
    kv: Tensor,
    batch: Batch,
    skips_first_key: bool,
    kv_scales: KvScales,
    picked: tuple[Tensor, Groups] | None = None,
) -> Tensor:
    block_size, width = kv.shape[-2:]
    out = torch.empty_like(q)
    rows = zip(_spans(batch), batch.context_lengths.tolist(), batch.page_starts.tolist(), strict=True)
    for span, length, first in rows:
        if span.start == span.stop:
            continue
        held = kv[batch.pages[first : first - (-length // block_size)].long()]
        k, v = held.permute(1, 2, 0, 3, 4).flatten(2, 3)[:, None, :, :length].to(q.dtype)
        visible = torch.arange(length, device=q.device) <= batch.positions[span, None]
        if picked:
            picks, groups = picked
            visible &= sparse.visible(picks[span], groups, batch.positions[span], length)
        if skips_first_key:
            visible[:, 0] = batch.positions[span] == 0
        queries = q[span].unflatten(1, (-1, width)).transpose(0, 1)[None]
        mixed = F.scaled_dot_product_attention(queries, k, v, visible, scale=scale * kv_scales.k, enable_gqa=True)
        out[span] = mixed[0].transpose(0, 1).flatten(1) * kv_scales.v
    return _gated(out, gate)


def _gated(y: Tensor, gate: Tensor | None) -> Tensor:
    """The gate has a logit for each column, or for each head."""
    return y if gate is None else y * gate.sigmoid().repeat_interleave(y.shape[1] // gate.shape[1], dim=1)


def _in_best_groups(ranks: Tensor, groups: ExpertGroups) -> Tensor:
    """Gives -inf for the experts of other groups."""
    if groups.chosen == groups.total:
        return ranks
    grouped: Tensor = ranks.unflatten(1, (groups.total, -1))
    order = grouped.topk(2).values.sum(-1).argsort(descending=True, stable=True)
    return grouped.masked_fill(order.argsort()[:, :, None] >= groups.chosen, -math.inf).flatten(1)


def _rotate(x: Tensor, rotary: Rotary, positions: Tensor) -> Tensor:
    angles = (positions.view(-1, AXES).index_select(1, rotary.axes) * rotary.frequencies)[:, None]
    cos, sin = angles.cos() * rotary.scale, angles.sin() * rotary.scale
    pairs = len(rotary.frequencies)
    a, b, rest = x.tensor_split([pairs, 2 * pairs], dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=-1)


def _matmul(x: Tensor, weight: Weight, expert: int | None = None, tokens: Tensor | None = None) -> Tensor:
    """For an expert, `x` has the rows of these `tokens`."""
    matrix, activation = weight.data if expert is None else weight.data[expert], weight.activation
    y = F.linear(x.to(matrix.dtype), matrix).to(x.dtype)
    if deltas := weight.active_deltas:
        deltas.add_to(y, x, tokens, expert or 0)
    if activation is Activation.SWIGLU:
        gate, up = y.chunk(2, dim=-1)
        return F.silu(gate).clamp(max=weight.limit) * up.clamp(-weight.limit, weight.limit)
    return y.relu().square() if activation is Activation.RELU2 else y


def _rms_norm(x: Tensor, norm: Norm) -> Tensor:
    return F.rms_norm(x.float(), norm.weight.shape, norm.weight, norm.eps)


def _spans(batch: Batch) -> list[slice]:
    return [slice(*ends) for ends in pairwise(batch.query_starts.tolist())]


def _saturated(x: Tensor, dtype: torch.dtype) -> Tensor:
    return (x.clamp(torch.finfo(FP8).min, torch.finfo(FP8).max) if dtype == FP8 else x).to(dtype)


def _paged_rows(batch: Batch) -> list[tuple[slice, int, int]]:
    """Gives the span, context length and first place in `pages` of each row that has tokens."""
    rows = zip(_spans(batch), batch.context_lengths.tolist(), batch.page_starts.tolist(), strict=True)
    return [row for row in rows if row[0].start < row[0].stop]


def _state_rows(batch: Batch) -> list[tuple[slice, int, int, int]]:
    """Gives the span, slot, warmth and kept length of each row that has tokens."""
    fields = batch.slots.tolist(), batch.has_initial_state.tolist(), batch.kept_lengths.tolist()
    return [row for row in zip(_spans(batch), *fields, strict=True) if row[0].start < row[0].stop]
