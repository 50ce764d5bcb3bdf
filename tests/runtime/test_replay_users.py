"""Replay in a closed loop, and the cache that a card leaves."""

import json
import re
import tarfile
from pathlib import Path

import pytest
from typer.testing import CliRunner

from warmstate.api.cli import app
from warmstate.api.cli.doctor import read_outline
from warmstate.runtime.models.opening import open_model
from warmstate.runtime.models.shapes import CONFIGS, SHAPES
from warmstate.runtime.protocol.config import EngineConfig
from warmstate.runtime.protocol.errors import StartupError
from warmstate.runtime.replay.clients import Users
from warmstate.runtime.replay.synthetic import synthetic_trace
from warmstate.runtime.replay.trace import read_trace
from warmstate.runtime.worker.sizing.budget import (
    as_served,
    cache_layout,
    conversations_that_fit,
    estimate_gpu_budget,
    weight_bytes_on_gpu,
)

GIB = 1 << 30
SHAPE = "qwen3.5-35b-a3b"


def ask(ids, think=10, out=50):
    return {"t": 0, "in": 64 * len(ids) + 9, "out": out, "hash_ids": ids, "think_time": think}


def write_sessions(folder, *sessions, scope="local"):
    for number, requests in enumerate(sessions):
        session = {"block_size": 64, "hash_id_scope": scope, "requests": requests}
        (folder / f"{number}.json").write_text(json.dumps(session))
    return folder


def invoke(*flags, shape=SHAPE):
    return CliRunner().invoke(app, ["replay", "--shape", str(shape), *map(str, flags)])


def replay(*flags, **options):
    result = invoke("--json", *flags, **options)
    return json.loads(result.stdout) if result.exit_code == 0 else str(result.exception)


def test_users_pause_play_subagents_in_line_skip_what_is_too_long_and_take_the_next_session(tmp_path):
    first = [ask([1]), {"t": 0, "requests": [ask([7, 8], think=500)]}, ask(list(range(99))), ask([1, 2, 3], think=3)]
    trace = read_trace(write_sessions(tmp_path, first, [ask([1] * 4, think=0)] * 3))
    users, sent = Users(trace, max_length=1000, count=2, duration=3600), []
    for _ in range(8):
        turn = users.send()
        sent.append((turn.seconds, turn.user, len(turn.prompt) // 64, turn.lap))
        users.on_reply(turn, turn.seconds + 1)
    assert [row for row in sent if row[1] == 0] == [(0, 0, 1, 0), (61, 0, 2, 0), (65, 0, 3, 0), (66, 0, 4, 1)]
    assert [row for row in sent if row[1] == 1] == [(2, 1, 4, 0), (3, 1, 4, 0), (4, 1, 4, 0), (15, 1, 1, 1)]
    assert len(users.left_out) == 1


@pytest.mark.parametrize("scope", ["local", "global"])
@pytest.mark.parametrize("flags", [[], ["-dp", 2, "--host-cache-memory", "1GiB"]])
def test_a_session_that_is_played_again_does_not_hit_its_earlier_playing(tmp_path, scope, flags):
    write_sessions(tmp_path, [ask([1, 2]), ask([1, 2, 3])], scope=scope)
    result = replay(tmp_path, "--users", 2, "--duration", 60, *flags)
    assert result["hit_rate"] == result["ceiling"] == 128 / (137 + 201)
    assert (result["turns_per_minute"], result["output_tokens_per_second"]) == (12, 10)


def test_a_request_that_never_starts_counts_in_the_longest_wait(tmp_path):
    write_sessions(tmp_path, [ask([1], out=100_000)])
    result = replay(tmp_path, "--users", 2, "--duration", 30, "--max-num-seqs", 1)
    assert result["ttft_max_seconds"] == pytest.approx(28, abs=0.1)
    assert result["turns_per_minute"] == 0 < result["output_tokens_per_second"]


def test_an_archive_is_read_as_its_folder_and_a_damaged_one_is_named(tmp_path):
    write_sessions(tmp_path, [ask([1])], [ask([1, 2])])
    archive = tmp_path / "all.tar.xz"
    with tarfile.open(archive, "w:xz") as tar:
        for name in ("1.json", "0.json"):
            tar.add(tmp_path / name, f"sessions/{name}")
    assert read_trace(archive).conversations == read_trace(tmp_path).conversations
    archive.write_bytes(archive.read_bytes()[:100])
    with pytest.raises(StartupError, match=r"all\.tar\.xz: it is damaged"):
        read_trace(archive)


def test_lines_become_the_conversations_that_they_extend(tmp_path):
    prompts = {0: [1, 2], 1: [1, 8], 5: [1, 2, 3], 9: [1, 8, 9], 12: [1, 2, 3, 4]}
    lines = [
        {"timestamp": 1000 * t, "input_length": 512 * len(ids) + 99, "output_length": 1, "hash_ids": ids}
        for t, ids in prompts.items()
    ]
    (tmp_path / "t").write_text("\n".join(map(json.dumps, lines)))
    pauses = [[turn.think_seconds for turn in turns] for turns in read_trace(tmp_path / "t").conversations]
    assert pauses == [[0, 5, 7], [0, 8]]


def test_the_made_up_agents_pause_and_grow_as_real_ones_do():
    trace = synthetic_trace()
    count, tokens = len(trace.records), sum(record.input_length for record in trace.records)
    shares = [sum(record.think_seconds < limit for record in trace.records) / count for limit in (1, 10)]
    assert shares == pytest.approx([0.86, 0.95], abs=0.02)
    assert 80_000 < tokens / count < 120_000 and 0.9 < trace.ceiling() / tokens < 0.98


def test_with_no_trace_a_card_is_enough_and_the_sweep_is_drawn(tmp_path):
    flags = "--gpu-memory", "80GiB", "--weights", "fp8", "--users", "1,9", "--duration", 3
    result = invoke(*flags, "--plot", tmp_path / "a.svg")
    assert "tokens/s" in result.stdout and "on GPUs of 80GiB, holds" in result.stdout
    assert "only 2 users start" in result.stderr
    assert "output tokens a second" in (tmp_path / "a.svg").read_text()


def test_more_cards_and_smaller_weights_give_more_cache_and_speed(tmp_path):
    flags = write_sessions(tmp_path, [ask([1], think=0)]), "--users", 1, "--duration", 3, "--gpu-memory", "80GiB"
    runs = [replay(*flags, *more) for more in ([], ["--weights", "fp8"], ["--weights", "fp8", "-tp", 2])]
    for key in ("cache_bytes", "conversations_of_100k", "output_tokens_per_second"):
        assert runs[0][key] < runs[1][key] < runs[2][key]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--users 0", "'0' is not a number of users"),
        ("--duration inf", "--duration must be a number"),
        ("--serial", "--serial needs a trace, and no --users"),
        ("--block-size 16", "--block-size needs a trace"),
        ("any.jsonl --duration 9", "--duration needs --users"),
        ("--gpu-memory 80GiB --cache-memory 9GiB", "not both"),
        ("--gpu-memory-utilization 0.5", "needs --gpu-memory"),
        ("--gpu-memory 24GiB", "a GPU of 24GiB has no room"),
        ("-tp 3", "size of 3 would not divide"),
        ("--max-model-len 9", "no request within the limit of 9 tokens"),
    ],
)
def test_a_flag_that_cannot_be_honoured_is_refused(flags, cause):
    assert cause in replay(*flags.split())


