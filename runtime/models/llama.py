"""Llama, and Qwen3, which adds a norm to queries and keys. Other families override parts of these."""

import torch
from torch import Tensor

from warmstate.kernels.interface import Matrix, Norm, Rotary
from warmstate.kernels.reference import Kernels
from warmstate.runtime.models.layers import Attention, Decoder, FeedForward, Layer, Mixer, Mlp
from warmstate.runtime.models.tensors import TensorReader, join
from warmstate.runtime.spec import ModelSpec


class Llama:
    """Builds a `Decoder` from a checkpoint's tensors."""

    norm_offset = 0.0  # norms scale by this plus their weight
    normalizes_heads = False

    def __init__(self, spec: ModelSpec, tensors: TensorReader, kernels: Kernels) -> None:
        self.spec, self.dims, self.tensors, self.kernels = spec, spec.dims, tensors, kernels
        self.rotary = Rotary(self.place(torch.tensor(spec.rotary_frequencies)), spec.rotary_scale)

    def build(self) -> Decoder:
        # The largest tensors go first, while there is most room for their second copy.
        table = self.dims.vocab, self.dims.hidden
        embedding = head = self.kernels.pack(self.matrix("model.embed_tokens", *table))
        if self.spec.tied_embeddings:
            self.tensors.skip("lm_head.weight")
        else:
            head = self.kernels.pack(self.matrix("lm_head", *table))
        layers = [self.layer(f"model.layers.{i}", i) for i in range(len(self.spec.is_linear))]
        decoder = Decoder(self.kernels, embedding, head, layers, self.norm("model.norm", self.dims.hidden))
        self.tensors.finish()
        return decoder

    def layer(self, at: str, depth: int) -> Layer:
        is_linear = self.spec.is_linear[depth]
        return Layer(
            self.norm(f"{at}.input_layernorm", self.dims.hidden),
            self.mixer(at, is_linear, self.spec.is_linear[:depth].count(is_linear)),
            self.norm(f"{at}.post_attention_layernorm", self.dims.hidden),
            self.feed_forward(f"{at}.mlp"),
        )

    def mixer(self, at: str, is_linear: bool, index: int) -> Mixer:
        d, at = self.dims, f"{at}.self_attn"
        q, *gate = self.queries(f"{at}.q_proj")
        k, v = (self.matrix(f"{at}.{name}_proj", d.kv_heads * d.head_width, d.hidden) for name in "kv")
        norms = None
        if self.normalizes_heads:
            norms = self.norm(f"{at}.q_norm", d.head_width), self.norm(f"{at}.k_norm", d.head_width)
        project = self.kernels.pack(join([q, k, v, *gate]))
        out = self.kernels.pack(self.matrix(f"{at}.o_proj", d.hidden, d.heads * d.head_width))
        return Attention(index, project, (d.heads + 2 * d.kv_heads) * d.head_width, norms, self.rotary, out)

    def queries(self, at: str) -> list[Matrix]:
        """The query projection, followed by the output gate's if there is one."""
        return [self.matrix(at, self.dims.heads * self.dims.head_width, self.dims.hidden)]

    def feed_forward(self, at: str) -> FeedForward:
        return self.mlp(at)

    def mlp(self, at: str) -> Mlp:
        gate_up, down = self.mlp_matrices(at, self.dims.inner)
        return Mlp(self.kernels.pack(gate_up, gated=True), self.kernels.pack(down))

    def mlp_matrices(self, at: str, inner: int) -> tuple[Matrix, Matrix]:
        gate_up = join([self.matrix(f"{at}.{name}_proj", inner, self.dims.hidden) for name in ("gate", "up")])
        return gate_up, self.matrix(f"{at}.down_proj", self.dims.hidden, inner)

    def matrix(self, at: str, outputs: int, inputs: int) -> Matrix:
        return self.tensors.matrix(f"{at}.weight", outputs, inputs)

    def norm(self, at: str, width: int) -> Norm:
        return Norm(self.place(self.tensors.tensor(f"{at}.weight", width)) + self.norm_offset, self.spec.norm_eps)

    def place(self, small: Tensor) -> Tensor:
        return small.to(self.kernels.device, torch.float32, copy=True).contiguous()


class Qwen3(Llama):
    normalizes_heads = True
