import pytest
import torch

from warmstate.cache.ops import LinearStateCacheOp
from warmstate.kernels.cpu.backend import CpuKernels
from warmstate.kernels.reference import Kernels
from warmstate.runtime.worker.memory import restore_linear_state_slots

HASH = b"some prefix"


@pytest.fixture(params=["reference", "native"])
def kernels(request):
    return Kernels(torch.device("cpu"), torch.float32) if request.param == "reference" else CpuKernels(torch.float32, 2)


def states(layers=2, slots=4, stride=1):
    return torch.randn(layers, slots, 3, 8), torch.randn(layers, slots * stride, 2, 4, 4)


def test_without_a_restore_the_default_stands(kernels):
    warm = [1, 0]
    assert restore_linear_state_slots(kernels, states(), [LinearStateCacheOp(0), LinearStateCacheOp(1)], warm) == []
    assert warm == [1, 0]


@pytest.mark.parametrize("stride", [1, 3])
def test_a_valid_source_is_copied_in_every_layer_and_nothing_else_changes(kernels, stride):
    conv, ssm = states(stride=stride)
    want_conv, want_ssm, warm = conv.clone(), ssm.clone(), [0]
    want_conv[:, 1] = conv[:, 3]
    want_ssm[:, stride : 2 * stride] = ssm[:, 3 * stride :]
    assert restore_linear_state_slots(kernels, [ssm, conv], [LinearStateCacheOp(1, HASH, 3)], warm) == []
    assert warm == [1] and torch.equal(conv, want_conv) and torch.equal(ssm, want_ssm)


@pytest.mark.parametrize(("live", "source", "layers"), [(0, -1, 2), (0, 4, 2), (4, 0, 2), (0, 1, 0)])
def test_no_source_a_slot_out_of_range_or_no_layer_fails_the_row(kernels, live, source, layers):
    ops, warm = [LinearStateCacheOp(2), LinearStateCacheOp(live, HASH, source)], [1, 1]
    assert restore_linear_state_slots(kernels, states(layers, stride=3), ops, warm) == [1]
    assert warm == [1, 0]
