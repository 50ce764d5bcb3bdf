"""Random matrices in every stored form. Each maker takes a shape, whose rows are a multiple of 256."""

from functools import partial

import pytest
import torch

from warmstate.kernels.checks.inputs import random_matrix
from warmstate.kernels.formats import Format
from warmstate.kernels.formats.matrix import Matrix
from warmstate.kernels.params import Activation, Experts, Routing


def stored(format, *shape):
    if format.name.startswith(("IQ2", "IQ3")):
        pytest.importorskip("gguf")  # which has their grids
    return random_matrix(format, shape, torch.default_generator)


def int4(group, dtype, has_zeros, *shape):
    """A `group` of None is the whole row."""
    *rows, inputs = shape
    groups = inputs // (group or inputs)
    nibbles = torch.randint(256, (*rows, inputs // 2), dtype=torch.uint8)
    zeros = torch.randint(17, (*rows, groups), dtype=torch.uint8) if has_zeros else None
    return Matrix.int4(nibbles, (torch.randn(*rows, groups) / (8 * inputs**0.5)).to(dtype), zeros)


def reordered(*shape):
    """Each expert has its own order of columns."""
    return stored(Format.Q4_K, *shape).with_columns(torch.rand(*shape[:-2], shape[-1]).argsort(-1))


def mixed(*shape):
    """The formats change in the middle of a panel, and in both halves of a gated matrix."""
    *experts, rows, inputs = shape
    makers = STORED["Q4_K"], STORED["Q6_K"], reordered, STORED["DENSE"], STORED["FP8"]
    sizes = map(len, torch.arange(rows).tensor_split(len(makers)))
    return Matrix.join([make(*experts, size, inputs) for make, size in zip(makers, sizes, strict=True)])


STORED = {format.name: partial(stored, format) for format in Format} | {
    "int4, fp16, 32": partial(int4, 32, torch.float16, False),
    "int4, float32, 32": partial(int4, 32, torch.float32, True),
    "int4, bf16, 64": partial(int4, 64, torch.bfloat16, False),
    "int4, fp16, 128": partial(int4, 128, torch.float16, True),
    "int4, by row": partial(int4, None, torch.bfloat16, True),
    "reordered": reordered,
    "mixed": mixed,
}


def stored_bytes(matrix):
    return sum(tensor.nbytes for part in matrix.parts for tensor in part.row_tensors().values())


def weight_results(kernels, make, tokens, inputs=512):
    """Runs every kernel that reads weights. Equal arguments give equal inputs on any back end."""
    torch.manual_seed(0)
    x, logits = (torch.randn(tokens, width).to(kernels.device, kernels.activation_dtype) for width in (inputs, 3))
    weights = [kernels.pack(make(38, inputs), activation) for activation in Activation]
    results = [kernels.matmul(x, weight) for weight in weights]
    results.append(kernels.embed(torch.arange(0, 38, 3, dtype=torch.int32, device=kernels.device), weights[0], 1.5))
    up, down = kernels.pack(make(3, 512, inputs), Activation.SWIGLU), kernels.pack(make(3, inputs, 256))
    return [*results, kernels.experts(x, logits, Experts(up, down, Routing(2, True)), None)]
