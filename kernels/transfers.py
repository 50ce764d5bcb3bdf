"""Copies to a device and points in its queue of work, so that the host can run ahead of it."""

import time
from typing import Any, Protocol, Self

import torch
from numpy.typing import NDArray
from torch import Tensor


class Event(Protocol):
    """A point in a device's queue. The methods are those of `torch.cuda.Event`."""

    def query(self) -> bool:
        """Whether the device has reached it."""

    def synchronize(self) -> None: ...

    def elapsed_time(self, end_event: Self, /) -> float:
        """Gives the milliseconds until a later event. The device must have reached both."""


class HostEvent:
    """An event on a CPU, whose kernels have finished when they return."""

    def __init__(self) -> None:
        self._seconds = time.perf_counter()

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, end_event: Self, /) -> float:
        return 1000 * (end_event._seconds - self._seconds)


def seconds_between(start: Event, end: Event) -> float:
    return start.elapsed_time(end) / 1000


def to_device(values: NDArray[Any], device: torch.device) -> Tensor:
    """Queues one copy. It goes through pinned memory, because any other copy may wait for the device."""
    host = torch.from_numpy(values)
    if device.type == "cuda":
        host = host.pin_memory()
    return host.to(device, non_blocking=True)
