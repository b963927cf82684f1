"""Starts the Ray node and the controller, and starts again whichever of them ends."""

import contextlib
import ctypes
import os
import shutil
import sys
from pathlib import Path

import psutil

from orch.cluster.environment import guest_environment, ray_environment
from orch.cluster.leaving import DELIVERY_TIMEOUT_S
from orch.daemon import addresses
from orch.daemon.plan import UpPlan, asked_to_end, log, start_logging
from orch.daemon.record import Record
from orch.errors import OrchError
from orch_workers.host import heartbeat
from orch_workers.host.children import Child, ask_to_end, kill_all, receive_plan, start_module

_POLL_S, _POLL_ONCE_STARTED_S = 0.1, 1
_FIRST_DELAY_S, _LONGEST_DELAY_S = 0.5, 30
# What has never started is most likely set up wrong. What has is restarted for ever.
_FIRST_TRIES = 2
_CONTROLLER_EXIT_S, _NODE_EXIT_S = 10, DELIVERY_TIMEOUT_S + 4
LONGEST_EXIT_S = _CONTROLLER_EXIT_S + _NODE_EXIT_S
_PR_SET_CHILD_SUBREAPER = 36


class Supervisor:
    def __init__(self, plan: UpPlan) -> None:
        self._plan = plan
        self._record = Record.own(has_worker=plan.node is not None and plan.node.has_worker)
        self._ending = asked_to_end()
        self._node: Child | None = None
        self._controller: Child | None = None
        self._tries_left: float = _FIRST_TRIES
        self._delay_s = _FIRST_DELAY_S

    def run(self) -> None:
        """Keep the plan's processes running until SIGTERM or Ctrl-C."""
        start_logging()
        # Whatever is orphaned below stays our descendant, and so is found and ended.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        self._record.save()
        if api := self._plan.controller:
            addresses.remember(addresses.UP, api.address)
        try:
            while not self._ending.is_set():
                self._run_node()
        finally:
            self._record.remove()
            if api:
                addresses.forget(addresses.UP)

    def _run_node(self) -> None:
        """Run the Ray node until it ends, and with it the controller, which cannot outlive it."""
        plan = self._plan
        plan.take_folder()
        try:
            env = guest_environment()
            if plan.node is not None:
                env = ray_environment(Path(plan.folder), token=plan.node.token)
                self._node = start_module("orch.daemon.node_main", plan, log=sys.stderr, env=env)
            while not self._ending.wait(self._poll_s) and not _has_ended(self._node):
                has_joined = plan.node is None or plan.joined_marker.exists()
                if has_joined and plan.controller is not None:
                    self._keep_controller(env)
                self._note(has_joined and (not plan.controller or plan.serving_marker.exists()))
                _reap_orphans()
        finally:
            self._end_all()
        self._pause_before_restart("Ray")

    @property
    def _poll_s(self) -> float:
        return _POLL_ONCE_STARTED_S if self._record.is_started else _POLL_S

    def _keep_controller(self, env: dict[str, str]) -> None:
        if _has_ended(self._controller):
            self._controller = None
            self._plan.serving_marker.unlink(missing_ok=True)
            self._note(False)
            self._pause_before_restart("the controller")
        elif self._controller is None:
            plan, module = self._plan, "orch.daemon.controller_main"
            self._controller = start_module(
                module, plan, log=sys.stderr, env=env, pass_fds=plan.sockets
            )

    def _note(self, is_started: bool) -> None:
        if is_started == self._record.is_started:
            return
        self._record.is_started = is_started
        self._record.save()
        if is_started:
            self._tries_left, self._delay_s = float("inf"), _FIRST_DELAY_S
            api = self._plan.controller
            log.info(f"The controller is at {api.address.url}." if api else "This node has joined.")

    def _pause_before_restart(self, what: str) -> None:
        if self._ending.wait(self._delay_s):
            return
        self._delay_s = min(2 * self._delay_s, _LONGEST_DELAY_S)
        self._tries_left -= 1
        if self._tries_left == 0:
            raise OrchError(f"Could not start {what}. The lines above say why.")
        log.warning("Starting %s again.", what)

    def _end_all(self) -> None:
        node_is_up = not _has_ended(self._node)
        ask_to_end(self._controller, _CONTROLLER_EXIT_S if node_is_up else 0)
        ask_to_end(self._node, _NODE_EXIT_S)
        kill_all(psutil.Process().children(recursive=True))
        self._node = self._controller = None
        shutil.rmtree(self._plan.folder, ignore_errors=True)
        heartbeat.clear()
        self._note(False)


def _has_ended(process: Child | None) -> bool:
    return process is not None and process.poll() is not None


def _reap_orphans() -> None:
    """Reap every child that has ended. `poll` still reports that of our own two."""
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


if __name__ == "__main__":
    try:
        Supervisor(receive_plan(UpPlan)).run()
    except OrchError:
        sys.exit(1)
