"""The real hub client, against a stand-in for the hub on loopback."""

import hashlib
import json
import os
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest

from support.adapters import write_adapter
from support.forked import run_forked
from support.gguf_files import write_file
from support.models import move_head_out
from support.tower import write_gguf_with_tower

NAME = "someone/tiny"
TOKEN = "a-token-for-tests"
FIRST, SECOND, TAGGED = "1" * 40, "2" * 40, "3" * 40
EXTRAS = {"trainer_state.json": b"{}", "onnx/config.json": b"{}", "consolidated.safetensors": b"other weights"}
OPEN = """
import sys
from warmstate.runtime.protocol.errors import StartupError
from warmstate.runtime.models.opening import open_model
try:
    print(open_model(*sys.argv[1:]).folder)
except StartupError as error:
    print(error)
"""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        if NAME not in path:
            self.reply(401, headers={"X-Error-Code": "RepoNotFound"})
        elif "/tree/" in path:
            listing = [{"type": "file", "path": n, "size": len(b), "oid": digest(b)} for n, b in hub.files.items()]
            self.reply(200, json.dumps(listing).encode())
        elif path.endswith("/revision/v1"):
            self.reply(200, json.dumps({"id": NAME, "sha": TAGGED}).encode())
        elif path.endswith((FIRST, SECOND, TAGGED)):  # older clients ask about a commit too
            self.reply(200, json.dumps({"id": NAME, "sha": path.rpartition("/")[2]}).encode())
        elif path.endswith("/revision/v9"):
            self.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        elif path.startswith("/api/"):
            self.reply(200, json.dumps({"id": NAME, "sha": hub.commit}).encode())
            hub.commit = hub.next_commit
        elif hub.gated and self.headers["Authorization"] != f"Bearer {TOKEN}":
            self.reply(401, headers={"X-Error-Code": "GatedRepo"})
        else:
            commit, name = path.partition("/resolve/")[2].split("/", 1)
            body = hub.files[name]
            self.reply(200, body, {"X-Repo-Commit": commit, "ETag": digest(body)}, cut=name == hub.cut_short)

    do_HEAD = do_GET

    def reply(self, status, body=b"", headers=None, cut=False):
        self.send_response(status)
        for name, value in ((headers or {}) | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if cut else body)

    def log_message(self, *_):
        pass


class Hub(ThreadingHTTPServer):
    gated, cut_short, commit, next_commit = False, None, FIRST, FIRST

    def __init__(self, folder, home):
        super().__init__(("127.0.0.1", 0), Handler)
        self.own_files = {path.name: path.read_bytes() for path in folder.iterdir()}
        self.files = self.own_files | EXTRAS
        self.home = home

    def run(self, code, name=NAME, **variables):
        """In a process of its own, because the client reads its settings on import."""
        environment = {key: value for key, value in os.environ.items() if not key.startswith(("HF_", "HUGGING"))}
        environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}", "HF_HOME": str(self.home)}
        environment |= {"HF_HUB_DISABLE_TELEMETRY": "1", "no_proxy": "127.0.0.1"} | variables
        return run_forked(code, [name], environment).strip()

    def open(self, name=NAME, **variables):
        """The files of the folder that `open_model` gave, or its complaint."""
        [line] = self.run(OPEN, name, **variables).splitlines()
        if not line.startswith(str(self.home)):
            return line
        return {str(path.relative_to(line)): path.read_bytes() for path in Path(line).rglob("*") if path.is_file()}


def digest(content):
    return hashlib.sha1(content).hexdigest()


@pytest.fixture
def hub(model, tmp_path):
    with Hub(model("published"), tmp_path) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        yield hub
        hub.shutdown()


def test_only_what_is_needed_is_downloaded_and_all_of_it_from_one_commit(hub):
    hub.next_commit = SECOND
    assert hub.open() == hub.own_files


