"""The case for sampling."""

from warmstate.kernels.cases.inputs import Inputs, Run
from warmstate.kernels.interface import Draw

DRAWS = [
    Draw(temperature=0, top_k=0, top_p=1, min_p=0, key=0),
    Draw(temperature=1, top_k=0, top_p=1, min_p=0, key=977),
    Draw(temperature=0.7, top_k=20, top_p=0.8, min_p=0, key=1954),
    Draw(temperature=1.3, top_k=0, top_p=0.9, min_p=0, key=2931),
    Draw(temperature=1, top_k=0, top_p=1, min_p=0.05, key=3908),
]


def sample(inputs: Inputs, vocab: int) -> Run:
    logits = 3 * inputs.parameter(len(DRAWS), vocab)
    return lambda: [inputs.kernels.sample(logits, DRAWS)]
