"""The FastAPI application."""

from importlib.metadata import version

from fastapi import FastAPI

from warmstate.api.errors import handle_errors
from warmstate.api.guards import RequireKey
from warmstate.api.routes import cache, chat, completions, model
from warmstate.api.service import Service


def create_app(service: Service, api_key: str | None) -> FastAPI:
    # The interactive docs are off because they load scripts from other hosts.
    app = FastAPI(
        title="warmstate",
        version=version("warmstate"),
        docs_url=None,
        redoc_url=None,
    )
    app.state.service = service
    for routes in (completions, chat, model, cache):
        app.include_router(routes.router)
    handle_errors(app)
    if api_key:
        app.add_middleware(RequireKey, key=api_key)
    return app
