"""Connects to a cluster, or starts a Ray that stays on loopback and contacts no other host.

Ray reads its settings at import, so nothing may import it before `ray_session` is entered.
"""

import contextlib
import logging
import os
import secrets
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

from warmstate.runtime.errors import StartupError, first_line

QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled://",
    "RAY_DISABLE_IMPORT_WARNING": "1",
}
PRIVATE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # binds to loopback, and skips the address look-up
    "RAY_task_events_report_interval_ms": "0",  # nobody reads them, and every step would make some
    "RAY_enable_metrics_collection": "0",
    "RAY_worker_niceness": "0",
    "RAY_memory_monitor_refresh_ms": "0",  # the budget is checked at start-up; Ray must not kill ranks
}
OBJECT_STORE_BYTES = 256 << 20


@contextlib.contextmanager
def ray_session(address: str | None, num_cpus: int, num_gpus: int) -> Iterator[None]:
    if address is None and "ray" in sys.modules:
        raise StartupError("ray was imported before it could be confined to loopback")
    os.environ.update(QUIET)
    with _joined(address) if address else _private(num_cpus, num_gpus):
        yield


@contextlib.contextmanager
def _joined(address: str) -> Iterator[None]:
    import ray

    try:
        ray.init(address, logging_level=logging.ERROR)
    except Exception as error:
        raise StartupError(f"cannot reach Ray at {address}: {first_line(error)}") from error
    try:
        yield
    finally:
        ray.shutdown()


@contextlib.contextmanager
def _private(num_cpus: int, num_gpus: int) -> Iterator[None]:
    os.environ.update(PRIVATE, RAY_AUTH_TOKEN=secrets.token_hex(32))
    os.environ.setdefault("TRITON_HOME", str(Path.home()))
    os.environ.setdefault("PYTHONUSERBASE", str(Path.home() / ".local"))
    import ray

    # Ray's sockets live here, and a socket's path is limited to about 100 bytes.
    short = None if len(tempfile.gettempdir()) < 24 else "/tmp"
    with tempfile.TemporaryDirectory(prefix="ws", dir=short, ignore_cleanup_errors=True) as folder:
        # Without this file in its home, Ray asks cloud metadata addresses where it is running.
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
        others = set(psutil.Process().children(recursive=True))
        try:
            with _home(folder):
                ray.init(
                    "local",
                    num_cpus=num_cpus,
                    num_gpus=num_gpus,
                    object_store_memory=OBJECT_STORE_BYTES,
                    include_dashboard=False,
                    logging_level=logging.ERROR,
                    _temp_dir=folder,
                )
            yield
        finally:
            ours = set(psutil.Process().children(recursive=True)) - others
            ray.shutdown()
            for process in ours:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            psutil.wait_procs(ours, timeout=2)


@contextlib.contextmanager
def _home(folder: str) -> Iterator[None]:
    home, os.environ["HOME"] = str(Path.home()), folder
    try:
        yield
    finally:
        os.environ["HOME"] = home
