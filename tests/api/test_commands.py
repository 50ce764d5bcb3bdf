"""warmstate replay and warmstate doctor."""

import json

import pytest
from typer.testing import CliRunner

from warmstate.api.cli import app
from warmstate.runtime.models.shapes import SHAPES


def line(seconds, length, ids, output=30):
    return json.dumps({"timestamp": 1000 * seconds, "input_length": length, "output_length": output, "hash_ids": ids})


# A chat of three turns, which can resume at 1,024 and 1,536, and a stranger.
LINES = [line(0, 1100, [1, 2, 3]), line(9, 700, [8, 9]), line(20, 1600, [1, 2, 4, 5]), line(40, 1700, [1, 2, 4, 6])]


@pytest.fixture
def replay(tmp_path):
    def run(content, *flags, shape="qwen3.5-35b-a3b"):
        (tmp_path / "trace.jsonl").write_bytes(content if isinstance(content, bytes) else "\n".join(content).encode())
        result = CliRunner().invoke(
            app, ["replay", str(tmp_path / "trace.jsonl"), "--shape", str(shape), "--json", *map(str, flags)]
        )
        return json.loads(result.stdout) if result.exit_code == 0 else str(result.exception)

    return run


@pytest.mark.parametrize("flags", [[], ["--serial"]])
def test_a_small_trace_gives_the_figures_that_arithmetic_predicts(replay, flags):
    result = replay(LINES, "-dp", 2, *flags)
    assert result["hit_rate"] == result["ceiling"] == (1024 + 1536) / 5100
    assert result["busiest_over_mean"] == (1100 + 576 + 164) / (2540 / 2)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_blank_lines_crlf_a_bom_and_any_order_change_nothing(replay, encoding):
    assert replay(("\r\n\r\n".join(reversed(LINES)) + "\r\n").encode(encoding)) == replay(LINES)


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ("{", "not JSON"),
        ("[]", "not a JSON object"),
        ("{}", "timestamp"),
        (line(1, 0, []), "input_length"),
        (line(1, 1600, [1]), "1600 tokens need 4"),
    ],
)
def test_a_bad_line_is_reported_with_its_number(replay, bad, cause):
    assert f"line 3: {cause}" in replay([LINES[0], "", bad])


def test_a_partial_block_may_have_no_id(replay):
    assert replay([line(0, 1100, [1, 2]), line(9, 1100, [1, 2])])["ceiling"] == 1024 / 2200


def test_timestamps_make_requests_wait_for_each_other(replay):
    burst = [line(0, 20 * 512, list(range(100 * i, 100 * i + 20))) for i in range(20)]
    assert replay(burst)["ttft_p99_seconds"] > 10 * replay(burst, "--serial")["ttft_p99_seconds"]


def test_a_sweep_runs_every_combination_and_plots(replay, tmp_path, model):
    flags = (
        "--cache-memory",
        "768KiB,1GiB",
        "--cache-policy",
        "lru",
        "--cache-policy",
        "adaptive",
        "--plot",
        tmp_path / "a.png",
    )
    runs = replay(LINES, *flags, shape=model())["runs"]
    assert [(run["policy"], run["refused"]) for run in runs] == [
        ("lru", 2),
        ("lru", 0),
        ("adaptive", 2),
        ("adaptive", 0),
    ]
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_the_named_shapes_have_the_published_sizes():
    sizes = [(round(dims.state_bytes(2) / 2**20, 1), dims.kv_bytes_per_token(2) // 1024) for dims in SHAPES.values()]
    assert sizes[:6] == [(18.6, 12), (49.1, 32), (146.8, 64), (61.4, 20), (21.3, 4), (0.0, 12)]
    billions = [round(dims.body_parameters(active=False) / 1e9, 1) for dims in SHAPES.values()]
    assert billions[6:] == [124.4, 48.4, 7.4, 1.5, 0.5], "without embeddings and n-gram tables"


def test_doctor_checks_and_times_every_kernel(model):
    result = CliRunner().invoke(app, ["doctor", "--shape", str(model("moe")), "--device", "cpu"])
    assert result.exit_code == 0
    assert sum(" ok " in row and "µs" in row for row in result.stdout.splitlines()) == 11
