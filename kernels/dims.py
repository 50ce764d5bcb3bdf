"""The sizes of a model, as kernels and caches need them. No torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class LinearDims:
    """A Gated DeltaNet layer."""

    key_heads: int
    value_heads: int
    key_width: int
    value_width: int
    taps: int = 4

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_width + self.value_heads * self.value_width

    @property
    def conv_shape(self) -> tuple[int, int]:
        return self.taps - 1, self.channels

    @property
    def ssm_shape(self) -> tuple[int, int, int]:
        return self.value_heads, self.key_width, self.value_width


@dataclass(frozen=True)
class ExpertDims:
    count: int
    top_k: int
    inner: int
    renormalize: bool = True


@dataclass(frozen=True)
class Dims:
    vocab: int
    hidden: int
    inner: int  # of the dense MLP, or of the shared expert
    heads: int
    kv_heads: int
    head_width: int
    rotary_width: int
    attention_layers: int
    linear_layers: int = 0
    linear: LinearDims | None = None
    experts: ExpertDims | None = None

    def state_bytes(self, itemsize: int) -> int:
        """One checkpoint: a float32 ssm and a conv window in the model's dtype, for each layer."""
        if not (d := self.linear):
            return 0
        ssm = 4 * d.value_heads * d.key_width * d.value_width
        return self.linear_layers * (ssm + itemsize * (d.taps - 1) * d.channels)

    def kv_bytes_per_token(self, itemsize: int) -> int:
        return self.attention_layers * 2 * self.kv_heads * self.head_width * itemsize

    def body_parameters(self, active: bool) -> int:
        """Of the layers' matrices: those that one token uses, or all."""
        gated_queries = 1 if self.linear else 0
        widths = self.attention_layers * ((2 + gated_queries) * self.heads + 2 * self.kv_heads) * self.head_width
        if d := self.linear:
            widths += self.linear_layers * (d.channels + 2 * d.value_heads * (d.value_width + 1))
        inner = self.inner
        if e := self.experts:
            inner += (e.top_k if active else e.count) * e.inner
        return self.hidden * (widths + (self.attention_layers + self.linear_layers) * 3 * inner)


SHAPES = {
    "qwen3.5-0.8b": Dims(248320, 1024, 3584, 8, 2, 256, 64, 6, 18, LinearDims(16, 16, 128, 128)),
    "qwen3.5-9b": Dims(248320, 4096, 12288, 16, 4, 256, 64, 8, 24, LinearDims(16, 32, 128, 128)),
    "qwen3.6-27b": Dims(248320, 5120, 17408, 24, 4, 256, 64, 16, 48, LinearDims(16, 48, 128, 128)),
    "qwen3.5-35b-a3b": Dims(
        248320, 2048, 512, 16, 2, 256, 64, 10, 30, LinearDims(16, 32, 128, 128), ExpertDims(256, 8, 512)
    ),
}
