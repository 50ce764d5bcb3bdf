"""Every kernel in every variant, at sizes that are multiples of as little as possible."""

from dataclasses import replace

import torch

from warmstate.kernels.interface import FP8, Batch, BatchRow
from warmstate.kernels.params import (
    Activation,
    AttentionDims,
    ConvDims,
    ExpertDims,
    ExpertGroups,
    GatedNormDims,
    HeadMatmulDims,
    IndexerDims,
    KernelCase,
    LatentDims,
    MatmulDims,
    NgramDims,
    PatchDims,
    RecurrenceDims,
    SparseDims,
    StreamDims,
    WindowDims,
)


def awkward_cases(lanes):
    """Head widths and conv channels are multiples of `lanes`."""
    attention = [
        AttentionDims(6, 2, 3 * lanes, 12, qk_norm=True, output_gate=True),
        AttentionDims(2, 2, 3 * lanes, 3 * lanes, skips_first_key=True),
        AttentionDims(5, 1, 2 * lanes, 0, head_gate=True),
    ]
    windows = [WindowDims(replace(attention[0], output_gate=False, head_gate=True), 21), WindowDims(attention[1], 1)]
    windows.append(WindowDims(AttentionDims(5, 1, 2 * lanes, 0, output_gate=True), 37 * lanes // 2))
    latent = [LatentDims(3, 6 * lanes, 2 * lanes, rope=True, output_gate=True), LatentDims(2, 3 * lanes, lanes)]
    sparse = [
        SparseDims(attention[0], IndexerDims(3, 2 * lanes, 4 * 66, 4)),
        SparseDims(replace(attention[2], skips_first_key=True), IndexerDims(1, 3 * lanes, 20 * 3, 20)),
    ]
    dims = {
        "matmul": [MatmulDims(203, activation) for activation in Activation]
        + [MatmulDims(203, activation, adapted=True) for activation in (Activation.NONE, Activation.SWIGLU)]
        + [MatmulDims(40, Activation.SWIGLU, limited=True)],
        "matmul_by_head": [HeadMatmulDims(3, 45, 70), HeadMatmulDims(2, 40, 20, adapted=True)],
        "embed": [203],
        "experts": [
            ExpertDims(5, 3, 150, 45, renormalize=False, shared=True, shared_gate=True),
            ExpertDims(5, 2, 40, 45, Activation.RELU2, sigmoid=True, shared=True),
            ExpertDims(3, 2, 40, 20, adapted=True),
            ExpertDims(9, 3, 40, 20, sigmoid=True, limited=True, groups=ExpertGroups(3, 2)),
        ],
        "add": [203],
        "scale": [203],
        "concat": [203],
        "rms_norm": [203],
        "add_rms_norm": [203],
        **{f"{verb}_streams": [StreamDims(3, 203, 11)] for verb in ("spread", "write", "mix")},
        "silu": [203],
        "gated_rms_norm": [
            GatedNormDims(80, 40),
            GatedNormDims(150, 75, gate_first=True),
            GatedNormDims(150, 50, sigmoid=True),
            GatedNormDims(80, 40, normalizes=False),
        ],
        "rotate_and_store": attention,
        "attention": attention,
        "window_attention": windows,
        "advance_windows": windows[:2],
        "causal_conv": [
            ConvDims(11 * lanes, 4),
            ConvDims(3 * lanes, 2, bias=True, silu=False),
            ConvDims(3 * lanes, 3, gated=True),
            ConvDims(lanes, 10),
        ],
        "recurrence": [
            RecurrenceDims(1, 2, 24, 5 * lanes),
            RecurrenceDims(2, 4, 12, 2 * lanes, delta_rule=False),
            RecurrenceDims(2, 2, 21, 2 * lanes, channel_decay=True),
            RecurrenceDims(1, 1, 24, 3 * lanes, channel_decay=True, floor=-5.0),
        ],
        "hash_ngrams": [NgramDims(1, 1, 9, ngram_size=4, heads_per_ngram=3), NgramDims(1, 1, 1, 2, 1)],
        "read_rows": [NgramDims(1, 1, 3 * width, ngram_size=2, heads_per_ngram=3) for width in (21, 160, 256)],
        "gate_ngrams": [NgramDims(hidden=75, streams=3, embed_dim=1, ngram_size=2, heads_per_ngram=1)],
        "layer_norm": [203],
        "add_bias": [203],
        "rotate_patches": [PatchDims(3, 20)],
        "attend_patches": [PatchDims(3, 20), PatchDims(1, 72)],
        "store_latents": latent,
        "latent_attention": latent,
        "pool_and_store": sparse,
        "pick_groups": sparse,
        "sparse_attention": sparse,
        "copy_slots": [(3, 50)],
        "edit_logits": [1003],
        "sample": [1003],
    }
    return {name: [KernelCase(name, one) for one in variants] for name, variants in dims.items()}


def fp8_rounding(kernels):
    """Stores every FP8 number, every tie between two, and what lies beyond. Gives the bytes, and PyTorch's."""
    numbers = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    ties = (numbers[1:] + numbers[:-1]) / 2
    values = torch.cat([numbers, ties, ties * 1.001, ties * 0.999, torch.tensor([449, 1e9, torch.inf, 1e-9])])
    values = torch.cat([values, -values, torch.full((6,), torch.nan)])
    kv = torch.zeros(1, 2, 1, 1, 1024, dtype=FP8)
    batch = Batch.of([BatchRow([0], 0, 0, 0, [0])], 1, kernels.device)
    kernels.rotate_and_store(values.repeat(3)[None], None, None, kv, batch)
    return kv[0, 1, 0, 0].view(torch.uint8), values.clamp(-448, 448).to(FP8).view(torch.uint8)
