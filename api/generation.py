"""Runs a request's sequences and answers with them, whole or as server-sent events."""

import asyncio
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from functools import partial
from typing import ClassVar

from fastapi import Response
from starlette.types import Receive, Scope, Send

from warmstate.actors.subscription import Subscription
from warmstate.api.errors import EXPECTED, GenerationError, describe, error_response, json_response
from warmstate.api.monitoring.record import Record
from warmstate.api.monitoring.stopwatch import Stopwatch
from warmstate.api.schemas import GenerationBody, Json
from warmstate.api.service import Service
from warmstate.api.serving.events import EventStream
from warmstate.runtime.detokenizer import Detokenizer
from warmstate.runtime.errors import RequestError
from warmstate.runtime.request import Output, Request

RANK_HEADER = "x-warmstate-rank"
MAX_PROMPT_ITEMS = 1 << 21  # prompt token ids and prompt logprobs in one response


class Choice(ABC):
    """One sequence, in the form of one route."""

    id_prefix: ClassVar[str]
    object_name: ClassVar[str]
    chunk_name: ClassVar[str]

    def __init__(self, request: Request, detokenizer: Detokenizer) -> None:
        self.request = request
        self.detokenizer = detokenizer
        self.num_tokens = 0
        self.cached_tokens = 0

    @abstractmethod
    def delta(self, output: Output, text: str, first: bool) -> Json:
        """The choice of a streamed chunk."""

    @abstractmethod
    def whole(self, deltas: list[Json]) -> Json:
        """The choice of a whole response, which is thus the sum of the stream by construction."""


class Generation(Response):
    """The sequences run while this response is being sent, and stop if the client leaves."""

    def __init__(self, service: Service, body: GenerationBody, groups: list[list[Choice]]) -> None:
        super().__init__()
        self._service, self._body, self._groups = service, body, groups
        self._choices = [choice for group in groups for choice in group]
        scores = self._choices[0].request.params.prompt_logprobs
        items = body.return_token_ids + (0 if scores is None else scores + 1)
        if items * sum(len(choice.request.prompt) for choice in self._choices) > MAX_PROMPT_ITEMS:
            raise RequestError(f"the response would repeat over {MAX_PROMPT_ITEMS} prompt ids and logprobs", "prompt")
        self._envelope = {
            "id": f"{self._choices[0].id_prefix}-{uuid.uuid4().hex}",
            "object": self._choices[0].chunk_name if body.stream else self._choices[0].object_name,
            "created": int(time.time()),
            "model": service.name,
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def until_disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        self._record: Record = scope["record"]
        tasks = asyncio.create_task(self._answer(scope, receive, send)), asyncio.create_task(until_disconnect())
        try:
            for task in (await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED))[0]:
                task.result()
        finally:
            for task in tasks:
                task.cancel()
            record = self._record
            record.prompt_tokens, record.cached_tokens, record.completion_tokens = self._token_counts()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        groups = [[choice.request for choice in group] for group in self._groups]
        try:
            async with self._service.cluster.submit(groups, self._service.max_queued) as subscription:
                self._record.ranks.append(rank := subscription.ranks[groups[0][0].id])
                headers = {RANK_HEADER: str(rank)}
                if self._body.stream:
                    return await self._stream(subscription, headers, send)
                response = json_response(await self._collect(subscription), headers=headers)
        except EXPECTED as error:
            response = error_response(error)
        return await response(scope, receive, send)

    async def _stream(self, subscription: Subscription, headers: dict[str, str], send: Send) -> None:
        include_usage = self._body.stream_options.include_usage
        envelope: Json = self._envelope | ({"usage": None} if include_usage else {})
        async with EventStream(send, headers) as stream:
            try:
                async for delta in self._deltas(subscription):
                    await stream.event(envelope | {"choices": [delta]})
                if include_usage:
                    await stream.event(envelope | {"choices": [], "usage": self._usage()})
            except EXPECTED as error:
                self._record.status, body = describe(error)
                await stream.event(body)

    async def _collect(self, subscription: Subscription) -> Json:
        deltas: list[list[Json]] = [[] for _ in self._choices]
        async for delta in self._deltas(subscription):
            deltas[delta["index"]].append(delta)
        answer = self._envelope | {"usage": self._usage()}
        choices = [{"index": i} | choice.whole(deltas[i]) for i, choice in enumerate(self._choices)]
        if self._body.return_token_ids:
            answer["prompt_token_ids"] = deltas[0][0]["prompt_token_ids"]
            for choice, parts in zip(choices, deltas, strict=True):
                choice["prompt_token_ids"] = parts[0]["prompt_token_ids"]
                choice["token_ids"] = [token for part in parts for token in part["token_ids"]]
        return answer | {"choices": choices}

    async def _deltas(self, subscription: Subscription) -> AsyncIterator[Json]:
        open_choices = {choice.request.id: (i, choice) for i, choice in enumerate(self._choices)}
        stopwatch = Stopwatch(self._service.monitor, self._record)
        while open_choices:
            output = await subscription.get()
            if output.request_id not in open_choices:
                continue  # it ran past a stop string
            if output.finish_reason == "error":
                raise GenerationError(output.error)
            index, choice = open_choices[output.request_id]
            stopwatch.lap(choice.request, output, subscription.ranks[output.request_id], subscription.arrived_at)
            text, first = choice.detokenizer.feed(output), not choice.num_tokens
            choice.num_tokens += len(output.token_ids)
            choice.cached_tokens = output.cached_tokens
            if output.finish_reason:
                del open_choices[output.request_id]
                self._service.cluster.abort(subscription, [output.request_id])
            describe_output = partial(choice.delta, output, text, first)
            delta = await asyncio.to_thread(describe_output) if output.prompt_logprobs else describe_output()
            delta["index"] = index
            if (reason := delta["finish_reason"]) and reason not in self._record.finish:
                self._record.finish.append(reason)
            if self._body.return_token_ids:
                delta["token_ids"] = output.token_ids
                if first:
                    delta["prompt_token_ids"] = choice.request.prompt.ids.tolist()
            yield delta

    def _token_counts(self) -> tuple[int, int, int]:
        """Those of the prompts, of their reused parts, and of the replies so far."""
        prompt = sum(len(group[0].request.prompt) for group in self._groups)
        cached = sum(min(choice.cached_tokens for choice in group) for group in self._groups)
        return prompt, cached, sum(choice.num_tokens for choice in self._choices)

    def _usage(self) -> Json:
        prompt, cached, completion = self._token_counts()
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
        }


def finite(logprob: float) -> float:
    """JSON has no infinity. OpenAI writes -9999."""
    return logprob if logprob > -9999 else -9999.0
