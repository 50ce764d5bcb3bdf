"""CPU time for a streamed token, a request and a long chat's next turn, against another checkout.

    python -m benchmarks.front_end OTHER_CHECKOUT

Both must have their C++ kernels built in place. Each serves one rank with a stand-in worker, and
the two take turns. "API" is the main process and its API processes together.
"""

import argparse
import asyncio
import contextlib
import json
import os
import random
import sys
import tempfile
from collections.abc import Awaitable
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

import httpx
import psutil
import uvloop

from benchmarks.common import medians, text
from benchmarks.front_end.load import Connection
from benchmarks.tables import print_table
from warmstate.api.cli.child import ChildServer
from warmstate.runtime.synthetic import TINY, write_model

ROOT = Path(__file__).parents[2]
STREAMS = 256
LONG_REPLY, SHORT_REPLY = 120, 1  # in tokens
SHORT_REQUESTS = 3  # on each connection
TOOL_ROUNDS, RESULT_WORDS = 300, 500  # a chat of about 185,000 tokens
FLAGS = ["--device", "cpu", "--threads", 1, "--cache-memory", "1GiB", "--max-num-seqs", STREAMS]
FLAGS += ["--max-num-batched-tokens", 32768]

Costs = dict[tuple[str, str], float]  # seconds, by what was served and by which process


class Server(ChildServer):
    def __init__(self, checkout: Path, model: Path) -> None:
        paths = os.pathsep.join([str(checkout.resolve() / "src"), str(ROOT)])
        self.command = ["env", f"PYTHONPATH={paths}", sys.executable, "-P", "-m", "benchmarks.front_end.stand_in"]
        super().__init__(model, *FLAGS)
        stats = httpx.get(f"{self.url}/v1/cache/stats", trust_env=False).json()
        pids = {
            "API": [self.process.pid, *(process["pid"] for process in stats.get("api_processes", []))],
            "router": [stats["router"]["pid"]],
            "rank": [stats["ranks"][0]["pid"]],
        }
        self._parts = {part: [psutil.Process(pid) for pid in pids[part]] for part in pids}

    async def cpu_seconds_of(self, work: Awaitable[object]) -> dict[str, float]:
        before = self._cpu_seconds()
        await work
        return {part: seconds - before[part] for part, seconds in self._cpu_seconds().items()}

    def _cpu_seconds(self) -> dict[str, float]:
        return {part: sum(sum(p.cpu_times()[:2]) for p in processes) for part, processes in self._parts.items()}


async def streams(server: Server, rng: random.Random) -> Costs:
    """Runs long replies and short ones, to chats of about 600 tokens, and solves for the two costs."""
    connections = [await Connection.open(server.url) for _ in range(STREAMS)]
    system = {"role": "system", "content": text(500, rng)}

    async def ask(connection: Connection, requests: int, tokens: int) -> None:
        for _ in range(requests):
            await connection.chat({"messages": [system, {"role": "user", "content": text(80, rng)}]}, tokens)

    async def each_request(requests: int, tokens: int) -> dict[str, float]:
        work = asyncio.gather(*(ask(connection, requests, tokens) for connection in connections))
        return {part: total / (STREAMS * requests) for part, total in (await server.cpu_seconds_of(work)).items()}

    short = await each_request(SHORT_REQUESTS, SHORT_REPLY)
    long = await each_request(1, LONG_REPLY)
    for connection in connections:
        connection.close()
    costs = {("a streamed token", part): (long[part] - short[part]) / (LONG_REPLY - SHORT_REPLY) for part in long}
    costs |= {("a request", part): short[part] for part in short}
    return costs | {("a request", "API and router"): short["API"] + short["router"]}


class AgentChat:
    """A tool loop, with a user's message now and then, whose newest result is a cache breakpoint."""

    def __init__(self) -> None:
        self._rng = rng = random.Random(0)
        schema = {"type": "object", "properties": {"path": {"type": "string"}, "lines": {"type": "integer"}}}
        functions = [{"name": f"tool{i}", "description": text(100, rng), "parameters": schema} for i in range(16)]
        self._tools = [{"type": "function", "function": function} for function in functions]
        self._messages: list[dict[str, Any]] = [{"role": "system", "content": text(2000, rng)}]
        self._rounds = 0
        for _ in range(TOOL_ROUNDS):
            self._add_round()

    def next_turn(self) -> dict[str, Any]:
        self._add_round()
        *earlier, result = self._messages
        marked = [{"type": "text", "text": result["content"], "prompt_cache_breakpoint": {}}]
        return {"messages": [*earlier, result | {"content": marked}], "tools": self._tools}

    def _add_round(self) -> None:
        rng, call_id = self._rng, f"call_{self._rounds}"
        if self._rounds % 40 == 0:
            self._messages.append({"role": "user", "content": text(50, rng)})
        function = {"name": "tool0", "arguments": json.dumps({"path": text(3, rng), "lines": 80})}
        calls = [{"id": call_id, "type": "function", "function": function}]
        self._messages.append({"role": "assistant", "reasoning": text(30, rng), "tool_calls": calls})
        self._messages.append({"role": "tool", "tool_call_id": call_id, "content": text(RESULT_WORDS, rng)})
        self._rounds += 1


async def turn(server: Server, chat: AgentChat) -> Costs:
    with contextlib.closing(await Connection.open(server.url)) as connection:
        reply = asyncio.ensure_future(connection.chat(chat.next_turn(), 1))
        seconds = await server.cpu_seconds_of(reply)
    print(f"a turn of {reply.result()['prompt_tokens']:,} tokens", file=sys.stderr)
    return {("a long chat's next turn", part): seconds[part] for part in seconds}


async def compare(servers: dict[str, Server], rounds: int) -> dict[str, Costs]:
    chats = {name: AgentChat() for name in servers}
    figures: dict[str, list[Costs]] = {name: [] for name in servers}
    for name, server in servers.items():
        await turn(server, chats[name])  # the first finds nothing to reuse
    for number in range(rounds):
        for name in list(servers)[:: -1 if number % 2 else 1]:
            server = servers[name]
            figures[name].append(await turn(server, chats[name]) | await streams(server, random.Random(number)))
    return {name: medians(costs) for name, costs in figures.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    template = distribution("trl").locate_file("trl/chat_templates/qwen3_5_think.jinja").read_text()
    with tempfile.TemporaryDirectory() as folder:
        model = write_model(Path(folder), TINY | {"max_position_embeddings": 1 << 18}, template)
        with Server(ROOT, model) as ours, Server(args.other, model) as theirs:
            this, other = uvloop.run(compare({"this": ours, "other": theirs}, args.rounds)).values()
    rows = [
        [*key, f"{1e3 * this[key]:.3f}", f"{1e3 * other[key]:.3f}", f"{this[key] / other[key]:.2f}"]
        for key in this
        if key != ("a streamed token", "router")  # which sees none
    ]
    print_table(["CPU ms for", "in", "this checkout", str(args.other), "ratio"], rows)


if __name__ == "__main__":
    main()
