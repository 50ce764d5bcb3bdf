"""Brings a worker up: kernels, their self-check, weights, then the cache."""

import contextlib
import gc
import logging
import os
from collections.abc import Callable
from dataclasses import replace

import torch

from warmstate.cache.checkpoints import Tier
from warmstate.cache.hashing import tag_of
from warmstate.kernels.checks.selfcheck import check_and_repair, uses_reference
from warmstate.kernels.cpu.allocator import trim
from warmstate.kernels.formats import Quantization
from warmstate.kernels.interface import FP8
from warmstate.kernels.reference import Kernels
from warmstate.runtime.models import draft_head
from warmstate.runtime.models.adapters.bank import AdapterBank
from warmstate.runtime.models.decoder import Decoder, load_model
from warmstate.runtime.models.opening import on_this_host, open_weights, weight_files
from warmstate.runtime.models.parallel import Shard
from warmstate.runtime.models.parallel.collectives import ALONE, Collectives
from warmstate.runtime.models.spec import ModelSpec
from warmstate.runtime.protocol.config import Capacity, EngineConfig, WorkerInfo
from warmstate.runtime.protocol.errors import StartupError, first_line
from warmstate.runtime.protocol.values import parse_size
from warmstate.runtime.weights.identity import verified
from warmstate.runtime.weights.inventory import widening_warning
from warmstate.runtime.weights.source import Progress, WeightSource
from warmstate.runtime.worker.drafting.drafter import Drafter
from warmstate.runtime.worker.grammar import GrammarCompiler
from warmstate.runtime.worker.memory import DeviceMemory, host_bytes
from warmstate.runtime.worker.runner import Runner
from warmstate.runtime.worker.sizing.fitting import bytes_per_wide_weight, plan_capacity, profile_gpu_budget
from warmstate.runtime.worker.tiers import disk
from warmstate.runtime.worker.tiers.mover import Mover
from warmstate.runtime.worker.tiers.pool import Pool
from warmstate.runtime.worker.worker import Worker

log = logging.getLogger(__name__)


def start_worker(
    spec: ModelSpec,
    config: EngineConfig,
    progress: Progress = lambda share: None,
    is_restart: bool = False,
    collectives: Collectives = ALONE,
    source: WeightSource | None = None,
) -> Worker:
    """Loads one shard of the model and builds its worker. `config` comes from `fit_config`.

    On a restart, a disk cache that cannot be used is left out, with a warning. A `source` replaces the spec's files.
    """
    spec = on_this_host(spec)
    kernels, missing = kernels_for(config)
    if config.quantization and missing:
        raise StartupError(f"{config.quantization} cannot run: {missing}")
    warnings: list[str] = []
    try:
        with contextlib.nullcontext() if source else verified(spec.identity, weight_files(spec)), _same_mmproj(spec):
            source = source or open_weights(spec, progress, kernels.dtype, is_sliced=not collectives.is_alone)
            spec = _with_draft_head(spec, config, source, warnings.append)
            if widening := widening_warning(source.inventory().values(), bytes_per_wide_weight(config)):
                warnings.append(widening)
            cases = spec.dims.sliced(collectives.shard).kernel_cases(config.enable_lora)
            checks = check_and_repair(kernels, cases + (spec.vision.kernel_cases() if spec.vision else []))
            faults = {check.kernel: check.fault for check in checks if check.fault}
            if not collectives.unanimous(bool(kernels.graph_sizes)):
                kernels.graph_sizes = ()  # a graph pads its batch, so all workers use graphs or none does
            # The native kernels have the one thread pool. PyTorch's would spin against it.
            torch.set_num_threads(config.threads_per_worker if missing or uses_reference(kernels) else 1)
            model = load_model(spec, source, kernels, warnings.append, collectives)
        heads = (model.head, model.coarse_head) if model.coarse_head else None
        kernels.choose(cases, heads, has_graphs=bool(kernels.graph_sizes) and not config.enforce_eager)
        progress(1)  # skipped tensors are never counted
        trim()
        worker = assemble(spec, config, model, is_restart)
    except (torch.OutOfMemoryError, MemoryError) as error:
        raise StartupError(f"too little memory on {config.device}: {first_line(error)}") from error
    worker.info.warnings.extend([*warnings, *kernels.warnings])
    worker.info.kernel_faults.update(faults)
    worker.info.warnings.extend(f"KERNEL CHECK FAILED: {name}: {fault}" for name, fault in faults.items())
    if missing:
        worker.info.warnings.append(missing)
    return worker


