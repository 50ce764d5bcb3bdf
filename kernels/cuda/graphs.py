"""Captures CUDA graphs, and times work on a GPU."""

import contextlib
import gc
import logging
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, TypeVar

import torch
from triton.testing import do_bench

from warmstate.kernels.reference import CaptureError

log = logging.getLogger(__name__)

T = TypeVar("T")


class GraphPool:
    """Captures graphs that share one pool of memory."""

    def __init__(self) -> None:
        self._stages: list[Callable[[], object]] = []  # during a capture: graphs, and the host's work between them
        self._stage = contextlib.ExitStack()  # closing it ends the last of those graphs

    @cached_property
    def _pool(self) -> Any:
        return torch.cuda.graph_pool_handle()

    def capture(self, run: Callable[[], T]) -> Callable[[], T]:
        try:
            with sync_debug_mode("error"):
                run()  # lets cuBLAS set up, and finds a host read while it can still be recovered from
            with _no_garbage_collection(), self._stage:
                self._begin_stage()
                result = run()
        except RuntimeError as error:
            log.exception("a step could not be captured")
            raise CaptureError(str(error).partition("\n")[0]) from error
        finally:
            stages, self._stages = self._stages, []

        def launch() -> T:
            for stage in stages:
                stage()
            return result

        return launch

    def call_host(self, function: Callable[[], object]) -> None:
        """Calls a function that may wait for the device. During a capture, it goes between two graphs."""
        if self._stages:
            self._stage.close()
            self._stages.append(function)
            self._begin_stage()
        else:
            with sync_debug_mode("default"):
                function()

    def _begin_stage(self) -> None:
        graph = torch.cuda.CUDAGraph()
        self._stages.append(graph.replay)
        self._stage.enter_context(torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"))


def device_seconds(run: Callable[[], object], is_captured: bool) -> float:
    """Times `run` with the GPU's cache emptied, as a step finds it, and as a graph if it would be part of one."""
    if is_captured:
        run()  # which compiles
        run = GraphPool().capture(run)
    return float(do_bench(run, warmup=2, rep=10, return_mode="median")) / 1000


@contextlib.contextmanager
def sync_debug_mode(mode: str) -> Iterator[None]:
    """Sets what PyTorch does when the host waits for a GPU. With "error", it raises."""
    usual = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode(mode)
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(usual)


@contextlib.contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """A collection could destroy an old graph or event, and such a call voids a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
