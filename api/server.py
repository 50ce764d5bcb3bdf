"""Starts a server in the order that finds mistakes soonest, and runs it until it is told to stop."""

import asyncio
import contextlib
import gc
import ipaddress
import math
import signal
import socket
from collections.abc import Callable
from dataclasses import dataclass, replace
from types import FrameType
from typing import TYPE_CHECKING

import torch
import uvicorn
from rich.console import Console
from rich.progress import Progress
from starlette.types import ASGIApp

from warmstate.actors.private_ray import ray_session
from warmstate.api.chat.template import ChatTemplate
from warmstate.api.listener import listen, unavailable
from warmstate.runtime.config import EngineConfig
from warmstate.runtime.errors import StartupError
from warmstate.runtime.hub import open_model
from warmstate.runtime.intake import Intake
from warmstate.runtime.models.tensors import TensorReader
from warmstate.runtime.scheduling.router import Routing
from warmstate.runtime.sizes import format_size
from warmstate.runtime.spec import ModelSpec
from warmstate.runtime.tokenizer import Tokenizer
from warmstate.runtime.worker.sizing import settle

if TYPE_CHECKING:  # it imports ray, which must wait for the session
    from warmstate.api.service import Service

PRIVATE_CPUS_PER_RANK = 0.01  # a private Ray only launches: `threads` is what divides the cores
GRACE_SECONDS = 2

console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)


@dataclass(frozen=True)
class ServerConfig:
    model: str
    host: str
    port: int
    num_ranks: int
    routing: Routing
    ray_address: str | None
    served_model_name: str | None
    chat_template: str | None
    api_key: str | None
    max_queued_requests: int


class _Server(uvicorn.Server):
    """Gives replies a moment to finish at shutdown, and then ends them with an error."""

    def __init__(self, app: ASGIApp, end_replies: Callable[[], None]) -> None:
        super().__init__(
            uvicorn.Config(app, log_level="warning", ws="none", timeout_graceful_shutdown=GRACE_SECONDS + 2)
        )
        self._end_replies = end_replies

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(GRACE_SECONDS, self._end_replies)
        await super().shutdown(sockets)


def run_server(server: ServerConfig, engine: EngineConfig) -> None:
    _interrupt_on_signals()
    with listen(server.host, server.port) as listener, contextlib.ExitStack() as ray:
        with unavailable(listener):
            service = _start(server, engine, ray)
            from warmstate.api.app import create_app

            app = create_app(service, server.api_key)
        _announce(server, service, *listener.getsockname()[:2])
        gc.freeze()
        _Server(app, service.cluster.shut_down).run([listener])


def _start(server: ServerConfig, engine: EngineConfig, ray: contextlib.ExitStack) -> "Service":
    spec = open_model(server.model)
    TensorReader(spec.folder, spec.fp8_block)  # finds a missing or truncated shard
    tokenizer = Tokenizer(spec.folder)
    template = ChatTemplate(tokenizer, server.chat_template)
    cpus: float = engine.threads or 1
    if not server.ray_address:
        engine, cpus = _fit_this_host(engine, spec, server.num_ranks), PRIVATE_CPUS_PER_RANK
    gpus = server.num_ranks * (engine.device == "cuda")
    ray.enter_context(ray_session(server.ray_address, math.ceil(cpus * server.num_ranks), gpus))
    _interrupt_on_signals()  # Ray has put in a handler of its own

    from warmstate.actors.launch import launch
    from warmstate.api.service import Service

    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("Loading", total=1)
        cluster = launch(spec, engine, server.num_ranks, server.routing, cpus, lambda s: bar.update(task, completed=s))
    intake = Intake(spec, tokenizer, cluster.capacity)
    return Service(server.served_model_name or server.model, cluster, intake, template, server.max_queued_requests)


def _announce(server: ServerConfig, service: "Service", address: str, port: int) -> None:
    workers = service.cluster.workers
    warnings = [warning for worker in workers for warning in worker.warnings]
    if not (server.api_key or ipaddress.ip_address(address).is_loopback):
        warnings.append(f"listening on {address} with no --api-key: anyone who can reach it may use it")
    for warning in dict.fromkeys(warnings):
        console.print(f"warning: {warning}", style="yellow")
    url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
    cache = format_size(service.cluster.capacity.layout.budget_bytes)
    console.print(
        f"Serving {service.name} at {url} on {len(workers)} x {workers[0].backend}, each with {cache} of cache"
    )


def _fit_this_host(engine: EngineConfig, spec: ModelSpec, num_ranks: int) -> EngineConfig:
    device = settle(engine, spec, num_ranks).device
    if device == "cuda" and (gpus := torch.cuda.device_count()) < num_ranks:
        raise StartupError(f"{num_ranks} ranks need a GPU each, and this host has {gpus}")
    return replace(engine, device=device)


def _interrupt_on_signals() -> None:
    """The first signal unwinds through the clean-up, and later ones cannot cut that short."""
    signals = signal.SIGINT, signal.SIGTERM, signal.SIGHUP

    def interrupt(number: int, frame: FrameType | None) -> None:
        for other in signals:
            signal.signal(other, signal.SIG_IGN)
        raise KeyboardInterrupt

    for number in signals:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
            signal.signal(number, interrupt)