def test_a_draft_heads_file_is_fetched_and_read_though_the_single_file_is_cached(hub, model, tmp_path):
    folder = move_head_out(shutil.copytree(model("mtp"), tmp_path / "source"))
    hub.files = {path.name: path.read_bytes() for path in folder.iterdir()}
    fetch = f"import huggingface_hub as hub; hub.snapshot_download({NAME!r}, allow_patterns=['model.safetensors'])"
    assert int(hub.run(fetch + OPEN.replace(".folder", ".draft_footprint.wide_weights"))) > 0


def test_a_towers_processor_is_fetched_and_offline_a_cache_without_it_still_serves(hub, model):
    hub.files = {path.name: path.read_bytes() for path in model("vision").iterdir()}
    code = OPEN.replace(".folder", ".vision.min_pixels")
    hub.run(OPEN.replace("[1:]", "[1:], language_model_only=True"))
    assert [hub.run(code, HF_HUB_OFFLINE="1"), hub.run(code)] == ["65536", "4096"]


def test_a_revision_is_pinned_to_its_commit_and_an_unknown_one_is_named(hub):
    assert hub.run(OPEN.replace("[1:]", "[1:], 'v1'")).endswith(TAGGED)
    assert "no such branch, tag or commit" in hub.run(OPEN.replace("[1:]", "[1:], 'v9'"))


def test_a_hub_models_shape_is_read_without_its_weights(hub):
    assert hub.run("import sys; from warmstate.api.cli.doctor import read_shape; print(read_shape(sys.argv[1]).hidden)")
    names = {path.name for path in hub.home.rglob("snapshots/*/*")}
    assert "config.json" in names and not any(name.endswith(".safetensors") for name in names)


def test_offline_a_cold_cache_is_named_and_a_warm_one_serves(hub):
    assert "not all in the cache, and HF_HUB_OFFLINE is set" in hub.open(HF_HUB_OFFLINE="1")
    hub.run(f"import huggingface_hub as hub; hub.snapshot_download({NAME!r}, allow_patterns={list(hub.own_files)})")
    assert hub.open(HF_HUB_OFFLINE="1") == hub.own_files


def test_the_hubs_flags_move_the_cache_and_open_a_gated_model(hub):
    hub.gated, folder = True, hub.home / "elsewhere"
    flags = "from pathlib import Path; from warmstate.api.settings import HubConfig\n"
    flags += f"HubConfig(download_dir=Path({str(folder)!r}), hf_token={TOKEN!r}).export()"
    assert hub.run(flags + OPEN).startswith(str(folder))


def test_another_tokenizer_comes_without_weights_and_another_host_fetches_the_same(hub, model):
    code = f"""
import shutil, sys
from warmstate.runtime.models.opening import on_this_host, open_model, with_tokenizer
spec = with_tokenizer(open_model({str(model())!r}), sys.argv[1], "v1")
shutil.rmtree(spec.tokenizer_folder)
print(on_this_host(spec).tokenizer_folder)
"""
    folder = Path(hub.run(code))
    assert folder.name == TAGGED and (folder / "tokenizer.json").exists() and not list(folder.glob("*.safetensors"))


def test_a_gated_model_asks_for_a_token_and_takes_one(hub):
    hub.gated = True
    assert "it is gated" in hub.open()
    assert hub.open(HF_TOKEN=TOKEN) == hub.own_files


@pytest.mark.parametrize("has_base", [True, False])
def test_a_peft_adapter_is_refused_before_any_weights_are_fetched(hub, has_base):
    hub.files = (hub.files if has_base else {}) | {"adapter_config.json": b"{}", "adapter_model.safetensors": b"lora"}
    assert f"{NAME} holds a PEFT adapter (adapter_config.json)" in hub.open()
    assert not any(name.endswith(".safetensors") for name in downloaded(hub))


OPEN_ADAPTER = """
import sys
from warmstate.runtime.models.adapters.opening import open_adapter, open_model_or_adapter
opened = open_model_or_adapter(sys.argv[1], None)
own, named = (open_adapter("a", str(place), opened.spec).adapter for place in (opened.adapter, sys.argv[1]))
print(opened.spec.name, own.rank, own.digest == named.digest)
"""


