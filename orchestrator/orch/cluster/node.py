"""Starts a Ray node, or connects to one. Every use of Ray's private API is here.

Call these in a process that has one of the environments of `environment.py`.
"""

import logging
from typing import Any

import ray
from ray._private import services, state
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray.job_config import JobConfig

from orch.cluster.environment import NO_WORKER_RESOURCE
from orch.errors import OrchError
from orch_workers.host import limits

# The least that Ray allows. Only digests pass through it.
_OBJECT_STORE_BYTES = 80 << 20
_MOST_TASKS = 4
_VITAL_PROCESSES = ("gcs_server", "raylet")
# The raylet insists on agents, and ends if one does. It holds this one's input open while it lives.
_IDLE_AGENT = 'sh -c "read _"'
_AGENT_FLAGS = ("--dashboard_agent_command", "--runtime_env_agent_command")
_AGENT_PORTS = ("METRICS_AGENT", "METRICS_EXPORT", "DASHBOARD_AGENT_LISTEN", "RUNTIME_ENV_AGENT")
_NOT_IN_USE = -1


def connect(address: str, folder: str | None) -> None:
    """Join a running Ray as a driver. `folder` is its own, if orch started it."""
    ray.init(
        address=address,
        logging_level=logging.ERROR,
        log_to_driver=False,
        # Otherwise Ray has every worker import from our working folder first, where a user's own
        # `queue.py` or `numpy/` may lie, and which on another node may be anyone's.
        job_config=JobConfig(_client_job=True),
        _temp_dir=folder,
    )


def nodes_in_use() -> set[str]:
    """Return the ids of the nodes on which some task or actor holds a resource."""
    free, totals = state.available_resources_per_node(), state.total_resources_per_node()
    return {
        node
        for node, total in totals.items()
        for name, amount in total.items()
        if name != "object_store_memory" and free.get(node, {}).get(name, 0) < amount
    }


class RayNode:
    """A head, or a node that joins one.

    Ray's public way to start one is `ray start`, which joins a cluster only with its use of
    public DNS turned on.
    """

    def __init__(
        self, head: str, *, is_head: bool, ip: str, name: str, has_worker: bool, folder: str
    ) -> None:
        """`head` is HOST:PORT."""
        self._head = head
        params = RayParams(
            gcs_address=None if is_head else head,
            gcs_server_port=int(head.rpartition(":")[2]) if is_head else None,
            node_ip_address=ip,
            node_name=name,
            # The merge job's tasks take nothing from the training nodes.
            num_cpus=min(_MOST_TASKS, limits.cores()) if is_head or not has_worker else 0,
            num_gpus=0,
            resources={} if has_worker else {NO_WORKER_RESOURCE: 1},
            object_store_memory=_OBJECT_STORE_BYTES,
            temp_dir=folder,
            include_dashboard=False,
        )
        _drop_unused_services()
        try:
            if not is_head:
                # An older Ray's node would keep trying a wrong token, and then hide the cause.
                ray._raylet.GcsClient(address=head)
            self._node = Node(params, head=is_head, shutdown_at_exit=False, spawn_reaper=True)
        except ray.exceptions.AuthenticationError:
            raise OrchError(
                "The head refused this node. Set ORCH_RAY_TOKEN as on the head, or to what the "
                "file ray-token in the head's state folder holds."
            ) from None

    def dead_process(self) -> str | None:
        """Return the name of a process that the node needs and has lost, if any."""
        dead = (kind for kind, _ in self._node.dead_processes())
        return next((kind for kind in dead if kind in _VITAL_PROCESSES), None)

    def is_dropped(self) -> bool:
        """Return whether the head answers, and has given this node up or never knew it."""
        try:
            head = ray._raylet.GcsClient(address=self._head)
            return not head.check_alive([ray.NodeID.from_hex(self._node.node_id)], timeout=5)[0]
        except ray.exceptions.AuthenticationError:
            return True
        except (OSError, ray.exceptions.RayError):
            return False

    def leave(self) -> None:
        """End the node and tell the head, which would otherwise wait for missed health checks."""
        self._node.kill_all_processes(check_alive=False, allow_graceful=True)


def _drop_unused_services() -> None:
    """Have this process start Ray without the five Python services that orch does not use.

    They serve statistics, autoscaling, log forwarding, the dashboard and runtime environments.
    Each holds about 90 MB and takes seconds of CPU to start, and the raylet aborts if an agent has
    not reported its ports within 15 s, which happens on a busy training node. Ray has no setting
    for most of this.
    """
    for starter in ("start_api_server", "start_monitor", "start_log_monitor"):
        setattr(Node, starter, lambda *args, **options: None)
    # An older Ray has none of these, and waits for no port.
    port_names = [getattr(ray._raylet, f"{name}_PORT_NAME", None) for name in _AGENT_PORTS]
    start_raylet, start_process = Node.start_raylet, services.start_ray_process

    def start_raylet_with_ports(node: Any, *args: Any, **options: Any) -> Any:
        for name in filter(None, port_names):
            ray._raylet.persist_port(node.get_session_dir_path(), node.node_id, name, _NOT_IN_USE)
        return start_raylet(node, *args, **options)

    def start_process_rewritten(command: list[str], *args: Any, **options: Any) -> Any:
        if command[0] == services.RAYLET_EXECUTABLE:
            command = [_unlisted(_idle_if_agent(word)) for word in command]
        return start_process(command, *args, **options)

    Node.start_raylet = start_raylet_with_ports
    services.start_ray_process = start_process_rewritten


def _unlisted(word: str) -> str:
    """Respell `--gcs-address`, by which a job's own Ray would find ours on the raylet.

    The raylet also takes the flag with an underscore, and its workers take it abbreviated.
    """
    word = word.replace(" --gcs-address=", " --gcs-addr=")
    return word.replace("--gcs-address=", "--gcs_address=")


def _idle_if_agent(word: str) -> str:
    flag = word.partition("=")[0]
    return f"{flag}={_IDLE_AGENT}" if flag in _AGENT_FLAGS else word