def test_a_quantised_checkpoint_is_not_sized_as_a_wide_one(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS[SHAPE] | {"quantization_config": {"quant_method": "fp8"}}))
    assert "name the nearest format with --weights" in replay("--gpu-memory", "80GiB", shape=tmp_path)


def test_the_estimate_of_the_weights_is_close_to_the_files(model):
    folder = model("moe")
    dims, is_tied, _ = read_outline(str(folder))
    from_files = open_model(str(folder)).footprint.nbytes(2)
    assert weight_bytes_on_gpu(EngineConfig(), dims, "bf16", is_tied) == pytest.approx(from_files, rel=0.03)


def how_many_fit(shape, weights, gibibytes, cards):
    config = EngineConfig(tensor_parallel_size=cards)
    dims = as_served(config, SHAPES[shape])
    try:
        budget = estimate_gpu_budget(config, dims, gibibytes * GIB, weights, CONFIGS[shape]["tie_word_embeddings"])
    except StartupError:
        return 0
    return conversations_that_fit(cache_layout(config, dims, budget), 100_000)


def test_the_table_in_the_docs_is_what_replay_works_out():
    page = (Path(__file__).parents[2] / "docs/sizing.md").read_text()
    head, _, *rows = [
        line.strip("| ").split(" | ") for line in re.search(r"\| shape .*?\n\n", page, re.S)[0].split("\n")[:-2]
    ]
    cards = [re.search(r"(?:(\d) x )?(\d+) GiB", cell).groups("1") for cell in head[2:]]
    assert len(rows) > 5
    for shape, weights, *cells in rows:
        expected = [how_many_fit(shape.strip("`"), weights, int(size), int(count)) for count, size in cards]
        assert list(map(int, cells)) == expected, (shape, weights)


def test_sliding_and_sparse_attention_cost_less_than_the_context():
    dense, sliding, sparse = (SHAPES[name] for name in ("qwen3.5-9b", "lfm3-1.7b", "qwen3.8-flash-next"))
    assert dense.kv_tokens_read(32_000) == sliding.kv_tokens_read(32_000) == sparse.kv_tokens_read(32_000, 16) == 32_000
    assert sparse.kv_tokens_read(32_000) == pytest.approx((2048 * 1024 + 32_000 * 32) / (1024 + 32))
    assert sliding.attention_flops(32_000) == 4 * 2048 * (6 * 32_000 + 5 * 256)
    assert sparse.attention_flops(32_000) == 12 * (4 * 6144 * 2048 + 2 * 512 * 8000)
