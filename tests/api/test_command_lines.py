"""What `serve` makes of vLLM's flags. No server starts: the settings are caught on their way to it."""

import shlex
from importlib.metadata import version

import pytest
from typer.testing import CliRunner

from warmstate.api import server
from warmstate.api.cli import app, vllm_flags
from warmstate.runtime.errors import StartupError


@pytest.fixture
def read(monkeypatch):
    def run(line):
        caught = []
        monkeypatch.setattr(server, "run_server", lambda *settings: caught.extend(settings))
        result = CliRunner().invoke(app, ["serve", *shlex.split(line)], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return *caught, result.output

    return run


def test_flags_that_change_nothing_are_named_in_one_line(read):
    moot = "--reasoning-parser qwen3 --no-enable-chunked-prefill -O3 -cc.cudagraph_mode=FULL --mm-encoder-tp-mode data"
    *settings, printed = read(f"--trust-remote-code m {moot} --port 9")
    assert (*settings, "") == read("m --port 9")
    [line] = printed.splitlines()
    flags = "--trust-remote-code, --reasoning-parser, --no-enable-chunked-prefill, -O3, --compilation-config"
    assert line.startswith("note: ") and f": {flags}, --mm-encoder-tp-mode" in line


@pytest.mark.parametrize(
    ("theirs", "plain"),
    [
        ("--model m --max_model_len=32k", "m --max-model-len 32000"),
        (
            "m --max-model-len 25.6k --max-num-batched-tokens 2K",
            "m --max-model-len 25600 --max-num-batched-tokens 2048",
        ),
        ("m --max-model-len -1 --kv-cache-dtype bfloat16", "m"),
        ("m --max-model-len auto --enforce-eager --no-enforce-eager", "m"),
        ("m -tp 2 --tensor-parallel-size 4 -asc 2 -q int4", "m -tp 4 --api-server-count 2 --quantization int4"),
        ("m --disable-log-requests", "m --no-log-requests"),
        ("m --no-log-requests --enable-log-requests", "m"),
        ("--served-model-name a m", "m --served-model-name a"),
        ("--served-model-name a b m", "m --served-model-name a b"),
        ("m --served-model-name a --served-model-name b", "m --served-model-name b"),
        ("--api-key -k -- -m", "--api-key=-k -- -m"),
        (
            "m -sc.method mtp --speculative_config.num_speculative_tokens 2",
            """m --speculative-config '{"method": "mtp", "num_speculative_tokens": 2}'""",
        ),
        ("""m --rope-scaling '{"factor": 4}'""", """m --hf-overrides '{"rope_scaling": {"factor": 4}}'"""),
        ("""m --allowed-origins '["https://A.test:443/", "*"]'""", "m --allowed-origins https://a.test *"),
    ],
)
def test_vllms_spellings_mean_what_ours_do(read, theirs, plain):
    assert read(theirs)[:2] == read(plain)[:2]


def test_the_values_arrive(read):
    config, engine, _ = read("m --served-model-name a b --max-model-len 32K --revision v2 -q moe_wna16 -dp 3")
    assert (config.model, config.names, config.revision, config.num_ranks) == ("m", ("a", "b"), "v2", 3)
    assert (engine.max_model_len, engine.quantization, config.checkpoint_format) == (32768, None, "moe_wna16")
    assert config.allowed_origins == ()


YAML = """
model: m
port: 9
max_model_len: 32k
served-model-name: [a, b]
enable-prefix-caching: false
enforce-eager: true
allow-special-tokens: false
enable-lora: false
revision:
reasoning-parser: qwen3
speculative-config: {method: ngram}
"""


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_config_file_gives_flags_and_the_command_line_wins(read, tmp_path, encoding, newline):
    (tmp_path / "c.yaml").write_text(YAML, encoding, newline=newline)
    rest = """--max-model-len 32000 --served-model-name a b --enforce-eager -sc '{"method": "ngram"}'"""
    assert read(f"--config {tmp_path}/c.yaml")[:2] == read(f"m --port 9 --no-enable-prefix-caching {rest}")[:2]
    assert read(f"n --port 7 --enable-prefix-caching --config {tmp_path}/c.yaml")[:2] == read(f"n --port 7 {rest}")[:2]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("prot: 1", "prot is not a flag"),
        ("port: 1\napi-key: a: secret", "line 2, is not valid YAML"),
        ("- port", "must map flags to values"),
        ("enforce-eager: 3", "true or false"),
        ("enable-lora: true", "merge the adapter"),
        (None, "cannot read"),
    ],
)
def test_a_bad_config_file_is_one_line(read, tmp_path, text, cause):
    if text:
        (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(StartupError, match=cause) as caught:
        read(f"m --config {tmp_path}/c.yaml")
    assert "\n" not in str(caught.value) and "secret" not in str(caught.value)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--enable-lora", "merge the adapter"),
        ("-pp 2", "no pipeline parallelism"),
        ("--dtype half", "no float16 kernels"),
        ("--tool-call-parser mistral", "<tool_call> blocks"),
        ("--kv-transfer-config.kv_role kv_both", "no KV connectors"),
        ("--max-model-len long", "not a number of tokens"),
        ("--allowed-origins example.com", "not an origin"),
        ("--hf-overrides []", "must be a JSON object"),
        ("--reasoning-parser", "needs a value"),
    ],
)
def test_what_cannot_be_honoured_is_refused_with_the_reason(read, flags, cause):
    with pytest.raises(StartupError, match=cause):
        read(f"m {flags}")


def test_an_unknown_flag_is_never_swallowed():
    result = CliRunner().invoke(app, ["serve", "m", "--max-modle-len", "5"])
    assert result.exit_code == 2 and "No such option" in result.output


def test_help_is_grouped_and_no_flag_of_ours_is_taken_for_one_of_vllms():
    text = CliRunner().invoke(app, ["serve", "--help"], env={"COLUMNS": "200"}).output
    assert text.index("Model") < text.index("--revision") < text.index("HTTP ") < text.index("--allowed-origins")
    theirs = {*vllm_flags.MOOT_SWITCHES, *vllm_flags.MOOT_OPTIONS, *vllm_flags.REFUSED, *vllm_flags.RENAMED}
    assert not theirs.intersection(text.split())


def test_version():
    assert CliRunner().invoke(app, ["--version"]).output == f"warmstate {version('warmstate')}\n"
