"""Stops Ray on the head's workers. `ray down` deletes a cloud's instances, but never logs in to your own hosts."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# As the launcher does, which has trusted these hosts with Ray's token already.
SSH = ["ssh", "-n", "-o", "StrictHostKeyChecking=no", "-o", "UserKnownHostsFile=/dev/null", "-o", "BatchMode=yes"]
SSH += ["-o", "ConnectTimeout=5", "-o", "ServerAliveInterval=5"]


def stop(address: str, auth: dict[str, str]) -> None:
    key = ["-i", auth["ssh_private_key"]] if "ssh_private_key" in auth else []
    command = [*SSH, *key, f"{auth['ssh_user']}@{address}", "~/.warmstate/venv/bin/ray stop"]
    if subprocess.run(command, capture_output=True).returncode == 0:
        print(f"Stopped Ray on {address}")
    else:
        print(f"warning: could not stop Ray on {address}; run `ray stop` there", file=sys.stderr)


def main() -> None:
    config = json.loads(Path("~/ray_bootstrap_config.yaml").expanduser().read_text())  # the launcher writes JSON
    with ThreadPoolExecutor(32) as pool:
        list(pool.map(lambda address: stop(address, config["auth"]), config["provider"].get("worker_ips", [])))


if __name__ == "__main__":
    main()
