"""The actor that holds a model and its device memory."""

import asyncio
import gc
import threading

from warmstate.actors.channel import Address, Listener, answer
from warmstate.actors.pulse import Pulse
from warmstate.runtime.config import EngineConfig, WorkerInfo
from warmstate.runtime.request import Grammar
from warmstate.runtime.spec import ModelSpec
from warmstate.runtime.step import Step, StepResult


class WorkerActor:
    """It imports torch only when called, because the rank that creates it imports this module."""

    def __init__(self) -> None:
        self._progress = 0.0
        self._pulse = Pulse()

    async def settle(self, spec: ModelSpec, config: EngineConfig, ranks_here: int) -> EngineConfig:
        from warmstate.runtime.worker.sizing import settle

        return settle(config, spec, ranks_here)

    async def start(self, spec: ModelSpec, config: EngineConfig) -> tuple[WorkerInfo, Address]:
        """Loads the model. Steps are then taken from the channel at this address, in order."""
        info = await asyncio.to_thread(self._load, spec, config)
        gc.freeze()
        listener = Listener("127.0.0.1")
        threading.Thread(target=answer, args=(listener, self._step), name="steps", daemon=True).start()
        return info, listener.address

    async def progress(self) -> float:
        return self._progress

    async def beat(self) -> None:
        """Gives no answer while a step is stuck."""
        while not self._pulse.has_moved():
            await asyncio.sleep(0.2)

    async def compile(self, grammar: Grammar) -> None:
        await asyncio.wait([asyncio.wrap_future(self._worker.grammars.compile(grammar))])

    def _load(self, spec: ModelSpec, config: EngineConfig) -> WorkerInfo:
        from warmstate.runtime.worker.startup import start_worker

        self._worker = start_worker(spec, config, lambda share: setattr(self, "_progress", share))
        return self._worker.info

    def _step(self, step: Step) -> StepResult:
        with self._pulse.step():
            return self._execute(step)

    def _execute(self, step: Step) -> StepResult:
        return self._worker.execute(step)
