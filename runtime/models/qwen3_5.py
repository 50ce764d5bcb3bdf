"""Qwen3.5, dense and MoE: Gated DeltaNet layers between layers of gated attention."""

import torch

from warmstate.kernels.dims import ExpertDims, LinearDims
from warmstate.kernels.interface import Experts, Matrix, Norm
from warmstate.runtime.models.layers import FeedForward, GatedDeltaNet, Mixer, MixtureOfExperts
from warmstate.runtime.models.llama import Qwen3
from warmstate.runtime.models.tensors import join, ungroup


class Qwen35(Qwen3):
    norm_offset = 1.0

    def queries(self, at: str) -> list[Matrix]:
        d = self.dims
        return ungroup(self.matrix(at, 2 * d.heads * d.head_width, d.hidden), [d.head_width] * 2)

    def mixer(self, at: str, is_linear: bool, index: int) -> Mixer:
        if not (is_linear and (d := self.dims.linear)):
            return super().mixer(at, is_linear, index)
        at, pack, tensor = f"{at}.linear_attn", self.kernels.pack, self.tensors.tensor
        qkvz, ba = self.delta_projections(at, d)
        log_rate, bias = (self.place(tensor(f"{at}.{name}", d.value_heads)) for name in ("A_log", "dt_bias"))
        return GatedDeltaNet(
            index=index,
            project=pack(join(qkvz)),
            project_ba=pack(join(ba)),
            taps=self.place(tensor(f"{at}.conv1d.weight", d.channels, 1, d.taps)[:, 0].T),
            decay=torch.stack([-log_rate.exp(), bias]),
            norm=Norm(self.place(tensor(f"{at}.norm.weight", d.value_width)), self.spec.norm_eps),  # no offset
            out=pack(self.matrix(f"{at}.out_proj", self.dims.hidden, d.value_heads * d.value_width)),
        )

    def delta_projections(self, at: str, d: LinearDims) -> tuple[list[Matrix], list[Matrix]]:
        sizes = {"qkv": d.channels, "z": d.value_heads * d.value_width, "b": d.value_heads, "a": d.value_heads}
        parts = [self.matrix(f"{at}.in_proj_{name}", size, self.dims.hidden) for name, size in sizes.items()]
        return parts[:2], parts[2:]

    def feed_forward(self, at: str) -> FeedForward:
        if not (d := self.dims.experts):
            return self.mlp(at)
        hidden, pack = self.dims.hidden, self.kernels.pack
        router = join([self.matrix(f"{at}.gate", d.count, hidden), self.matrix(f"{at}.shared_expert_gate", 1, hidden)])
        gate_up, down = self.expert_matrices(f"{at}.experts", d)
        experts = Experts(pack(gate_up, gated=True), pack(down), d.top_k, d.renormalize)
        return MixtureOfExperts(pack(router), experts, self.mlp(f"{at}.shared_expert"))

    def expert_matrices(self, at: str, d: ExpertDims) -> tuple[Matrix, Matrix]:
        if f"{at}.gate_up_proj" in self.tensors:
            gate_up = self.tensors.matrix(f"{at}.gate_up_proj", d.count, 2 * d.inner, self.dims.hidden)
            return gate_up, self.tensors.matrix(f"{at}.down_proj", d.count, self.dims.hidden, d.inner)
        gates_up, downs = zip(*(self.mlp_matrices(f"{at}.{i}", d.inner) for i in range(d.count)), strict=True)
        return join(gates_up, torch.stack), join(downs, torch.stack)
