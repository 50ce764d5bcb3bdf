"""The cells in which servers' speeds are compared, how each is timed, and what the machine would allow in it."""

import json
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from benchmarks.child_server import complete, together
from benchmarks.common import WORK, token_ids
from benchmarks.tables import Name, by_turns, medians
from warmstate.api.cli.client import Client, Reply
from warmstate.runtime.models.spec import Dims

TURNS = 3
SUFFIX = 256
REPLY = 96  # of one stream
SHARED_REPLY = 64  # of each of several
WARM_UP = 12  # tokens of each stream: enough that a server has tried its drafts once
RELEASE_SECONDS = 0.5  # a peer frees a slot after it has answered. A request that comes sooner gets another, and misses
GROWTH = TURNS * (SUFFIX + REPLY + 8) + SHARED_REPLY + 8  # at most, of a long context while it is measured


class Cell(NamedTuple):
    name: str
    context: int  # the mean number of tokens that a token attends to
    streams: int = 0  # none for a prefill


Speeds = dict[Cell, float]  # tokens a second

PREFILL = Cell("prefill, 512 tokens", 256)
ONE_STREAM = Cell("1 stream", 64, 1)
EIGHT_STREAMS = Cell("8 streams", 32, 8)


def _prompt(count: int, vocab: int) -> list[int]:
    return [token % vocab for token in token_ids(count)]


def short_speeds(clients: Mapping[Name, Client], vocab: int = sys.maxsize) -> dict[Name, Speeds]:
    """Prefill is timed to the first token, and one stream's decode from there on."""

    def prefill(client: Client) -> Speeds:
        return {PREFILL: 512 / complete(client, _prompt(512, vocab), 1).first_token_seconds}

    def one_stream(client: Client) -> Speeds:
        return {ONE_STREAM: complete(client, _prompt(8, vocab), REPLY).tokens_per_second}

    def eight_streams(client: Client) -> Speeds:
        prompts = [_prompt(1, vocab) for _ in range(8)]
        return {EIGHT_STREAMS: 8 * SHARED_REPLY / together(client, prompts, SHARED_REPLY)}

    for client in clients.values():
        together(client, [_prompt(32, vocab) for _ in range(8)], WARM_UP)
    alone, batched = by_turns(clients, [prefill, one_stream], TURNS), by_turns(clients, [eight_streams], 1)
    return {name: medians(alone[name]) | medians(batched[name]) for name in clients}


def long_speeds(
    clients: Mapping[Name, Client], context: int, conversations: int = 1, vocab: int = sys.maxsize
) -> dict[Name, Speeds]:
    """A conversation starts cold, and then grows. At last it runs beside others as long, which share nothing."""
    prompts: dict[Client, list[int]] = {client: [] for client in clients.values()}
    start = _prompt(context, vocab)

    def send(client: Client, prompt: list[int], tokens: int) -> Reply:
        reply = complete(client, prompt, tokens)
        time.sleep(RELEASE_SECONDS)
        return reply

    def cold(client: Client) -> Speeds:
        prompts[client] += start
        seconds = send(client, prompts[client], 1).first_token_seconds
        return {Cell(f"prefill, {context:,} tokens", context // 2): context / seconds}

    def after_hit(client: Client) -> Speeds:
        prompts[client] += _prompt(SUFFIX, vocab)
        seconds = send(client, prompts[client], 1).first_token_seconds
        return {Cell(f"{SUFFIX} more after {context:,}", context): SUFFIX / seconds}

    def one_stream(client: Client) -> Speeds:
        prompts[client] += _prompt(8, vocab)
        speed = send(client, prompts[client], REPLY).tokens_per_second
        return {Cell(f"1 stream at {context:,}", context, 1): speed}

    def several(client: Client) -> Speeds:
        if conversations == 1:
            return {}
        own = [prompts[client] + _prompt(8, vocab), *(_prompt(context, vocab) for _ in range(conversations - 1))]
        for prompt in own:
            send(client, prompt, 1)
        seconds = together(client, [prompt + _prompt(1, vocab) for prompt in own], SHARED_REPLY)
        cell = Cell(f"{conversations} streams at {context:,}", context, conversations)
        return {cell: conversations * SHARED_REPLY / seconds}

    speeds = {name: Speeds() for name in clients}
    for measure, turns in ((cold, 1), (after_hit, TURNS), (one_stream, TURNS), (several, 1)):
        for name, figures in by_turns(clients, [measure], turns).items():
            speeds[name] |= medians(figures)
    return speeds


class Limits(NamedTuple):
    """What the machine does in a second."""

    bytes: float
    bf16: float
    int8: float

    def __str__(self) -> str:
        return f"{self.bytes / 1e9:.0f} GB/s, {self.bf16 / 1e9:,.0f} GFLOP/s in bf16, {self.int8 / 1e9:,.0f} in int8"

    def speed(self, cell: Cell, dims: Dims, weight_bytes: float, is_quantized: bool) -> float:
        """The tokens a second that arithmetic allows, and for a decode without drafts also memory traffic."""
        products = 2 * (dims.body_parameters(active=True) + (dims.vocab * dims.hidden if cell.streams else 0))
        seconds = products / (self.int8 if is_quantized else self.bf16) + dims.attention_flops(cell.context) / self.bf16
        if cell.streams:
            own = dims.state_bytes(2) + dims.kv_tokens_read(cell.context) * dims.kv_bytes_per_token(2)
            seconds = max(seconds, (weight_bytes / cell.streams + own) / self.bytes)
        return 1 / seconds


def measure_limits(threads: int) -> Limits:
    source, binary = Path(__file__).with_name("limits.cpp"), WORK / "limits"
    subprocess.run(["c++", "-std=c++17", "-O3", "-march=native", "-pthread", source, "-o", binary], check=True)
    return Limits(**json.loads(subprocess.check_output([binary, str(threads)])))
