"""Waits on the head until the workers have joined. A server that started sooner could put every rank on the head."""

import argparse
import json
import logging
import sys
import time
from pathlib import Path

import ray

ADVICE = "their set-up is logged in /tmp/ray/session_latest/logs/monitor.* on the head"
REPORT_SECONDS = 30


def hosts_wanted() -> int:
    config = json.loads(Path("~/ray_bootstrap_config.yaml").expanduser().read_text())  # the launcher writes JSON
    return 1 + sum(int(kind.get("min_workers", 0)) for kind in config["available_node_types"].values())


def hosts_present() -> list[str]:
    return sorted({node["NodeManagerAddress"] for node in ray.nodes() if node["Alive"]})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--timeout", type=float, default=1800, help="in seconds (default: %(default)s)")
    deadline = time.monotonic() + parser.parse_args().timeout
    wanted, next_report = hosts_wanted(), 0.0
    ray.init("auto", logging_level=logging.ERROR, log_to_driver=False)
    while len(present := hosts_present()) < wanted:
        state = f"{len(present)} of {wanted} hosts have joined ({', '.join(present)})"
        if time.monotonic() >= deadline:
            sys.exit(f"error: only {state}; {ADVICE}")
        if time.monotonic() > next_report:
            print(f"Waiting for workers: {state}; {ADVICE}", flush=True)
            next_report = time.monotonic() + REPORT_SECONDS
        time.sleep(1)
    print(f"All hosts have joined: {', '.join(present)}")


if __name__ == "__main__":
    main()
