"""A CUDA graph that is cut for the host's work, on stand-ins for `torch.cuda`."""

import contextlib
from types import SimpleNamespace

import pytest
import torch

from warmstate.kernels.reference import CaptureError

graphs = pytest.importorskip("warmstate.kernels.cuda.graphs")


@pytest.fixture
def device(monkeypatch):
    """Its `queue` does some work at once, or puts it into the graph that is being captured."""
    device = SimpleNamespace(done=[], capturing=None, sync_mode="default")
    device.queue = lambda work: (device.done if device.capturing is None else device.capturing).append(work)

    class Graph(list):
        def replay(self):
            device.done.extend(self)

    @contextlib.contextmanager
    def capturing(graph, pool, capture_error_mode):
        assert device.capturing is None
        device.capturing = graph
        try:
            yield
        finally:
            device.capturing = None

    stand_ins = {"CUDAGraph": Graph, "graph": capturing, "graph_pool_handle": object}
    stand_ins["get_sync_debug_mode"] = lambda: device.sync_mode
    stand_ins["set_sync_debug_mode"] = lambda mode: setattr(device, "sync_mode", mode)
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    return device


def test_the_host_works_between_two_graphs_at_every_launch(device):
    pool = graphs.GraphPool()

    def on_host():
        assert device.capturing is None and device.sync_mode == "default"
        device.done.append("host")

    def run(fails=False):
        device.queue("before")
        pool.call_host(on_host)
        device.queue("after")
        if fails and device.capturing:
            raise RuntimeError("not capturable")
        return "result"

    with pytest.raises(CaptureError):
        pool.capture(lambda: run(fails=True))
    launch = pool.capture(run)
    device.done.clear()
    assert launch() == launch() == run() == "result"
    assert device.done == ["before", "host", "after"] * 3
