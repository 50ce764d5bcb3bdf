"""Compiles every variant of every kernel, compares each with the reference at real shapes, and lists the choices."""

import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

from benchmarks.gpu.models import Bench, Model
from benchmarks.gpu.setting import Setting
from warmstate.kernels.checks.cases import prepare
from warmstate.kernels.checks.inputs import Rows
from warmstate.kernels.checks.selfcheck import batches_for, compare, tolerance
from warmstate.kernels.cuda.backend import CudaKernels
from warmstate.kernels.formats import Format
from warmstate.kernels.params import KernelCase
from warmstate.kernels.reference import Kernels
from warmstate.runtime.protocol.config import EngineConfig, KvCacheDType
from warmstate.runtime.worker.startup import kernels_for

Job = tuple[KernelCase, KvCacheDType, dict[str, Rows | bool | Format]]


def compile_all(setting: Setting) -> None:
    """Fills Triton's cache on disk, from which the later stages load.

    A model's own matrices meet further variants as they load, so each model is also started, cut short.
    """
    jobs, models = _jobs(setting), [] if setting.is_rehearsal else _models(setting)
    processes = 1 if setting.is_rehearsal else min(12, os.cpu_count() or 1)
    started = time.perf_counter()
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(_run, [setting] * len(jobs), jobs))
        list(pool.map(_start, [setting] * len(models), models))
    setting.report(cases=len(jobs), processes=processes, seconds=round(time.perf_counter() - started))


def compare_all(setting: Setting) -> None:
    worst: dict[tuple[str, str], float] = {}
    for case, kv_cache_dtype, options in _jobs(setting):
        kernels = _kernels(setting, kv_cache_dtype)
        stored = options.get("format", Format.DENSE)
        assert isinstance(stored, Format)
        key = case.kernel, stored.name if kv_cache_dtype == "auto" else "FP8 KV"
        error = compare(kernels, case, **options)
        print(case, key, options, error)
        worst[key] = max(worst.get(key, 0), error)
    for (name, stored_as), error in worst.items():
        setting.report(kernel=name, format=stored_as, error=f"{error:.1e}", passed=error <= tolerance(kernels))
    for model in [] if setting.is_rehearsal else _models(setting):
        _report_choices(setting, model)


def _report_choices(setting: Setting, model: Model) -> None:
    """Starts a model, cut short, and lists each way that its start has tried. A remembered winner has no time."""
    options = setting.options(cache_memory="1GiB", max_model_len=4096, max_num_seqs=1, max_num_batched_tokens=16)
    kernels = Bench(model.cut(4), **options).engine.worker.kernels
    if isinstance(kernels, CudaKernels):
        for job, way, seconds, fault in kernels.chooser.trials:
            outcome = fault or ("chosen" if kernels.ways.get(job) is way else "slower")
            microseconds = seconds and round(1e6 * seconds)
            setting.report(job=str(job), way=way, microseconds=microseconds, outcome=outcome, passed=not fault)


def _models(setting: Setting) -> list[Model]:
    return [setting.dense, replace(setting.dense, stored="int4"), setting.moe]


def _jobs(setting: Setting) -> list[Job]:
    kernels, jobs = _kernels(setting, "auto"), list[Job]()
    formats = {"bf16": Format.DENSE, "fp8": Format.FP8, "int4": Format.INT4}
    for model in _models(setting):
        spec = model.spec()
        for case in spec.with_draft_head(spec.dims.possible_head).dims.kernel_cases():
            for options in batches_for(kernels, case.kernel):
                jobs.append((case, "auto", options))
                if case.kernel in ("matmul", "experts") and model.stored != "bf16":
                    jobs.append((case, "auto", options | {"format": formats[model.stored]}))
                if case.kernel in ("attention", "rotate_and_store"):
                    jobs.append((case, "fp8", options))
    return list({repr(job): job for job in jobs}.values())


def _kernels(setting: Setting, kv_cache_dtype: KvCacheDType) -> Kernels:
    kernels, missing = kernels_for(EngineConfig(**setting.options(kv_cache_dtype=kv_cache_dtype)))
    if kernels.warnings or (missing and not setting.is_rehearsal):
        raise RuntimeError(f"the kernels fell back: {missing or kernels.warnings}")
    return kernels


def _run(setting: Setting, job: Job) -> None:
    case, kv_cache_dtype, options = job
    prepare(_kernels(setting, kv_cache_dtype), case, **options)()


def _start(setting: Setting, model: Model) -> None:
    Bench(model.cut(4), **setting.options(cache_memory="1GiB", max_model_len=4096, enforce_eager=True))
