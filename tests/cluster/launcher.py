"""The user's machine: it fills in ray_cluster.yaml, and runs Ray's commands on it from the checkout."""

import os
import re
import subprocess
from pathlib import Path

from hosts import SSH_KEY, Host, Machine

CHECKOUT = Path(__file__).resolve().parents[2]
COMMAND_SECONDS = 900
ESCAPES = re.compile(r"\x1b\[[0-9;?]*[a-zA-Z]")


class Launcher(Machine):
    def __init__(self, head: Host, worker: Host, model: Path) -> None:
        super().__init__("launcher")
        self.environment |= {"HOME": str(self.home), "TMPDIR": str(self.home), "PATH": os.environ["PATH"]}
        self.log = self.home / "ray.log"
        self.config = self.home / "ray_cluster.yaml"
        blanks = {
            "<head address>": head.address,
            "<worker addresses>": worker.address,
            "<user>": "root",
            "<key file>": str(SSH_KEY),
            "Qwen/Qwen3.5-0.8B": str(model),
        }
        text = (CHECKOUT / "ray_cluster.yaml").read_text()
        for blank, value in blanks.items():
            assert blank in text, f"ray_cluster.yaml has no {blank}"
            text = text.replace(blank, value)
        self.config.write_text(text)

    def up(self) -> str:
        return self.ray("up", "--yes", self.config)

    def down(self) -> str:
        return self.ray("down", "--yes", self.config)

    def api_key(self) -> str:
        copy = self.home / "api_key"
        self.ray("rsync-down", self.config, "~/.warmstate/api_key", copy)
        return copy.read_text().strip()

    def token(self) -> str:
        return (self.home / ".ray/auth_token").read_text().strip()

    def on_head(self, command: str) -> str:
        return self.ray("exec", self.config, command, check=False)

    def has_all_hosts(self) -> bool:
        output = self.on_head("python ~/.warmstate/source/deploy/await_hosts.py --timeout 0")
        assert "hosts have joined" in output, output
        return "All hosts" in output

    def ray(self, *arguments: str | Path, check: bool = True, **environment: str) -> str:
        """Gives the command's output, which the log gets as it comes."""
        with self.log.open("ab") as log:
            start = log.tell()
            subprocess.run(
                [self.venv / "bin/ray", *arguments],
                cwd=CHECKOUT,
                env=self.environment | environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                timeout=COMMAND_SECONDS,
                check=check,
            )
        return ESCAPES.sub("", self.log.read_bytes()[start:].decode(errors="replace"))
