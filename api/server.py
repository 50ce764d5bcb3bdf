"""Starts a server in the order that finds mistakes soonest, and runs it until it is told to stop."""

import asyncio
import contextlib
import gc
import ipaddress
import logging
import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
import uvloop
from rich.console import Console
from rich.progress import Progress

from warmstate.actors.plan import Plan
from warmstate.actors.private_ray import ray_session
from warmstate.actors.ray_watchdog import RayWatchdog
from warmstate.api.serving.listener import listen, unavailable
from warmstate.api.serving.shutdown import DrainingServer, ignore_signals, interrupt_on_signals
from warmstate.runtime.chat.template import ChatTemplate
from warmstate.runtime.config import EngineConfig
from warmstate.runtime.errors import StartupError
from warmstate.runtime.hub import open_model
from warmstate.runtime.intake import Intake
from warmstate.runtime.models.spec import ModelSpec
from warmstate.runtime.models.weights.safetensors import SafetensorsSource
from warmstate.runtime.scheduling.router import Routing
from warmstate.runtime.sizes import format_size
from warmstate.runtime.tokenizer import Tokenizer
from warmstate.runtime.worker.sizing import settle

if TYPE_CHECKING:  # these import ray, which must wait for the session
    from warmstate.actors.cluster import Cluster
    from warmstate.api.service import Service

PRIVATE_CPUS_PER_RANK = 0.01  # a private Ray only launches: `threads` is what divides the cores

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
    default_chat_template_kwargs: dict[str, Any]
    allow_special_tokens: bool
    stream_tool_arguments: bool
    api_key: str | None
    max_queued_requests: int
    log_requests: bool
    placement_timeout: float
    heartbeat_timeout: float
    drain_timeout: float


def run_server(server: ServerConfig, engine: EngineConfig) -> None:
    interrupt_on_signals()
    _log_to_stderr(server.log_requests)
    with listen(server.host, server.port) as listener, contextlib.ExitStack() as stack:
        with unavailable(listener):
            spec = open_model(server.model)
            SafetensorsSource(spec)  # finds a missing or truncated shard
            tokenizer = Tokenizer(spec.folder)
            template = ChatTemplate(
                tokenizer, server.chat_template, server.default_chat_template_kwargs, server.allow_special_tokens
            )
            plan = _plan(server, engine, spec)
            cpus, gpus = plan.cpus_per_rank * plan.num_ranks, plan.num_ranks * (plan.config.device == "cuda")
            watchdog = stack.enter_context(
                ray_session(server.ray_address, math.ceil(cpus), gpus, plan.heartbeat_timeout)
            )
            interrupt_on_signals()  # Ray has put in a handler of its own
            from warmstate.api.app import create_app
            from warmstate.api.service import Service

            loop = stack.enter_context(asyncio.Runner(loop_factory=uvloop.new_event_loop))
            cluster = loop.run(_start_cluster(plan, watchdog))
            intake, name = Intake(spec, tokenizer, cluster.capacity), server.served_model_name or server.model
            service = Service(name, cluster, intake, template, server.max_queued_requests, server.stream_tool_arguments)
            stack.callback(service.grammars.close)
            app = create_app(service, server.api_key)
        _announce(server, service, *listener.getsockname()[:2])
        gc.freeze()
        loop.run(DrainingServer(app, cluster, server.drain_timeout, watchdog).serve([listener]))
        ignore_signals()


def _plan(server: ServerConfig, engine: EngineConfig, spec: ModelSpec) -> Plan:
    cpus: float = engine.threads or 1
    if not server.ray_address:
        engine, cpus = _fit_this_host(engine, spec, server.num_ranks), PRIVATE_CPUS_PER_RANK
    return Plan(
        spec, engine, server.num_ranks, cpus, server.routing, server.placement_timeout, server.heartbeat_timeout
    )


async def _start_cluster(plan: Plan, watchdog: RayWatchdog) -> "Cluster":
    from warmstate.actors.cluster import Cluster

    cluster = Cluster(plan)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("Loading", total=1)
        with watchdog.on_loss(lambda cause: bar.stop()):  # or the terminal would be left without a cursor
            await cluster.start(lambda share: bar.update(task, completed=share))
    return cluster


def _log_to_stderr(requests: bool) -> None:
    handler, ours = logging.StreamHandler(), logging.getLogger("warmstate")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    ours.addHandler(handler)
    ours.setLevel(logging.INFO)
    ours.propagate = False
    ours.getChild("requests").setLevel(logging.INFO if requests else logging.WARNING)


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
    settled = settle(engine, spec, num_ranks, before_launch=True)
    if settled.device == "cuda" and (gpus := torch.cuda.device_count()) < num_ranks:
        raise StartupError(f"{num_ranks} ranks need a GPU each, and this host has {gpus}")
    return replace(engine, device=settled.device, disk_cache=settled.disk_cache)  # the actors have another home
