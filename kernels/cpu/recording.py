"""Keeps PyTorch's own operations out of a recorded decode."""

from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode

from warmstate.kernels.reference import CaptureError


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