def replace_weights(worker: Worker, spec: ModelSpec, config: EngineConfig) -> None:
    """Loads another version of an idle worker's model. The old one goes first, so the two never need memory together.

    The cache's memory, its tiers and the checked kernels stay. After an error the worker may have no model.
    """
    kernels, collectives = worker.kernels, worker.collectives
    with verified(spec.identity, weight_files(spec)):
        source = open_weights(spec, wide=kernels.dtype, is_sliced=not collectives.is_alone)
        spec = _with_draft_head(spec, config, source, log.debug)
        worker.drop_model()
        gc.collect()
        kernels.release_model()
        model = load_model(spec, source, kernels, log.debug, collectives)
    trim()
    if worker.adapters:
        worker.adapters.attach(model)
    capacity = replace(worker.info.capacity, tag=tag_of(spec.state_identity(config)))
    runner = Runner(model, worker.memory, capacity)
    for warning in [] if config.enforce_eager else runner.capture_graphs(worker.adapters):
        log.warning("warning: %s", warning)
    worker.take_model(model, runner, Drafter(config.speculative, model, runner))
    worker.info = replace(worker.info, capacity=capacity)
    worker.mover.rename_disk(spec.state_identity(config, collectives.shard), capacity.tag)


def kernels_for(config: EngineConfig) -> tuple[Kernels, str | None]:
    dtype = torch.float32 if config.dtype == "float32" else torch.bfloat16
    kernels, missing = choose_kernels(
        torch.device(config.device), dtype, config.threads_per_worker, config.quantization
    )
    if config.has_fp8_kv:
        kernels.kv_dtype = FP8
    return kernels, missing


def choose_kernels(
    device: torch.device, dtype: torch.dtype, threads: int, quantization: Quantization | None = None
) -> tuple[Kernels, str | None]:
    """Gives the fastest kernels that load, and a warning if those are only the reference."""
    try:
        if device.type == "cuda":
            from warmstate.kernels.cuda.backend import CudaKernels

            return CudaKernels(device, dtype, quantization), None
        from warmstate.kernels.cpu.backend import CpuKernels

        return CpuKernels(dtype, threads, quantization), None
    except ImportError:
        cure = "install the 'cuda' extra" if device.type == "cuda" else "install a C++ compiler, then reinstall"
        warning = f"the native kernels are missing, so the slow PyTorch reference is in use: {cure}"
        return Kernels(device, dtype), warning


def assemble(spec: ModelSpec, config: EngineConfig, model: Decoder, is_restart: bool = False) -> Worker:
    """Builds a worker around a loaded model."""
    spec = spec.with_draft_head(spec.dims.possible_head if model.draft_head else None)
    adapters = AdapterBank(model, spec.dims, config) if config.enable_lora else None
    asked = config.cache_memory
    budget, crowded = profile_gpu_budget(config, spec, model) if asked is None else (parse_size(asked), None)
    capacity, shortened = plan_capacity(config, spec, budget)
    shard = model.collectives.shard
    on_disk, no_disk = _open_disk(spec, config, shard, is_restart)
    if not model.collectives.unanimous(on_disk is not None):
        on_disk = None
    capacity = replace(capacity, has_disk_cache=on_disk is not None)
    memory = DeviceMemory(model.kernels, spec.dims.sliced(shard), capacity.layout.per_shard, config.cache_grows)
    runner = Runner(model, memory, capacity)
    warnings = [warning for warning in (crowded, shortened, no_disk) if warning]
    if not config.enforce_eager:
        warnings += runner.capture_graphs(adapters)
    drafter = Drafter(config.speculative, model, runner)
    info = WorkerInfo(capacity, os.getpid(), model.kernels.name, warnings=warnings)
    mover = _mover(capacity, memory, on_disk)
    return Worker(model, memory, runner, drafter, GrammarCompiler(spec), mover, info, config.logprobs_mode, adapters)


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


def _same_mmproj(spec: ModelSpec) -> contextlib.AbstractContextManager[None]:
    if spec.vision and spec.vision.mmproj:
        return verified(spec.vision.mmproj_identity, [spec.vision.mmproj])
    return contextlib.nullcontext()


def _open_disk(
    spec: ModelSpec, config: EngineConfig, shard: Shard, is_restart: bool
) -> tuple[disk.DiskCache | None, str | None]:
    """Opens the disk cache, if there is to be one. Also gives a warning if it has been left out."""
    if not config.disk_cache:
        return None, None
    if not is_restart:
        return disk.open_disk_cache(spec, config, shard), None
    try:
        return disk.open_disk_cache(spec, config, shard, disk.REOPEN_SECONDS), None
    except StartupError as error:
        return None, f"{error}; going on without that tier"


def _mover(capacity: Capacity, memory: DeviceMemory, on_disk: disk.DiskCache | None) -> Mover:
    pools = {Tier.DEVICE: Pool(memory.bytes)}
    if capacity.host_cache_bytes:
        size = capacity.host_cache_bytes // capacity.layout.shards
        pools[Tier.HOST] = Pool(host_bytes(size, pinned=memory.bytes.is_cuda))
    return Mover(capacity.layout.per_shard, pools, on_disk)
