"""Back ends that behave as a GPU does, in the ways that can go wrong without one noticing."""

import contextlib
import weakref
from unittest import mock

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from warmstate.kernels.cpu.backend import CpuKernels
from warmstate.kernels.interface import HostEvent
from warmstate.kernels.params import Activation
from warmstate.kernels.reference import CaptureError

HOST_READS = {"item", "tolist", "numpy", "nonzero", "__bool__", "__int__", "__float__", "__index__"}


class Lagging:
    """A device that is always behind: a copy to the host holds rubbish until a later event has been waited for."""

    is_asynchronous = True

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.copies, self.reached, self.waits = [], 0, 0

    def to_host(self, tensor):
        copy = torch.full_like(tensor, torch.nan if tensor.is_floating_point() else -1)
        self.copies.append((copy, tensor.clone()))
        return copy

    def record_event(self):
        return _LaggingEvent(self)


class _LaggingEvent(HostEvent):
    def __init__(self, device):
        super().__init__()
        self._device, self._place = device, len(device.copies)

    def query(self):
        return self._device.reached >= self._place

    def synchronize(self):
        device = self._device
        device.waits += 1
        for copy, values in device.copies[device.reached : self._place]:
            copy.copy_(values)
        device.reached = max(device.reached, self._place)

    def elapsed_time(self, end_event):
        assert self.query() and end_event.query(), "an event that has not been reached has no time"
        return super().elapsed_time(end_event)


class LaggingCpuKernels(Lagging, CpuKernels):
    pass


class Taping:
    """Gives interpreted Triton kernels a `capture` like a CUDA graph's.

    It freezes grids, numbers and addresses, launches nothing while it captures, and refuses reads by the
    host. Before each launch of the graph, memory that was left uninitialised is spoilt.
    """

    tape = None
    graph_launches = 0

    def launch(self, kernel, grid, *arguments, **constants):
        if self.tape is None:
            kernel[grid](*arguments, **constants)
        else:
            self.tape.append(lambda: kernel[grid](*arguments, **constants))

    def call_host(self, function):
        if self.tape is None:
            function()
        else:
            self.tape.append(function)

    def capture(self, run):
        tape = self.tape = []
        try:
            with torch.inference_mode(False), _NoHostReads(), _TapeTorch(tape):
                result = run()
        finally:
            self.tape = None

        def launch_graph():
            self.graph_launches += 1
            for operation in tape:
                operation()
            return result

        return launch_graph


class _NoHostReads(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ in HOST_READS:
            raise CaptureError(f"the host reads a tensor with {func.__name__}")
        return func(*args, **(kwargs or {}))


class _Mode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False


class _TapeTorch(_Mode):
    def __init__(self, tape):
        super().__init__()
        self._tape = tape

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if name in ("lift_fresh", "_local_scalar_dense", "nonzero"):
            raise CaptureError(f"{name} needs the host")
        result = func(*args, **kwargs)
        if "empty" in name:
            self._tape.append(lambda: result.fill_(torch.nan if result.is_floating_point() else -(1 << 20)))
        elif not func.is_view and name != "_unsafe_view":
            self._tape.append(lambda: result.copy_(func(*args, **kwargs)))
        return result


@contextlib.contextmanager
def cuda_libraries():
    """Gives the CPU what PyTorch has only on a GPU, with the layouts that it insists on there. Lists the calls."""
    calls, grouped_mm = [], F.grouped_mm

    def scaled(a, b, a_scales, recipe, b_scales, _, output_dtype):
        calls.append("scaled_mm")
        (rows, inputs), outputs = a.shape, b.shape[1]
        assert a.is_contiguous() and b.T.is_contiguous() and rows % 4 == inputs % 16 == outputs % 16 == 0
        if recipe == F.ScalingType.RowWise:
            assert (a_scales.shape, b_scales.shape) == ((rows, 1), (1, outputs))
            assert a_scales.is_contiguous() and b_scales.is_contiguous()
            return ((a.float() * a_scales) @ (b.float() * b_scales)).to(output_dtype)
        assert (a_scales.stride(), b_scales.stride()) == ((1, rows), (1, outputs))
        a, b = a.float() * a_scales.repeat_interleave(128, 1), b.T.float() * b_scales.repeat_interleave(128, 1)
        return (a @ b.T).to(output_dtype)

    def grouped(a, b, offs):
        calls.append("grouped_mm")
        return grouped_mm(a, b, offs=offs)

    def flash(q, k, v, is_causal, scale):
        calls.append("flash")
        assert is_causal and all(x.stride(3) == 1 for x in (q, k, v))
        seen = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).tril(k.shape[2] - q.shape[2])
        return (F.scaled_dot_product_attention(q, k, v, seen, scale=scale, enable_gqa=True),)

    with (
        mock.patch.multiple(F, scaled_mm=scaled, grouped_mm=grouped),
        mock.patch.object(torch.ops.aten, "_scaled_dot_product_flash_attention", flash),
    ):
        yield calls


class Shapes:
    """Runs on the meta device, where a tensor has no values: any read by the host raises an error."""

    graph_launches = 0

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self._packed = weakref.WeakValueDictionary()

    def pack(self, matrix, activation=Activation.NONE, sensitive=False):
        """Packs only the first matrix of each kind, since the others would give the same."""
        kind = matrix.shape, tuple(part.signature() for part in matrix.parts), activation, sensitive
        weight = self._packed[kind] = self._packed.get(kind) or super().pack(matrix, activation, sensitive)
        return weight

    def to_host(self, tensor):
        with _disable_current_modes():
            return torch.zeros(tensor.shape, dtype=tensor.dtype)

    def call_host(self, function):
        """Has no values to give the host."""

    def capture(self, run):
        result = run()

        def launch_graph():
            self.graph_launches += 1
            return result

        return launch_graph


class Meter(_Mode):
    """Counts the operations that a device would run, copies to it among them, and the peak of their results' bytes."""

    def __init__(self):
        super().__init__()
        self.operations = self.peak_bytes = 0
        self._alive = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        on_device = [leaf for leaf in tree_leaves(result) if torch.is_tensor(leaf) and leaf.is_meta]
        if on_device and not func.is_view:
            self.operations += 1
            given = {id(leaf.untyped_storage()) for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)}
            for storage in (tensor.untyped_storage() for tensor in on_device):
                if id(storage) not in given:
                    self._alive[id(storage)] = storage.nbytes()
                    weakref.finalize(storage, self._alive.pop, id(storage), None)
            self.peak_bytes = max(self.peak_bytes, sum(self._alive.values()))
        return result
