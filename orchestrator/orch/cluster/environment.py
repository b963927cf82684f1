"""The settings under which Ray contacts nothing outside, and touches no other Ray on the host.

Ray reads them when it is imported, so they are given to a new process. This module needs no Ray.
"""

import os
import site
from importlib.metadata import version
from pathlib import Path

from orch.cluster.leaving import NODE_FOLDER_VARIABLE
from orch.errors import InputError
from orch_workers.host.own import OWN_PROCESS_VARIABLE
from orch_workers.host.paths import REAL_HOME_VARIABLE, state_dir

RAY_TOKEN_VARIABLE = "ORCH_RAY_TOKEN"
# A node with this Ray resource, such as the controller's own pod, gets no worker.
NO_WORKER_RESOURCE = "orch_no_worker"
# The versions that orch can start. An older one takes no token, so anyone could run code on it.
_OLDEST_OWN_RAY, _NEWEST_OWN_RAY = (2, 52), (2, 61)

# Ray finds its own IP by connecting a socket to a public DNS server. With this setting it takes
# loopback, unless it is given an address.
_NO_PUBLIC_DNS = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_NOT_FOR_RAY = ("ORCH_JOB", "ORCH_TOKEN", "ORCH_WEBHOOK", RAY_TOKEN_VARIABLE)
# Ray runs these chores up to ten times a second, even while idle. They serve a dashboard, an
# autoscaler and a crowd of tasks, and orch has none of those.
_SELDOM = {
    f"RAY_{name}": "2000"
    for name in (
        "raylet_report_resources_period_milliseconds",
        "raylet_check_gc_period_milliseconds",
        "object_manager_timer_freq_ms",
        "local_fs_monitor_interval_ms",
    )
} | {
    f"RAY_{name}": "60000"
    for name in (
        "gcs_pull_resource_loads_period_milliseconds",
        "io_context_event_loop_lag_collection_interval_ms",
        "io_context_monitor_probe_interval_ms",
        "report_worker_backlog_interval_ms",
    )
}
_NEVER = {
    f"RAY_{name}": "0"
    for name in ("event_stats", "task_events_report_interval_ms", "debug_dump_period_milliseconds")
}
_TLS = ("RAY_USE_TLS", "RAY_TLS_")


def require_startable_ray() -> None:
    """Raise InputError unless orch can start the installed Ray. It can join more than it starts."""
    found = version("ray")
    if not _OLDEST_OWN_RAY <= tuple(map(int, found.split(".")[:2])) <= _NEWEST_OWN_RAY:
        oldest, newest = (".".join(map(str, end)) for end in (_OLDEST_OWN_RAY, _NEWEST_OWN_RAY))
        raise InputError(
            f"orch starts only Ray {oldest} to {newest}, and this is {found}. Give --ray-address "
            "to use your own cluster, or install orch in an environment of its own."
        )


def ray_environment(folder: Path, *, token: str) -> dict[str, str]:
    """Return the environment for every process of orch's own Ray."""
    home = folder / "home"
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    # Without this file a head asks three clouds' metadata services where it is running.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    # The user's own Ray settings are left out.
    kept = {name: text for name, text in guest_environment().items() if not name.startswith("RAY_")}
    return kept | {
        "HOME": str(home),
        REAL_HOME_VARIABLE: str(Path.home()),
        "PYTHONUSERBASE": site.getuserbase(),
        NODE_FOLDER_VARIABLE: str(folder),
        "ORCH_STATE_DIR": str(state_dir()),
        **{name: text for name, text in os.environ.items() if name.startswith(_TLS)},
        # Ray would also insist on one patch release of Python, which `orch doctor` does not.
        "RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL": "minor",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": token,
        # Turned off, usage statistics are still reported as turned off.
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "disabled://",
        **_NO_PUBLIC_DNS,
        # Ray notices a cut link in under 20 s, not 64. Less would drop nodes that are only busy.
        "RAY_health_check_period_ms": "2000",
        "RAY_health_check_timeout_ms": "4000",
        "RAY_health_check_failure_threshold": "3",
        # A node that has lost its head goes on recording and uploading for this long.
        "RAY_gcs_rpc_server_reconnect_timeout_s": "900",
        # The raylet holds its agents' input open, so that they end with it.
        "RAY_enable_pipe_based_agent_to_parent_health_check": "1",
        # On a node whose cores are all taken, processes start slowly.
        "RAY_gcs_server_port_wait_time_s": "100",
        "RAY_worker_register_timeout_seconds": "180",
        # Training nodes run close to full, and Ray would answer that by killing our workers.
        "RAY_memory_monitor_refresh_ms": "0",
        # Ray lowers its workers' priority, which would starve py-spy on a busy node.
        "RAY_worker_niceness": "0",
        # An idle worker process wakes 100 times a second, so none is kept for the next task.
        "RAY_num_workers_soft_limit": "0",
        "RAY_prestart_worker_first_driver": "0",
        "RAY_kill_idle_workers_interval_ms": "1000",
        # Each of these threads wakes four times a second, and only digests are ever sent.
        "RAY_object_manager_rpc_threads_num": "1",
        # Otherwise a merge touches the whole object store, in each of its processes.
        "RAY_free_objects_period_milliseconds": "0",
        # glibc would keep what each thread has freed for that thread alone.
        "MALLOC_ARENA_MAX": "2",
        "RAY_enable_metrics_collection": "0",
        **_SELDOM,
        **_NEVER,
        # A node runs for weeks, and Ray would keep 3 GB of each of its logs.
        "RAY_ROTATION_MAX_BYTES": str(10 << 20),
        "RAY_ROTATION_BACKUP_COUNT": "1",
        "OPENBLAS_NUM_THREADS": "1",
    }


def guest_environment() -> dict[str, str]:
    """Return the environment for a controller that starts no Ray. It keeps the user's settings."""
    kept = {name: value for name, value in os.environ.items() if name not in _NOT_FOR_RAY}
    return kept | _NO_PUBLIC_DNS | {OWN_PROCESS_VARIABLE: "1"}
