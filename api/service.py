"""What the routes share: the model, the cluster, and the way from a body to sampling parameters."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any, TypeVar

from fastapi import Depends, Request
from starlette.exceptions import HTTPException

from warmstate.actors.cluster import Cluster
from warmstate.actors.subscription import OverloadedError
from warmstate.api.chat.template import ChatTemplate
from warmstate.api.grammars import GrammarWriter
from warmstate.api.monitoring.monitor import Monitor
from warmstate.api.schemas import Addressed, GenerationBody
from warmstate.runtime.hub import SAMPLING_DEFAULTS
from warmstate.runtime.intake import Intake
from warmstate.runtime.request import SamplingParams

T = TypeVar("T")
B = TypeVar("B", bound=Addressed)
PREPARING_THREADS = 8


class Service:
    def __init__(self, name: str, cluster: Cluster, intake: Intake, template: ChatTemplate, max_queued: int) -> None:
        self.name = name
        self.cluster = cluster
        self.intake = intake
        self.template = template
        self.max_queued = max_queued
        self.grammars = GrammarWriter(intake)
        self.monitor = Monitor(cluster.num_ranks)
        self._threads = ThreadPoolExecutor(PREPARING_THREADS, "prepare")
        self._preparing = 0

    def check_model(self, name: str) -> None:
        if name != self.name:
            raise HTTPException(404, f"the model {name[:200]!r} is not served here; {self.name!r} is")

    async def prepare(self, work: Callable[["Service", B], T], body: B) -> T:
        """Runs rendering, tokenising and grammar checks on a thread, so that streams go on meanwhile."""
        self.check_model(body.model or self.name)
        if self._preparing >= self.cluster.room(self.max_queued) > 0:
            raise OverloadedError(f"the queue's limit of {self.max_queued} requests would be passed")
        self._preparing += 1
        try:
            return await asyncio.wrap_future(self._threads.submit(work, self, body))
        finally:
            self._preparing -= 1

    def sampling(self, body: GenerationBody, default_max_tokens: int | None, **extra: Any) -> SamplingParams:
        """What the body leaves out comes from the model's generation config."""
        asked = body.model_dump(include={*SAMPLING_DEFAULTS, "frequency_penalty"}, exclude_none=True)
        limits = body.max_completion_tokens, body.max_tokens, default_max_tokens
        settings: dict[str, Any] = self.intake.spec.sampling_defaults | asked | extra
        return SamplingParams(
            max_tokens=next((limit for limit in limits if limit is not None), None),
            logit_bias={int(token): bias for token, bias in body.logit_bias.items()},
            seed=body.seed,
            stop=body.stop,
            stop_token_ids=body.stop_token_ids,
            ignore_eos=body.ignore_eos,
            **settings,
        )


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


Served = Annotated[Service, Depends(_service)]
