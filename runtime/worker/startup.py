"""Brings a worker up: kernels, their self-check, weights, then the cache."""

import os
from collections.abc import Callable
from dataclasses import replace

import torch

from warmstate.cache.events import Tier
from warmstate.kernels.backends import choose_kernels
from warmstate.kernels.reference import Kernels
from warmstate.kernels.selfcheck import check_and_repair
from warmstate.runtime.config import Capacity, EngineConfig, WorkerInfo
from warmstate.runtime.errors import StartupError, first_line
from warmstate.runtime.hub import on_this_host as on_this_host
from warmstate.runtime.models import draft_head
from warmstate.runtime.models.decoder import Decoder
from warmstate.runtime.models.loader import load_model
from warmstate.runtime.models.spec import ModelSpec
from warmstate.runtime.models.weights.inventory import widening_warning
from warmstate.runtime.models.weights.opening import open_weights
from warmstate.runtime.models.weights.source import Progress, WeightSource
from warmstate.runtime.moving.disk import DiskCache
from warmstate.runtime.moving.mover import Mover
from warmstate.runtime.moving.pool import Pool
from warmstate.runtime.sizes import parse_size
from warmstate.runtime.worker import disk_tier
from warmstate.runtime.worker.drafting.drafter import Drafter
from warmstate.runtime.worker.grammar import GrammarCompiler
from warmstate.runtime.worker.memory import DeviceMemory, host_bytes
from warmstate.runtime.worker.runner import Runner
from warmstate.runtime.worker.sizing import bytes_per_wide_weight, plan_capacity, profile_gpu_budget
from warmstate.runtime.worker.worker import Worker


def start_worker(
    spec: ModelSpec, config: EngineConfig, progress: Progress = lambda share: None, is_restart: bool = False
) -> Worker:
    """Loads the model and builds its worker. `config` must be settled.

    On a restart, a disk cache that cannot be used is left out, with a warning.
    """
    spec = on_this_host(spec)
    kernels, missing = kernels_for(config)
    source = open_weights(spec, progress, kernels.dtype)
    warnings: list[str] = []
    spec = _with_draft_head(spec, config, source, warnings.append)
    if widening := widening_warning(source.inventory().values(), bytes_per_wide_weight(config)):
        warnings.append(widening)
    if config.quantization and missing:
        raise StartupError(f"{config.quantization} cannot run: {missing}")
    try:
        checks = check_and_repair(kernels, spec.dims.kernel_cases())
        faults = {check.kernel: check.fault for check in checks if check.fault}
        # The native kernels have the one thread pool. PyTorch's would spin against it.
        torch.set_num_threads(config.threads or 1 if missing or faults else 1)
        worker = assemble(spec, config, load_model(spec, source, kernels, warnings.append), is_restart)
    except (torch.OutOfMemoryError, MemoryError) as error:
        raise StartupError(f"too little memory on {config.device}: {first_line(error)}") from error
    worker.info.warnings.extend(warnings)
    worker.info.kernel_faults.update(faults)
    worker.info.warnings.extend(f"KERNEL CHECK FAILED: {name}: {fault}" for name, fault in faults.items())
    if missing:
        worker.info.warnings.append(missing)
    return worker


def kernels_for(config: EngineConfig) -> tuple[Kernels, str | None]:
    dtype = torch.float32 if config.dtype == "float32" else torch.bfloat16
    return choose_kernels(torch.device(config.device), dtype, config.threads or 1, config.quantization)


def assemble(spec: ModelSpec, config: EngineConfig, model: Decoder, is_restart: bool = False) -> Worker:
    """Builds a worker around a loaded model."""
    spec = spec.with_draft_head(spec.dims.possible_head if model.draft_head else None)
    asked = config.cache_memory
    budget = profile_gpu_budget(config, spec, model) if asked is None else parse_size(asked)
    capacity, shortened = plan_capacity(config, spec, budget)
    disk, no_disk = _open_disk(spec, config, is_restart)
    capacity = replace(capacity, has_disk_cache=disk is not None)
    memory = DeviceMemory(model.kernels, spec.dims, capacity.layout)
    runner = Runner(model, memory, capacity, config.enforce_eager)
    drafter = Drafter(config.speculative, model, runner)
    warnings = [warning for warning in (shortened, no_disk, runner.warning) if warning]
    info = WorkerInfo(capacity, os.getpid(), model.kernels.name, warnings=warnings)
    mover = _mover(capacity, memory, disk)
    return Worker(model, memory, runner, drafter, GrammarCompiler(spec.folder, spec.dims.vocab), mover, info)


def _with_draft_head(
    spec: ModelSpec, config: EngineConfig, source: WeightSource, warn: Callable[[str], object]
) -> ModelSpec:
    """Adds the MTP head to the spec, if it is wanted and the files have any of it."""
    head, speculative = spec.dims.possible_head, config.speculative
    if not speculative.wants_head:
        return spec
    if head and source.has_prefix(draft_head.PREFIX):
        return spec.with_draft_head(head)
    if speculative.names_head:
        warn("the model has no MTP head that we run, so drafts come from n-grams")
    return spec


def _open_disk(spec: ModelSpec, config: EngineConfig, is_restart: bool) -> tuple[DiskCache | None, str | None]:
    """Opens the disk cache, if there is to be one. Also gives a warning if it has been left out."""
    if not config.disk_cache:
        return None, None
    if not is_restart:
        return disk_tier.open_disk_cache(spec, config), None
    try:
        return disk_tier.open_disk_cache(spec, config, disk_tier.REOPEN_SECONDS), None
    except StartupError as error:
        return None, f"{error}; going on without that tier"


def _mover(capacity: Capacity, memory: DeviceMemory, disk: DiskCache | None) -> Mover:
    pools = {Tier.DEVICE: Pool(memory.bytes)}
    if capacity.host_cache_bytes:
        pools[Tier.HOST] = Pool(host_bytes(capacity.host_cache_bytes, pinned=memory.bytes.is_cuda))
    return Mover(capacity.layout, pools, disk)
