"""A webhook's receiver, and an `orch up` that posts to it."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx

from orch import InputError
from orch_storage import watching as stored
from orch_storage.store import Store
from tests.support.processes import free_port, wait_for
from tests.support.service import Up

SECRET = "T0KEN-IN-THE-URL"


class Receiver(ThreadingHTTPServer):
    """Answers with each of `statuses` in turn, and then with 200. None never answers."""

    def __init__(self, *statuses):
        self.calls, self.statuses, self._over = [], list(statuses), threading.Event()
        self.headers, self.reply = {}, b""
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                receiver.calls.append(json.loads(body))
                if (status := receiver.statuses.pop(0) if receiver.statuses else 200) is None:
                    receiver._over.wait()
                    return
                self.send_response(status)
                for name, value in receiver.headers.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(receiver.reply)

            def log_message(self, *_):
                pass

        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/hooks/{SECRET}"
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *_):
        self._over.set()
        self.shutdown()
        self.server_close()

    def about(self, job):
        return [call for call in self.calls if call["incident"]["job"] == job]


class Watching:
    def __init__(self, up, receiver):
        self.up, self.receiver, self.client = up, receiver, up.client()

    @contextlib.contextmanager
    def watch(self, job):
        """Starts watching a job by name, since `--watch` would capture other tests' jobs too."""
        self.client.watch(job.name)
        with job:
            yield job

    def announced(self, job, timeout_s=120):
        """The first incident that the webhook gets for the job."""
        return wait_for(lambda: self.receiver.about(job.name), "a webhook call", timeout_s)[0]

    def only(self, job, kind):
        """The job's one incident, which must have been announced once."""
        incidents = self.client.incidents(job.name)
        assert [one.kind for one in incidents] == [kind], incidents
        assert [c["incident"]["id"] for c in self.receiver.about(job.name)] == [incidents[0].id]
        return incidents[0]

    def wait_until_closed(self, job):
        wait_for(lambda: all(one.closed for one in self.client.incidents(job.name)), "its close")

    def wait_until_followed(self, job):
        """Until every rank's history is stored with a step in it. Ranks are found one by one."""
        store = Store(self.up.facts["store"])

        def stepped():
            return {
                rank.rank
                for folder in stored.history_folders(store, job.name)
                for kept in stored.load_histories(store, folder)
                for rank in kept.ranks
                if rank.history and rank.history.segments
            }

        wait_for(lambda: stepped() == set(job.ranks), "every rank's stored history")

    def wait_until_settled(self, job):
        """Until the job's end is stored and judged. Returns its history."""
        wait_for(lambda: f'orch_ranks{{job="{job.name}"' not in self.metrics(), "the job's end")

        def ended():
            with contextlib.suppress(InputError):
                history = self.client.history(job.name)
                return history.ending and "last seen" not in history.ending and history

        return wait_for(ended, "the job's stored end")

    def metrics(self):
        headers = {"Authorization": f"Bearer {self.up.token}"}
        url = f"{self.up.facts['address']}/metrics"
        return httpx.get(url, headers=headers, trust_env=False, timeout=60).text


@contextlib.contextmanager
def watching(folder, *flags, store=None, env=None):
    ports = ("--port", free_port(), "--ray-port", 0, "--store", store or folder / "store")
    with Receiver() as receiver:
        flags = (*ports, "--webhook", receiver.url, *flags)
        with Up(folder, *flags, env={"NO_PROXY": "127.0.0.1"} | (env or {})) as up:
            yield Watching(up.wait_until_ready(), receiver)
