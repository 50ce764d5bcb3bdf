"""Brings a worker up: kernels, their self-check, weights, then the cache."""

import os
from dataclasses import replace

import torch

from warmstate.cache.events import Tier
from warmstate.kernels.backends import choose_kernels
from warmstate.kernels.reference import Kernels
from warmstate.kernels.selfcheck import check_and_repair
from warmstate.runtime.config import Capacity, EngineConfig, WorkerInfo
from warmstate.runtime.errors import StartupError, first_line
from warmstate.runtime.hub import locate
from warmstate.runtime.models import FAMILIES
from warmstate.runtime.models.layers import Decoder
from warmstate.runtime.models.tensors import Progress, TensorReader
from warmstate.runtime.moving.disk import DiskCache, identity_of
from warmstate.runtime.moving.folder import private_folder
from warmstate.runtime.moving.mover import Mover
from warmstate.runtime.moving.pool import Pool
from warmstate.runtime.sizes import parse_size
from warmstate.runtime.spec import ModelSpec
from warmstate.runtime.worker.grammar import GrammarCompiler
from warmstate.runtime.worker.memory import DeviceMemory, host_bytes
from warmstate.runtime.worker.runner import Runner
from warmstate.runtime.worker.sizing import plan_capacity, profile_gpu_budget
from warmstate.runtime.worker.worker import Worker


def start_worker(spec: ModelSpec, config: EngineConfig, progress: Progress = lambda share: None) -> Worker:
    """`config` must be settled."""
    if not spec.folder.is_dir():  # another host of a cluster
        spec = replace(spec, folder=locate(spec.name, commit=spec.folder.name))
    tensors = TensorReader(spec.folder, spec.fp8_block, progress)
    kernels, missing = kernels_for(config)
    if config.quantization and not kernels.int8:
        raise StartupError(f"int8 cannot run: {missing}")
    try:
        verdicts = check_and_repair(kernels, spec.dims, fp8=spec.fp8_block is not None)
        faults = {verdict.kernel: verdict.fault for verdict in verdicts if verdict.fault}
        # The native kernels have the one thread pool. PyTorch's would spin against it.
        torch.set_num_threads(config.threads or 1 if missing or faults else 1)
        worker = assemble(spec, config, FAMILIES[spec.model_type](spec, tensors, kernels).build())
    except (torch.OutOfMemoryError, MemoryError) as error:
        raise StartupError(f"too little memory on {config.device}: {first_line(error)}") from error
    worker.info.kernel_faults.update(faults)
    worker.info.warnings.extend(f"KERNEL CHECK FAILED: {name}: {fault}" for name, fault in faults.items())
    worker.info.warnings.extend([missing] if missing else [])
    return worker


def kernels_for(config: EngineConfig) -> tuple[Kernels, str | None]:
    dtype = torch.float32 if config.dtype == "float32" else torch.bfloat16
    return choose_kernels(torch.device(config.device), dtype, config.threads or 1, config.quantization == "int8")


def assemble(spec: ModelSpec, config: EngineConfig, model: Decoder) -> Worker:
    """Builds a worker around a loaded model."""
    asked = config.cache_memory
    budget = profile_gpu_budget(config, spec, model) if asked is None else parse_size(asked)
    capacity, shortened = plan_capacity(config, spec, budget)
    memory = DeviceMemory(model.kernels, spec.dims, capacity.layout)
    runner = Runner(model, memory, capacity, config.enforce_eager)
    info = WorkerInfo(capacity, os.getpid(), model.kernels.name, warnings=[shortened] if shortened else [])
    mover = _mover(spec, config, capacity, memory)
    return Worker(model, memory, runner, GrammarCompiler(spec.folder, spec.dims.vocab), mover, info)


def _mover(spec: ModelSpec, config: EngineConfig, capacity: Capacity, memory: DeviceMemory) -> Mover:
    pools, disk = {Tier.DEVICE: Pool(memory.bytes)}, None
    if capacity.host_cache_bytes:
        pools[Tier.HOST] = Pool(host_bytes(capacity.host_cache_bytes, pinned=memory.bytes.is_cuda))
    if config.disk_cache:
        limit = None if config.disk_cache_size is None else parse_size(config.disk_cache_size)
        try:
            disk = DiskCache(private_folder(config.disk_cache), identity_of(spec, config), limit)
        except OSError as error:
            raise StartupError(f"cannot use {config.disk_cache} as a disk cache: {error.strerror}") from error
    return Mover(capacity.layout, pools, disk)
