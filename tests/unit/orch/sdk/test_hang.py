"""`Client.hang`, against a stand-in for the controller's HTTP API."""

import msgspec
import pytest

import orch
from orch.sdk.http import Http
from orch_storage import layout
from orch_storage.manifest import Artifact, Manifest


class Controller:
    """Runs one check for a hang, which passes through `states` as the client asks about it."""

    def __init__(self, states, has_summary):
        self.states, self.has_summary, self.posts = list(states), has_summary, []
        self.id = layout.new_session_id()

    def send(self, method, path, **options):
        if method == "POST":
            self.posts.append((path.rpartition("/")[2], options.get("params")))
        if path.endswith("/cancel"):
            self.states = ["cancelled"]
        if path.endswith("/progress") and len(self.states) > 1:
            if self.states[1] == "ctrl-c":
                del self.states[1]
                raise KeyboardInterrupt
            del self.states[0]
        if method == "POST" or path.endswith("/progress"):
            return msgspec.json.encode(orch.Progress(id=self.id, status=self.states[0]))
        manifest = Manifest(id=self.id, scope="team", job="train", created_ns=0)
        manifest.state = self.states[0]
        if manifest.is_final and self.has_summary:
            manifest.add([Artifact.of_bytes(layout.SUMMARY, b"{}")])
        return manifest.model_dump_json().encode()


@pytest.fixture
def connect(monkeypatch):
    def connect(*states, has_summary=True):
        controller = Controller(states, has_summary)
        monkeypatch.setattr(Http, "send", controller.send)
        return orch.Client("127.0.0.1"), controller

    return connect


@pytest.mark.parametrize(
    "states",
    [("queued", "running", "complete"), ("complete",), ("running", "failed")],
    ids=["queued", "over at once", "no rank could be read"],
)
def test_it_returns_the_session_once_there_is_a_summary(connect, states):
    client, controller = connect(*states)

    assert client.hang("train", patience_s=5).status == states[-1]
    assert controller.posts == [("hangs", {"wait": False, "patience_s": 5})]


@pytest.mark.parametrize("state", ["failed", "cancelled"])
def test_an_end_with_no_summary_is_an_error(connect, state):
    client, controller = connect("running", state, has_summary=False)

    with pytest.raises(orch.OrchError, match=f"Session {controller.id} {state}"):
        client.hang("train")


def test_ctrl_c_cancels_it(connect):
    client, controller = connect("running", "ctrl-c")

    with pytest.raises(KeyboardInterrupt):
        client.hang("train")
    assert [action for action, _ in controller.posts] == ["hangs", "cancel"]
