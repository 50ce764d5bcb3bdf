"""The disk cache's folder turns read-only under a server, which has a mount namespace of its own."""

import contextlib
import os
import shutil
import signal
import subprocess

import pytest

from support.models import token_ids
from support.server import Server, cached, wait_for

IS_ROOT = os.geteuid() == 0
UNSHARE = ["unshare", "--mount", "--propagation", "private", *([] if IS_ROOT else ["--map-root-user"])]
NSENTER = ["nsenter", "--mount", *([] if IS_ROOT else ["--user", "--preserve-credentials"])]


@pytest.fixture
def confined(model, tmp_path, monkeypatch):
    trial = [*UNSHARE, "mount", "--bind", "-o", "ro", tmp_path, tmp_path]
    if not (shutil.which("unshare") and shutil.which("nsenter")) or subprocess.run(trial).returncode:
        pytest.skip("needs to mount in a namespace of its own")
    monkeypatch.setattr(Server, "command", [*UNSHARE, *Server.command])
    with Server(model(), "-dp", 2, "--routing", "round-robin", "--disk-cache", tmp_path) as server:
        assert os.readlink(f"/proc/{server.process.pid}/ns/mnt") != os.readlink("/proc/self/ns/mnt")
        yield server
    assert not any("Traceback" in line for line in server.log), "".join(server.log)


@contextlib.contextmanager
def read_only(server, folder):
    inside = [*NSENTER, "--target", str(server.process.pid)]
    subprocess.run([*inside, "mount", "--bind", "-o", "ro", folder, folder], check=True)
    yield
    subprocess.run([*inside, "umount", "--lazy", folder], check=True)


def restart(server, rank):
    """Kills a rank's worker, and returns the stats of its successor."""
    before = server.stats()["ranks"][rank]
    os.kill(before["worker_pid"], signal.SIGKILL)
    wait_for(lambda: server.stats()["supervisor"]["ranks"][rank]["restarts"] > before["restarts"])
    wait_for(lambda: len(server.stats()["ranks"]) == 2)
    return server.stats()["ranks"][rank]


def on_disk(server, prompt):
    return [rank["tiers"].get("disk", 0) for rank in server.post("/v1/cache/match", prompt=prompt)["ranks"]]


def test_ranks_return_without_the_tier_and_a_failed_reset_says_so_and_holds(confined, tmp_path):
    server, prompt = confined, token_ids(300)
    expected = server.complete(prompt)["choices"]
    wait_for(lambda: on_disk(server, prompt) == [288, 288] and server.stats()["total"]["moving"] == 0)

    with read_only(server, tmp_path):
        assert "disk" not in restart(server, 0)["tiers"]
        wait_for(lambda: any("rank 0" in line and "Read-only file system; going on" in line for line in server.log))
        refused = server.http.post("/v1/cache/reset")
        assert refused.status_code == 503
        assert "could not delete" in refused.text and "Read-only file system" in refused.text
        assert on_disk(server, prompt) == [0, 0]
        answers = [server.complete(prompt) for _ in range(2)]
        assert sorted((answer["rank"], cached(answer)) for answer in answers) == [("0", 0), ("1", 0)]
        assert all(answer["choices"] == expected for answer in answers)
        assert "disk" not in restart(server, 1)["tiers"]
        assert server.http.post("/v1/cache/reset").status_code == 503, "no rank has the tier, but the entries are there"

    # No rank that saw the entries is left, and the next one finds them in a folder that works.
    assert list(tmp_path.rglob("*.state"))
    assert restart(server, 0)["tiers"]["disk"]["checkpoints"] == 0
    assert on_disk(server, prompt) == [0, 0] and not list(tmp_path.rglob("*.state"))
    assert server.post("/v1/cache/reset")["status"] == "ok"
