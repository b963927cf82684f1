"""A controller with no Ray: a real worker in this process, and a clock that tests move forward."""

import time
from concurrent.futures import Future

from msgspec.structs import replace

from orch.cluster.local import LocalCluster
from orch.sessions.cluster import Replies
from orch.sessions.controller import Controller
from orch.sessions.lifecycle import Clock
from orch_storage.archive import Archive
from orch_storage.store import Store

NODE = "node"


class SkippingClock(Clock):
    """Runs like the real one, but `skip` jumps ahead and ends the waits that it passes."""

    def __init__(self):
        self._skipped_s = 0

    def skip(self, seconds):
        self._skipped_s += seconds

    def time_ns(self):
        return time.time_ns() + round(self._skipped_s * 1e9)

    def monotonic_s(self):
        return time.monotonic() + self._skipped_s

    def wait(self, event, seconds):
        deadline_s = self.monotonic_s() + seconds
        while self.monotonic_s() < deadline_s and not event.wait(0.01):
            pass
        return event.is_set()


class InProcessCluster(LocalCluster):
    """One node, which answers nothing while `is_cut_off` is set."""

    is_cut_off = False

    def listen(self, node, request):
        if self.is_cut_off:
            call = Future()
            call.set_exception(LookupError(f"{node} is cut off"))
            return call
        # The worker's clock does not skip.
        return super().listen(node, replace(request, hold_s=0))

    def call_each(self, method, args_by_node, *timeout_s):
        if self.is_cut_off:
            return Replies(errors={node: f"{node} is cut off" for node in args_by_node})
        return super().call_each(method, args_by_node, *timeout_s)


class Service:
    """A store and a node, on which controllers come and go."""

    def __init__(self, folder):
        self.archive = Archive(Store(str(folder / "store")))
        self.cluster = InProcessCluster(folder / "spool", NODE)
        self.clock = SkippingClock()
        self._controllers = []

    def controller(self, lasting=True):
        made = Controller(self.archive, self.cluster, self.clock, any_process=True, lasting=lasting)
        self._controllers.append(made)
        return made

    def stored(self, session_id):
        return self.archive.find(session_id)

    def close(self):
        for controller in self._controllers:
            controller.close(10)
        if monitor := self.cluster.worker._monitor:
            monitor.close()
