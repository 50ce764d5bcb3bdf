"""Two ranks of two workers each, on real Ray and gloo."""

import json
import os
import signal
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from test_faults import all_serve, is_gone
from test_moves import error_of

from support.models import token_ids
from support.server import GREEDY, Server, cached, wait_for

BODIES = [GREEDY | {"prompt": token_ids(70 + 30 * i), "max_tokens": 200} for i in range(4)]
BODIES[-1] |= {"temperature": 1, "seed": 7}


@pytest.fixture(scope="module")
def groups(model, tmp_path_factory):
    """Small steps slow the tiny model's prefill down, so that a fetch pays as it does for a real one."""
    flags = "--max-num-batched-tokens", 16, "--heartbeat-timeout", 5, "--disk-cache", tmp_path_factory.mktemp("disk")
    with Server(model("mtp"), "-dp", 2, "-tp", 2, *flags) as server:
        yield server
    assert not any("Traceback" in line for line in server.log), "".join(server.log)


@pytest.fixture(scope="module")
def undisturbed(groups):
    return streams(groups, lambda: None)


def streams(server, disturb):
    """Runs all bodies at once, and calls `disturb` when each has its first token."""
    begun = threading.Barrier(len(BODIES), disturb)
    fields = {"stream": True, "cache_salt": uuid.uuid4().hex}  # or all would go to the rank that has them

    def stream(body):
        tokens = []
        with server.http.stream("POST", "/v1/completions", json=body | fields) as response:
            for line in filter(lambda line: line.startswith("data: {"), response.iter_lines()):
                if not tokens:
                    begun.wait(60)
                tokens += json.loads(line.removeprefix("data: "))["choices"][0]["token_ids"]
        return tokens

    with ThreadPoolExecutor(len(BODIES)) as pool:
        return list(pool.map(stream, BODIES))


def test_a_group_answers_as_transformers_does_and_lends_its_slices(groups, model):
    prefix = token_ids(800)
    prompts = [prefix + token_ids(20) for _ in range(8)]
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda prompt: groups.complete(prompt, logprobs=0), prompts))
    assert len({answer["rank"] for answer in answers}) == 2
    assert all(error_of(model("mtp"), *pair) < 2e-4 for pair in zip(prompts, answers, strict=True))
    moves = groups.stats()["total"]["moves"]["peer"]
    assert moves["fetches"] and not moves["failures"]


def test_workers_listen_only_on_loopback(groups):
    workers = [psutil.Process(pid) for rank in groups.stats()["ranks"] for pid in rank["worker_pids"]]
    hosts = {socket.laddr.ip.removeprefix("::ffff:") for worker in workers for socket in worker.net_connections()}
    assert len(workers) == 4 and hosts == {"127.0.0.1"}


@pytest.mark.parametrize(("worker", "number"), [(0, signal.SIGKILL), (1, signal.SIGSTOP)])
def test_a_group_that_loses_a_worker_is_replaced_whole_and_no_stream_notices(groups, undisturbed, worker, number):
    kept = token_ids(300)
    home = int(groups.complete(kept)["rank"])
    wait_for(lambda: not groups.stats()["total"]["moving"])  # it is on disk
    lost, other = (groups.stats()["ranks"][rank] for rank in (home, 1 - home))

    assert streams(groups, lambda: os.kill(lost["worker_pids"][worker], number)) == undisturbed
    survivor = groups.http.get(f"/v1/cache/stats/{1 - home}").json()
    assert survivor["worker_pids"] == other["worker_pids"]
    sent = survivor["prompt_tokens"] - other["prompt_tokens"]
    assert sent > sum(len(body["prompt"]) for body in BODIES), "the survivor was not given the replies so far"
    wait_for(lambda: all(map(is_gone, [lost["pid"], *lost["worker_pids"]])))
    wait_for(lambda: all_serve(groups), 120)
    fetches = groups.stats()["total"]["moves"]["disk"]["fetches"]
    assert cached(groups.complete(kept)) == 288
    assert groups.stats()["total"]["moves"]["disk"]["fetches"] == fetches + 1
