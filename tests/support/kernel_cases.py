"""Every kernel in every variant, at sizes that are multiples of as little as possible."""

from warmstate.kernels.dims import (
    Activation,
    AttentionDims,
    ConvDims,
    ExpertDims,
    GatedNormDims,
    KernelCase,
    MatmulDims,
    RecurrenceDims,
)


def awkward_cases(lanes):
    """Head widths and conv channels are multiples of `lanes`."""
    attention = [
        AttentionDims(6, 2, 3 * lanes, 12, qk_norm=True, output_gate=True),
        AttentionDims(2, 2, 3 * lanes, 3 * lanes, skips_first_key=True),
        AttentionDims(5, 1, 2 * lanes, 0),
    ]
    dims = {
        "matmul": [MatmulDims(203, activation) for activation in Activation],
        "embed": [203],
        "experts": [
            ExpertDims(5, 3, 150, 45, renormalize=False, shared=True, shared_gate=True),
            ExpertDims(5, 2, 40, 45, Activation.RELU2, sigmoid=True, shared=True),
            ExpertDims(3, 2, 40, 20),
        ],
        "add": [203],
        "concat": [203],
        "rms_norm": [203],
        "add_rms_norm": [203],
        "gated_rms_norm": [GatedNormDims(80, 40), GatedNormDims(150, 75, gate_first=True)],
        "rotate_and_store": attention,
        "attention": attention,
        "causal_conv": [
            ConvDims(11 * lanes, 4),
            ConvDims(3 * lanes, 2, bias=True, silu=False),
            ConvDims(3 * lanes, 3, gated=True),
        ],
        "recurrence": [RecurrenceDims(1, 2, 24, 5 * lanes), RecurrenceDims(2, 4, 12, 2 * lanes, delta_rule=False)],
        "copy_slots": [(3, 50)],
        "sample": [1003],
    }
    return {name: [KernelCase(name, one) for one in variants] for name, variants in dims.items()}
