"""Starts Ray so that it contacts nothing outside and touches no other Ray on the host."""

import os
import secrets
import site
from collections.abc import Mapping
from pathlib import Path

from orch_workers.discovery.process import OWN_PROCESS_VARIABLE
from orch_workers.paths import REAL_HOME_VARIABLE, state_dir

# The least that Ray allows. Only digests pass through it.
OBJECT_STORE_BYTES = 80 << 20


def ray_environment(
    folder: Path, *, token: str | None = None, loopback_only: bool = True
) -> dict[str, str]:
    """For every process of orch's own Ray. Ray reads these when it is imported."""
    home = folder / "home"
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    # Without this file a head asks three clouds' metadata services where it is running.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    return _without_users_settings(os.environ) | {
        "HOME": str(home),
        REAL_HOME_VARIABLE: str(Path.home()),
        "PYTHONUSERBASE": site.getuserbase(),
        "ORCH_STATE_DIR": str(state_dir()),
        OWN_PROCESS_VARIABLE: "1",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": token or secrets.token_hex(32),
        # Turned off, usage statistics are still reported as turned off.
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "disabled://",
        # At 0, Ray binds to loopback and does not use a public address to find its own.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0" if loopback_only else "1",
        # Training nodes run close to full, and Ray would answer that by killing our workers.
        "RAY_memory_monitor_refresh_ms": "0",
        # Ray lowers its workers' priority, which would starve py-spy on a busy node.
        "RAY_worker_niceness": "0",
        "RAY_enable_metrics_collection": "0",
        "OPENBLAS_NUM_THREADS": "1",
    }


def start_private_ray(folder: Path) -> None:
    """Call it in a process that has `ray_environment`. A socket's path allows `folder` 40 bytes."""
    import ray

    ray.init(
        address="local",
        num_cpus=min(4, len(os.sched_getaffinity(0))),
        num_gpus=0,
        object_store_memory=OBJECT_STORE_BYTES,
        include_dashboard=False,
        log_to_driver=False,
        _temp_dir=str(folder),
    )


def _without_users_settings(environment: Mapping[str, str]) -> dict[str, str]:
    return {
        name: value
        for name, value in environment.items()
        if not name.startswith("RAY_") and name not in ("ORCH_JOB", "ORCH_TOKEN")
    }
