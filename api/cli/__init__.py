"""The `warmstate` command."""

import os
import sys

import typer

from warmstate.api.cli import chat, doctor, replay, serve, stats
from warmstate.runtime.errors import StartupError

app = typer.Typer(
    help="Serve hybrid linear-attention LLMs, and never compute a prefix twice.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (serve.serve, chat.chat, stats.stats, replay.replay, doctor.doctor):
    app.command()(command)


def main() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        app()
    except StartupError as error:
        sys.exit(f"error: {error}")
