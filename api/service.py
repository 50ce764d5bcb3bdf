"""What the routes share: the model, the cluster, and the way from a body to requests."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, TypeVar

from fastapi import Depends, Request

from warmstate.actors.cluster import Cluster
from warmstate.actors.subscription import OverloadedError
from warmstate.api.argument_orders import ArgumentOrders
from warmstate.api.dialects.fields import Addressed, GenerationBody
from warmstate.api.errors import UnknownModelError
from warmstate.api.grammars import Grammars
from warmstate.api.monitoring.monitor import Monitor
from warmstate.runtime.chat.prompts import ChatIntake
from warmstate.runtime.chat.reply import ReplyReader
from warmstate.runtime.chat.request import ChatRequest
from warmstate.runtime.chat.template import ChatTemplate
from warmstate.runtime.grammars.spec import Vocabulary
from warmstate.runtime.intake import Intake

T = TypeVar("T")
PREPARING_THREADS = 8
MIN_TOKENIZE_LIMIT = 1 << 20  # clients tokenise a text to learn by how much it is too long


class Service:
    def __init__(
        self,
        name: str,
        cluster: Cluster,
        intake: Intake,
        template: ChatTemplate,
        max_queued: int,
        stream_tool_arguments: bool,
    ) -> None:
        self.name = name
        self.cluster = cluster
        self.intake = intake
        self.max_queued = max_queued
        self.stream_tool_arguments = stream_tool_arguments
        self.tokenize_limit = max(intake.max_length, MIN_TOKENIZE_LIMIT)
        self.chats = ChatIntake(intake, template)
        self.grammars = Grammars(Vocabulary(intake.spec.folder, intake.spec.dims.vocab, intake.end_token_ids))
        self.argument_orders = ArgumentOrders()
        self.monitor = Monitor(cluster.num_ranks)
        self._threads = ThreadPoolExecutor(PREPARING_THREADS, "prepare")
        self._preparing = 0

    def check_model(self, name: str) -> None:
        if name != self.name:
            raise UnknownModelError(f"the model {name[:200]!r} is not served here; {self.name!r} is", "model")

    @contextlib.contextmanager
    def preparing(self, body: Addressed) -> Iterator[None]:
        """Counts a request against the queue's limit while it is rendered, tokenised and checked."""
        self.check_model(body.model or self.name)
        if self._preparing >= self.cluster.room(self.max_queued) > 0:
            raise OverloadedError(f"the queue's limit of {self.max_queued} requests would be passed")
        self._preparing += 1
        try:
            yield
        finally:
            self._preparing -= 1

    async def off_loop(self, work: Callable[[], T]) -> T:
        """Runs `work` on a thread, so that streams go on meanwhile. It never starts if this is cancelled first."""
        return await asyncio.wrap_future(self._threads.submit(work))

    async def chat_readers(
        self, body: GenerationBody, chat: Callable[[], ChatRequest], n: int = 1
    ) -> list[ReplyReader]:
        """Makes the sequences that answer a chat. `chat` reads it from the body, on a thread."""
        params = body.sampling_params(self.intake.spec.sampling_defaults)
        prompt = await self.off_loop(lambda: self.chats.prompt(chat(), body.cache_salt))
        grammar = await self.grammars.get(prompt.grammar)
        return self.chats.readers(prompt, self.intake.fit(params, prompt.tokens), grammar, n, body.priority)


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


Served = Annotated[Service, Depends(_service)]