@pytest.mark.parametrize("has_base", [True, False])
def test_an_adapter_is_fetched_with_its_base(hub, model, tmp_path, has_base):
    folder = write_adapter(tmp_path / "adapter", model()).folder
    hub.files = (hub.own_files if has_base else {}) | {path.name: path.read_bytes() for path in folder.iterdir()}
    assert hub.run(OPEN_ADAPTER) == f"{NAME if has_base else model()} 4 True"


def test_a_missing_model_is_named(hub):
    assert "the hub has no such model" in hub.open("someone/else")


def test_an_interrupted_download_is_never_served_and_the_next_start_finishes_it(hub):
    hub.cut_short = "part-1.safetensors"
    assert "could not be downloaded" in hub.open()
    assert "not all in the cache" in hub.open(HF_HUB_OFFLINE="1")
    hub.cut_short = None
    assert hub.open() == hub.own_files


@pytest.fixture
def gguf_hub(hub, model, tmp_path):
    """A repository with a model in two parts, a second quantisation, two vision towers and a stray config."""
    write_gguf_with_tower(tmp_path / "source", model("vision"), parts=2)
    tower, *parts = sorted((tmp_path / "source").glob("*.gguf"))
    hub.own_files = {f"Q8_0/{path.name.replace('model', 'tiny-Q8_0')}": path.read_bytes() for path in parts}
    hub.own_files["mmproj-F16.gguf"] = tower.read_bytes()
    hub.files = hub.own_files | {"tiny-Q4_K_M.gguf": b"other weights", "mmproj-Q8_0.gguf": b"", "config.json": b"{}"}
    return hub


def downloaded(hub):
    [snapshot] = hub.home.glob("hub/*/snapshots/*")
    return {str(path.relative_to(snapshot)): path.read_bytes() for path in snapshot.rglob("*") if path.is_file()}


def test_one_quantisation_is_downloaded_with_its_parts_and_the_best_tower_and_then_serves_offline(gguf_hub):
    gguf_hub.next_commit = SECOND
    small_files = gguf_hub.open(f"{NAME}:q8_0")
    assert "tokenizer.json" in small_files and downloaded(gguf_hub) == gguf_hub.own_files
    assert gguf_hub.open(f"{NAME}:Q8_0", HF_HUB_OFFLINE="1") == small_files
    tower = gguf_hub.run(OPEN.replace(".folder", ".vision.mmproj.name"), f"{NAME}:Q8_0", HF_HUB_OFFLINE="1")
    assert tower == "mmproj-F16.gguf"


@pytest.mark.parametrize(
    ("architecture", "keys", "named"),
    [
        ("gemma3", {}, f"unknown GGUF architecture 'gemma3' in {NAME}/big-Q2_K.gguf"),
        ("llama", {"tokenizer.ggml.pre": "falcon"}, "unknown pre-tokenizer 'falcon'"),
        ("llama", {"llama.expert_count": 8}, "a llama model with experts"),
    ],
)
def test_a_file_that_we_cannot_run_is_refused_by_its_header_and_not_downloaded(
    hub, tmp_path, architecture, keys, named
):
    keys = {"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "gpt-2"} | keys
    file = write_file(tmp_path / "big.gguf", architecture, keys, {"token_embd.weight": np.ones((64, 64), np.float32)})
    hub.files = {"big-Q2_K.gguf": file.read_bytes()}
    assert named in hub.run("import warmstate.runtime.weights.hub as hub; hub.HEAD_BYTES = 1000" + OPEN, f"{NAME}:Q2_K")
    assert not list(hub.home.glob("hub/*/blobs/*"))


def test_a_repository_with_several_quantisations_lists_them(gguf_hub):
    assert gguf_hub.open().endswith(f"as in {NAME}:Q4_K_M. It has Q8_0, Q4_K_M")
    assert gguf_hub.open(f"{NAME}:Q2_K").endswith("has no one file for 'Q2_K'. It has Q8_0, Q4_K_M")
    assert downloaded(gguf_hub).keys() == {"config.json"}
