"""A mixture of experts, with an optional shared expert and an optional latent projection."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from warmstate.kernels.params import (
    ONE_GROUP,
    Activation,
    ExpertDims,
    ExpertGroups,
    Experts,
    KernelCase,
    Routing,
    Weight,
)
from warmstate.runtime.models.mixers.interface import CacheTensors, MixerSpec
from warmstate.runtime.models.mixers.mlp import Mlp, MlpSpec
from warmstate.runtime.models.parallel import Shard

if TYPE_CHECKING:
    from torch import Tensor

    from warmstate.kernels.formats.matrix import Matrix
    from warmstate.kernels.interface import Batch
    from warmstate.kernels.reference import Kernels
    from warmstate.runtime.models.loader import Loader


@dataclass(frozen=True)
class SigmoidScores:
    """Routing by sigmoid, in place of softmax."""

    bias_name: str | None
    scale: float
    eps: float
    groups: ExpertGroups = ONE_GROUP


@dataclass(frozen=True)
class MoeSpec(MixerSpec):
    hidden: int
    num_experts: int
    top_k: int
    expert: MlpSpec
    renormalize: bool = True
    sigmoid: SigmoidScores | None = None
    shared: MlpSpec | None = None
    router_name: str = "gate"
    experts_name: str = "experts"
    shared_name: str = "shared_expert"
    shared_gate_name: str | None = None
    latent_names: tuple[str, str] | None = None  # the projections to the experts' own width and back

    def sliced(self, shard: Shard) -> Self:
        """A shard takes a slice of every expert, and all of the router and of any latent projections."""
        shared = self.shared.sliced(shard) if self.shared else None
        return replace(self, expert=self.expert.sliced(shard), shared=shared)

    def kernel_cases(self) -> list[KernelCase]:
        dims = ExpertDims(
            self.num_experts,
            self.top_k,
            self.expert.hidden,
            self.expert.intermediate_size,
            self.expert.activation,
            self.renormalize,
            sigmoid=self.sigmoid is not None,
            shared=self.shared is not None and not self.latent_names,
            shared_gate=self.shared_gate_name is not None,
            limited=self.expert.is_limited,
            groups=self.sigmoid.groups if self.sigmoid else ONE_GROUP,
        )
        narrow = replace(dims, hidden=64, intermediate_size=64)  # so that a case has room for every expert
        cases = [KernelCase("experts", dims), KernelCase("experts", narrow)]
        if self.shared:
            cases += self.shared.kernel_cases()
        if self.latent_names:
            cases.append(KernelCase("add", self.hidden))
        return cases

    def parameters(self, active: bool) -> int:
        count = (self.top_k if active else self.num_experts) * self.expert.parameters(active)
        if self.shared:
            count += self.shared.parameters(active)
        if self.latent_names:
            count += 2 * self.hidden * self.expert.hidden
        return count

    def build(self, load: Loader, at: str, index: int) -> Moe:
        router = [load.matrix(f"{at}.{self.router_name}", self.num_experts, self.hidden)]
        if self.shared_gate_name:
            router.append(load.matrix(f"{at}.{self.shared_gate_name}", 1, self.hidden))
        up, down = self._expert_matrices(load, f"{at}.{self.experts_name}")
        experts = Experts(self.expert.pack_up(load, up), load.pack([down]), self._routing(load, at))
        shared = self.shared.build(load, f"{at}.{self.shared_name}", index) if self.shared else None
        return Moe(load.pack(router, sensitive=True), experts, shared, self._latent(load, at))

    def _expert_matrices(self, load: Loader, at: str) -> tuple[Matrix, Matrix]:
        """Reads experts that are stored fused, or as a module each."""
        expert, count = self.expert, self.num_experts
        if f"{at}.down_proj" in load.source:
            up_names = ["gate_up_proj" if expert.activation is Activation.SWIGLU else "up_proj"]
            if f"{at}.gate_proj" in load.source:  # as in most GGUF files
                up_names = ["gate_proj", "up_proj"]
            up = load.fused([f"{at}.{name}" for name in up_names], count, expert.up_rows, expert.hidden)
            down = load.fused([f"{at}.down_proj"], count, expert.hidden, expert.intermediate_size)
            return expert.own_up(load, up), load.own_inputs(down)
        return load.stacked(expert.up_matrix, at, count), load.stacked(expert.down_matrix, at, count)

    def _routing(self, load: Loader, at: str) -> Routing:
        if not self.sigmoid:
            return Routing(self.top_k, self.renormalize)
        name = self.sigmoid.bias_name
        bias = load.vector(f"{at}.{name}", self.num_experts) if name else load.constant([0] * self.num_experts)
        return Routing(self.top_k, self.renormalize, bias, self.sigmoid.scale, self.sigmoid.eps, self.sigmoid.groups)

    def _latent(self, load: Loader, at: str) -> tuple[Weight, Weight] | None:
        if not self.latent_names:
            return None
        (into, back), latent = self.latent_names, self.expert.hidden
        return load.weight(f"{at}.{into}", latent, self.hidden), load.weight(f"{at}.{back}", self.hidden, latent)


@dataclass
class Moe:
    router: Weight  # a logit for each expert, then the shared expert's if it is gated
    experts: Experts
    shared: Mlp | None
    latent: tuple[Weight, Weight] | None

    def __call__(self, kernels: Kernels, x: Tensor, cache: CacheTensors, batch: Batch) -> Tensor:
        logits = kernels.matmul(x, self.router)
        shared = self.shared(kernels, x, cache, batch) if self.shared else None
        if not self.latent:
            return kernels.experts(x, logits, self.experts, shared)
        into, back = self.latent
        y = kernels.experts(kernels.matmul(x, into), logits, self.experts, None)
        y = kernels.matmul(y, back)
        if shared is not None:
            kernels.add(y, shared)
        return y
