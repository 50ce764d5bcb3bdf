"""Records a decode, and keeps PyTorch's own operations from going missing in it."""

import ctypes
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from warmstate.kernels.cpu import _native
from warmstate.kernels.reference import CaptureError


class Recording:
    """Collects the stages of a replay: programs of native calls, and any Python functions between them."""

    def __init__(self) -> None:
        self._stages: list[Callable[[], object]] = []
        self._calls: list[bytes] = []

    def add_native(self, call: bytes) -> None:
        self._calls.append(call)

    def add_function(self, function: Callable[..., object], tensors: Sequence[Tensor]) -> None:
        self._end_program()
        self._stages.append(partial(function, *map(_by_address, tensors)))

    def finish(self) -> list[Callable[[], object]]:
        self._end_program()
        return self._stages

    def _end_program(self) -> None:
        if self._calls:
            self._stages.append(partial(_native.run, b"".join(self._calls)))
            self._calls = []


class OnlyViews(TorchDispatchMode):
    """Refuses every PyTorch operation but views.

    A recording holds only native calls. Anything else, such as a kernel inherited from the
    reference, would run once while recording and be missing from every replay.
    """

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing here is compiled, and importing dynamo takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not func.is_view:
            raise CaptureError(f"the forward calls {func}, which is not a native kernel")
        return func(*args, **(kwargs or {}))


def _by_address(tensor: Tensor) -> Tensor:
    """Views a tensor without keeping it alive, as a native call does, so that later activations reuse its memory."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    memory = (ctypes.c_byte * (span * tensor.itemsize)).from_address(tensor.data_ptr())
    return torch.frombuffer(memory, dtype=tensor.dtype).as_strided(tensor.shape, tensor.stride())
