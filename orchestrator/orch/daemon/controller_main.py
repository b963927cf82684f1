"""The controller's process: the HTTP API, on a Ray cluster or on this machine alone."""

import gc
import os
import shutil
import socket
import threading
import time

from orch.cluster.local import LocalCluster
from orch.daemon import network
from orch.daemon.plan import (
    ControllerPlan,
    UpPlan,
    asked_to_end,
    kill_own_group,
    log,
    start_logging,
)
from orch.errors import OrchError
from orch.sessions.cluster import Cluster
from orch.sessions.controller import Controller
from orch.sessions.lifecycle import Clock
from orch.sessions.merge import warm_up
from orch.triggers.schedule import Scheduler
from orch.triggers.watch import Watcher
from orch_storage.archive import Archive
from orch_storage.store import Store
from orch_workers.host import heartbeat, paths
from orch_workers.host.children import receive_plan, when_orphaned

_CLOSE_TIMEOUT_S = 15
_SUSPEND_TIMEOUT_S = 8
# At Python's 700, the collector takes most of the time to read a large job's manifest or summary.
_OBJECTS_BETWEEN_COLLECTIONS = 50_000


def _run_embedded(plan: UpPlan, api: ControllerPlan) -> None:
    """Serve until the client has gone, and then cancel what it left open."""
    ending = asked_to_end()
    when_orphaned(plan.parent_pid, ending.set)
    controller = _serve(api, LocalCluster(paths.spool_dir()), ending)
    ending.wait()
    while plan.linger_marker.exists() and controller.open_sessions:
        time.sleep(0.1)
    controller.close(_CLOSE_TIMEOUT_S)
    # After a failure the folder stays, so that the client can read the log in it.
    shutil.rmtree(plan.folder, ignore_errors=True)


def _run_lasting(plan: UpPlan, api: ControllerPlan, ray_address: str) -> None:
    """Serve until the supervisor says to end, and leave what is open to the next controller."""
    from orch.cluster import node
    from orch.cluster.workers import RayCluster

    start_logging()
    when_orphaned(plan.parent_pid, kill_own_group)
    try:
        # Ray would wait for over a minute.
        network.own_ip_towards(*network.split("--ray-address", ray_address, 0))
    except OSError as error:
        cause = error.strerror or "no answer"
        raise OrchError(
            f"no Ray answers at {ray_address} ({cause}). Check --ray-address."
        ) from None
    node.connect(ray_address, plan.folder if plan.node else None)
    ending, cluster = asked_to_end(), RayCluster(is_guest=plan.node is None)
    controller = _serve(api, cluster, ending)
    controller.repeat(cluster.beat, heartbeat.EVERY_S)
    plan.serving_marker.touch()
    ending.wait()
    controller.suspend(_SUSPEND_TIMEOUT_S)
    if plan.node is None:
        cluster.dismiss_workers()


def _serve(api: ControllerPlan, cluster: Cluster, ending: threading.Event) -> Controller:
    """Start the controller and its API. `ending` is set if the server stops."""
    paths.restore_home()
    archive, lasting = Archive(Store(api.address.store_url)), api.ray_address is not None
    threading.Thread(target=warm_up, daemon=True).start()

    # Imported while the workers start.
    from orch.api.app import create_app, serve

    controller = Controller(
        archive,
        cluster,
        Clock(),
        any_process=api.any_process,
        lasting=lasting,
        allow_inject=api.allow_inject,
    )
    scheduler = Scheduler(controller) if lasting else None
    watcher = Watcher(controller, api.watching, api.address.url) if lasting else None
    app = create_app(controller, api.address.token, scheduler, watcher, api.tokens_file)

    def answer_requests() -> None:
        try:
            serve(app, socket.socket(fileno=api.listener), api.address.certificate, api.tls_key)
        finally:
            ending.set()

    threading.Thread(target=answer_requests, daemon=True).start()
    return controller


def main() -> None:
    plan = receive_plan(UpPlan)
    assert plan.controller
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        if plan.controller.ray_address is None:
            _run_embedded(plan, plan.controller)
        else:
            _run_lasting(plan, plan.controller, plan.controller.ray_address)
    except Exception as error:
        log.error("The controller did not start: %s", " ".join(str(error).split()))
        os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    main()
