"""The routes that describe the model and its tokenizer."""

import time
from typing import Annotated

from fastapi import APIRouter, Body, Response

from warmstate.api.errors import json_response
from warmstate.api.schemas import ChatBody, DetokenizeBody, Json, TokenizeBody, TokenizeText
from warmstate.api.service import Served, Service
from warmstate.api.serving.guards import StrictRoute

router = APIRouter(route_class=StrictRoute)
STARTED = int(time.time())
MIN_TOKENIZE_LIMIT = 1 << 20  # clients tokenise a text to learn by how much it is too long


@router.get("/health")
async def health(service: Served) -> Response:
    ok = service.cluster.can_serve
    return json_response({"status": "ok" if ok else "no rank can serve"}, 200 if ok else 503)


@router.get("/v1/models")
async def models(service: Served) -> Response:
    return json_response({"object": "list", "data": [_card(service)]})


@router.get("/v1/models/{name:path}")
async def model(name: str, service: Served) -> Response:
    service.check_model(name)
    return json_response(_card(service))


@router.post("/tokenize")
async def tokenize(body: Annotated[TokenizeBody, Body()], service: Served) -> Response:
    return json_response(await service.prepare(_tokenize, body))


@router.post("/detokenize")
async def detokenize(body: DetokenizeBody, service: Served) -> Response:
    return json_response(await service.prepare(_detokenize, body))


def _card(service: Service) -> Json:
    card = {"id": service.name, "object": "model", "created": STARTED, "owned_by": "warmstate"}
    return card | {"max_model_len": service.intake.max_length}


def _tokenize(service: Service, body: ChatBody | TokenizeText) -> Json:
    limit = max(service.intake.max_length, MIN_TOKENIZE_LIMIT)
    if isinstance(body, ChatBody):
        ids = service.template.render(body, limit).token_ids
    else:
        ids = service.intake.tokenizer.encode(body.prompt, limit, body.add_special_tokens).ids
    return {"count": len(ids), "max_model_len": service.intake.max_length, "tokens": ids}


def _detokenize(service: Service, body: DetokenizeBody) -> Json:
    service.intake.check_ids(body.tokens, "tokens")
    return {"prompt": service.intake.tokenizer.decode(body.tokens)}
