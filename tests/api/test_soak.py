"""Many requests on a small cache, a fifth of them cancelled, leave nothing behind."""

import asyncio
import itertools
import json
import random

import httpx
import psutil

from support.server import GREEDY, KEY, Server, wait_for

REQUESTS, CLIENTS = 10_000, 24
GROWTH_BYTES = 8 << 20  # of a process over the second half: 1.7 KiB a request


async def traffic(server, rng, count):
    """Conversations that begin, go on and fork. Returns how many requests were cancelled."""
    histories, numbers, cancelled = [[rng.randrange(10, 500) for _ in range(70)]], itertools.count(), []
    headers = {"Authorization": f"Bearer {KEY}"}

    async def client(http):
        while (number := next(numbers)) < count:
            earlier = rng.choice(histories[-60:])[: rng.choice([0, 70, 200, 200, 200])]
            prompt = earlier + [rng.randrange(10, 500) for _ in range(rng.randrange(1, 25))]
            cancels = number % 5 == 0
            body = GREEDY | {"prompt": prompt, "max_tokens": 500 if cancels else 2, "stream": True}
            async with http.stream("POST", "/v1/completions", json=body) as response:
                assert response.status_code == 200
                if cancels:
                    cancelled.append(number % 10 and await anext(response.aiter_bytes()))  # before or after a token
                    continue
                events = [line.removeprefix("data: ") for line in (await response.aread()).decode().split("\n\n")]
            reply = [t for event in events if event[:1] == "{" for t in json.loads(event)["choices"][0]["token_ids"]]
            assert len(reply) == 2
            histories.append(prompt + reply)

    async with httpx.AsyncClient(base_url=server.url, headers=headers, timeout=120, trust_env=False) as http:
        await asyncio.gather(*(client(http) for _ in range(CLIENTS)))
    return len(cancelled)


def test_a_soak_leaves_nothing_held_and_memory_flat(model, tmp_path):
    tiers = "--host-cache-memory", "4MiB", "--disk-cache", tmp_path, "--disk-cache-size", "16MiB"
    with Server(model(), "-dp", 2, "--cache-memory", "4MiB", "--no-log-requests", *tiers) as server:
        rng, sizes = random.Random(0), []
        for _ in range(2):
            assert asyncio.run(traffic(server, rng, REQUESTS // 2)) == REQUESTS // 10
            server.await_idle()
            processes = [psutil.Process(server.process.pid), *server.descendants()]
            sizes.append({(p.pid, p.name()): p.memory_info().rss - p.memory_info().shared for p in processes})
        wait_for(lambda: not server.stats()["total"]["moving"])
        total = server.stats()["total"]
    growth = {process: size - sizes[0][process] for process, size in sizes[1].items() if process in sizes[0]}
    print({name: f"{size / (1 << 20):+.1f} MiB" for name, size in growth.items()}, total)
    assert total["slots"]["live"] == total["slots"]["pinned"] == total["restore_failures"] == total["restarts"] == 0
    assert total["evictions"] > 1000 and total["moves"]["host"]["stores"] and total["moves"]["disk"]["stores"]
    assert max(growth.values()) < GROWTH_BYTES
    assert not any("Traceback" in line or "ERROR" in line for line in server.log), "".join(server.log)
