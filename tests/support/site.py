"""The live page of a controller in this process, and records to put in its store."""

import socket
import threading
from datetime import UTC, datetime

import uvicorn

from orch.api.app import create_app
from orch.sessions.publish import new_manifest, publish
from orch.settings import WatchOptions
from orch.triggers.watch import Watcher
from orch_analysis.history.run import moment
from orch_analysis.schema.findings import Finding
from orch_analysis.schema.summary import Summary
from orch_analysis.schema.watch import Ending, KeptHistories, KeptRank, Pulse
from orch_storage import layout, watching
from orch_storage.watching import StoredIncident
from tests.support.browser import live_page
from tests.support.simulated_run import START_NS

SCOPE = "team"


class Site:
    """It can be stopped, and started again at the same address with a new controller."""

    def __init__(self, browser, service):
        self._browser, self.service, self._port = browser, service, 0

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        self.controller = self.service.controller()
        self.watcher = Watcher(self.controller, WatchOptions(), "http://head")
        app = create_app(self.controller, "token", None, self.watcher)
        self._server = uvicorn.Server(uvicorn.Config(app, log_config=None))
        listener = socket.create_server(("127.0.0.1", self._port))
        self._port = listener.getsockname()[1]
        self._thread = threading.Thread(target=self._server.run, args=([listener],))
        self._thread.start()

    def stop(self):
        self._server.should_exit = True
        self._thread.join()
        self.controller.close(10)

    def open(self, view="", **options):
        return live_page(self._browser, f"http://127.0.0.1:{self._port}", "token", view, **options)


def poll_now(page):
    page.evaluate("dispatchEvent(new Event('refresh'))")


def store_session(service, job, title="It is slow.", created_ns=None):
    manifest = new_manifest("analysis", None, job, created_ns)
    finding = Finding(cause="python", cost_ms=5, ranks=[0], title=title)
    publish(service.archive, manifest, Summary(findings=[finding], step_ms=41.5))
    return manifest.id


def store_launch(service, job, run, run_id="0a1b2c3d", started_ns=START_NS, exit_code=0, late_ns=0):
    """Stores the record of a simulated run that has ended, and returns its launch's name."""
    launch = layout.launch_name(moment(started_ns), run_id)
    pulse = Pulse(time_ns=run.now_ns, step=run.step, boundaries=[])
    ending = Ending(time_ns=run.now_ns + late_ns, pulse=pulse, exit_code=exit_code)
    ranks = range(len(run.records))
    kept = KeptHistories(
        job=job,
        scope=SCOPE,
        node="node",
        world_size=len(ranks),
        started_ns=started_ns,
        saved_ns=run.now_ns,
        ranks=[KeptRank(rank=rank, history=run.history(rank), ending=ending) for rank in ranks],
    )
    key = layout.history_key(layout.history_folder(SCOPE, job, launch), "node", "worker")
    watching.save_histories(service.archive.store, key, kept)
    return launch


def store_incident(service, job, finding, **fields):
    """By default, a slowdown that is over."""
    now = datetime.now(UTC)
    usual = {"kind": "slowdown", "run": "20231114-221320-0a1b2c3d", "opened": now, "closed": now}
    fields = usual | {"scope": SCOPE} | fields
    incident = StoredIncident(
        id=layout.new_session_id(fields["opened"]),
        job=job,
        since_step=finding.since_step,
        findings=[finding],
        first_finding=finding,
        seen_step=finding.since_step or 0,
        is_announced=True,
        **fields,
    )
    watching.save_incident(service.archive.store, incident)
    return incident
