"""Many requests on a small cache, a fifth of them cancelled, leave nothing behind."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import psutil
import pytest

from support.server import GREEDY, KEY, Server, wait_for

REQUESTS, CLIENTS = 10_000, 24
GROWTH_BYTES = 8 << 20  # of a process over the second half: 1.7 KiB a request
HEADERS = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"}


def traffic(server, numbers):
    """Conversations that begin, go on and fork. Returns how many requests were cancelled."""
    histories = [list(range(10, 80))]

    def request(number):
        rng, cancels = random.Random(number), number % 5 == 0
        earlier = rng.choice(histories[-60:])[: rng.choice([0, 70, 200, 200, 200])]
        prompt = earlier + [rng.randrange(10, 500) for _ in range(rng.randrange(1, 25))]
        body = GREEDY | {"prompt": prompt, "max_tokens": 500 if cancels else 2, "stream": True}
        with closing(HTTPConnection(server.url.removeprefix("http://"), timeout=120)) as connection:
            connection.request("POST", "/v1/completions", json.dumps(body), HEADERS)
            if number % 15 == 0:
                return True  # before it has a rank
            with connection.getresponse() as response:
                assert response.status == 200
                if cancels:
                    return number % 10 == 0 or bool(response.readline())  # before or after its first token
                events = [json.loads(line[6:]) for line in response if line.startswith(b"data: {")]
        reply = [token for event in events for token in event["choices"][0]["token_ids"]]
        assert len(reply) == 2
        histories.append(prompt + reply)
        return False

    with ThreadPoolExecutor(CLIENTS) as pool:
        return sum(pool.map(request, numbers))


@pytest.mark.soak
def test_a_soak_leaves_nothing_held_and_memory_flat(model, tmp_path):
    tiers = "--host-cache-memory", "4MiB", "--disk-cache", tmp_path, "--disk-cache-size", "16MiB"
    with Server(model(), "-dp", 2, "--cache-memory", "4MiB", "--no-log-requests", *tiers) as server:
        sizes = []
        for half in (range(REQUESTS // 2), range(REQUESTS // 2, REQUESTS)):
            assert traffic(server, half) == REQUESTS // 10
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
