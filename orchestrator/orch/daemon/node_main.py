"""The process of one Ray node. It ends when the node is of no more use, and is started anew."""

import contextlib
import os
import threading
import time
from pathlib import Path

from orch.cluster.leaving import wait_for_worker
from orch.cluster.node import RayNode
from orch.daemon import network
from orch.daemon.plan import NodePlan, UpPlan, asked_to_end, kill_own_group, log, start_logging
from orch.errors import OrchError
from orch_workers.host import heartbeat
from orch_workers.host.children import receive_plan, when_orphaned

_POLL_S = 1
_ASK_HEAD_EVERY_S = 2


def _run(plan: UpPlan, own: NodePlan) -> None:
    ip = own.head[0] if own.is_head else _wait_for_head(own.head)
    node = RayNode(
        network.join(*own.head),
        is_head=own.is_head,
        ip=own.ip or ip,
        name=own.name,
        has_worker=own.has_worker,
        folder=plan.folder,
    )
    ending = asked_to_end()
    plan.joined_marker.touch()
    if not own.is_head:
        threading.Thread(target=_end_if_dropped, args=(plan, own, node, ending)).start()
    while not ending.wait(_POLL_S):
        if dead := node.dead_process():
            log.warning("Ray's %s has ended.", dead)
            _let_worker_deliver(plan)
            return
    _let_worker_deliver(plan)
    node.leave()


def _let_worker_deliver(plan: UpPlan) -> None:
    if not wait_for_worker(Path(plan.folder)):
        log.warning("The worker did not deliver its recordings in time.")


def _wait_for_head(head: tuple[str, int]) -> str:
    """Wait until the head takes connections, and return the address that they come from."""
    said = None
    while True:
        try:
            return network.own_ip_towards(*head)
        except OSError as error:
            cause = error.strerror or "no answer"
            if cause != said:
                log.info("Waiting for the head at %s: %s.", network.join(*head), said := cause)
        time.sleep(1)


def _end_if_dropped(plan: UpPlan, own: NodePlan, node: RayNode, ending: threading.Event) -> None:
    """Exit once the head has given the node up, or is a new one. Ray may take minutes to."""
    while not ending.wait(_ASK_HEAD_EVERY_S):
        if heartbeat.is_fresh():
            continue
        with contextlib.suppress(OSError):
            # Ray's client would wait long for a head that is away.
            network.own_ip_towards(*own.head)
            if node.is_dropped():
                log.warning("The head no longer knows this node.")
                _let_worker_deliver(plan)
                os._exit(0)


def main() -> None:
    plan = receive_plan(UpPlan)
    assert plan.node
    start_logging()
    when_orphaned(plan.parent_pid, kill_own_group)
    try:
        _run(plan, plan.node)
    except OrchError as error:
        log.error("%s", error)
    except Exception as error:
        log.error("Ray did not start: %s", " ".join(str(error).split()))
    os._exit(0)


if __name__ == "__main__":
    main()
