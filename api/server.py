"""Starts a server in the order that finds mistakes soonest, and runs it until it is told to stop."""

import contextlib
import gc
import ipaddress
import math
import signal
import socket
from collections.abc import Iterator
from dataclasses import dataclass, replace
from types import FrameType

import torch
import uvicorn
from rich.console import Console
from rich.progress import Progress

from warmstate.actors.private_ray import ray_session
from warmstate.api.chat.template import ChatTemplate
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

PRIVATE_CPUS_PER_RANK = 0.01  # a private Ray only launches: `threads` is what divides the cores
SHUTDOWN_SECONDS = 3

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


def run_server(server: ServerConfig, engine: EngineConfig) -> None:
    _interrupt_on_signals()
    with _listen(server.host, server.port) as listener:
        spec = open_model(server.model)
        TensorReader(spec.folder, spec.fp8_block)  # finds a missing or truncated shard
        tokenizer = Tokenizer(spec.folder)
        template = ChatTemplate(tokenizer, server.chat_template)
        cpus: float = engine.threads or 1
        if not server.ray_address:
            engine, cpus = _fit_this_host(engine, spec, server.num_ranks), PRIVATE_CPUS_PER_RANK
        gpus = server.num_ranks * (engine.device == "cuda")
        with ray_session(server.ray_address, math.ceil(cpus * server.num_ranks), gpus):
            from warmstate.actors.launch import launch
            from warmstate.api.app import create_app
            from warmstate.api.service import Service

            _interrupt_on_signals()  # Ray has put in a handler of its own
            with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
                task = bar.add_task("Loading", total=1)
                cluster = launch(spec, engine, server.num_ranks, server.routing, cpus, lambda s: bar.update(task, completed=s))
            for warning in dict.fromkeys(warning for worker in cluster.workers for warning in worker.warnings):
                console.print(f"warning: {warning}", style="yellow")
            address, port = listener.getsockname()[:2]
            if not (server.api_key or ipaddress.ip_address(address).is_loopback):
                console.print(f"warning: listening on {address} with no --api-key: anyone may use it", style="yellow")

            name, intake = server.served_model_name or server.model, Intake(spec, tokenizer, cluster.capacity)
            app = create_app(Service(name, cluster, intake, template, server.max_queued_requests), server.api_key)
            url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
            ranks = f"{server.num_ranks} x {cluster.workers[0].backend}"
            cache = format_size(cluster.capacity.layout.budget_bytes)
            console.print(f"Serving {name} at {url} on {ranks}, with {cache} of cache each")
            gc.freeze()
            config = uvicorn.Config(app, log_level="warning", ws="none", timeout_graceful_shutdown=SHUTDOWN_SECONDS)
            uvicorn.Server(config).run([listener])


def _fit_this_host(engine: EngineConfig, spec: ModelSpec, num_ranks: int) -> EngineConfig:
    device = settle(engine, spec, num_ranks).device
    if device == "cuda" and (gpus := torch.cuda.device_count()) < num_ranks:
        raise StartupError(f"{num_ranks} ranks need a GPU each, and this host has {gpus}")
    return replace(engine, device=device)


@contextlib.contextmanager
def _listen(host: str, port: int) -> Iterator[socket.socket]:
    """The port is taken first. Connections wait in its backlog until the ranks have started."""
    try:
        family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise StartupError(f"cannot listen on {host} port {port}: {str(error.strerror).partition(' (')[0]}") from error
    with listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        yield listener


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
