import logging
import time
from datetime import UTC, datetime
from email.utils import formatdate

import pytest

from orch.sessions.lifecycle import Clock
from orch.triggers import webhook
from orch_analysis.schema.findings import Finding
from orch_analysis.schema.watch import Incident
from tests.support.processes import free_port
from tests.support.watching import SECRET, Receiver

FINDING = Finding(
    cause="forward", cost_ms=20, ranks=[1], title="Slow.", location="a.py:1 in <module>"
)
INCIDENT = Incident(
    id="id",
    job="<!channel>\n&",
    kind="slowdown",
    since_step=5,
    session="session",
    findings=[FINDING],
    scope="team",
    run="run",
    opened=datetime(2026, 3, 1, tzinfo=UTC),
)


class NoWaits(Clock):
    def __init__(self):
        self.waits_s = []

    def wait(self, event, seconds):
        self.waits_s.append(seconds)
        return False


@pytest.fixture(autouse=True)
def _quick_and_secret(monkeypatch, caplog):
    # Long enough that a full collection of the test process's heap does not count as silence.
    monkeypatch.setattr(webhook, "_DEADLINE_S", 3)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    caplog.set_level(logging.INFO)
    yield
    assert not [line for line in caplog.get_records("call") if SECRET in line.getMessage()]


def post(url, clock=None, host=None):
    hook = webhook.Webhook(url, clock or NoWaits())
    hook._host = host or hook._host
    return hook.post(INCIDENT, "http://head/?a=1&b=2", lambda _: None)


def test_the_body_has_the_incident_and_text_in_which_a_name_mentions_nobody():
    with Receiver() as receiver:
        assert post(receiver.url) is None

    [call] = receiver.calls
    assert call["incident"]["findings"][0]["ranks"] == [1]
    assert call["text"].splitlines() == [
        r"&lt;!channel&gt;\n&amp;: slowdown. Slow.",
        "Where: a.py:1 in &lt;module&gt;",
        "`orch show session`",
        "http://head/?a=1&b=2",
    ]


@pytest.mark.parametrize(
    ("statuses", "calls", "failure"),
    [
        ([503, 429, None], 4, None),
        ([500] * 9, 5, "answered 500"),
        ([404], 1, "answered 404"),
        ([302], 1, "answered 302"),
    ],
)
def test_only_a_failure_that_may_pass_is_tried_again(statuses, calls, failure):
    with Receiver(*statuses) as receiver:
        note = failure and f"Nobody was told: the webhook {failure}."
        assert (post(receiver.url), len(receiver.calls)) == (note, calls)


@pytest.mark.parametrize("as_date", [False, True])
def test_a_receiver_that_asks_for_time_gets_it(as_date):
    clock = NoWaits()
    with Receiver(429) as receiver:
        receiver.headers = {
            "Retry-After": formatdate(time.time() + 77, usegmt=True) if as_date else 77
        }
        assert post(receiver.url, clock) is None

    assert clock.waits_s == [pytest.approx(77, abs=5)]


@pytest.mark.parametrize(
    ("host", "reply", "note"),
    [
        ("a.webhook.office.com", b"1", None),
        ("a.webhook.office.com", b"", "Nobody was told"),
        ("a.logic.azure.com", b"", "does not say whether it was posted"),
    ],
)
def test_an_empty_success_from_teams_is_no_delivery(host, reply, note):
    with Receiver() as receiver:
        receiver.reply = reply
        found = post(receiver.url, host=host)

    assert note in found if note else found is None
    assert ("attachments" in receiver.calls[0]) == ("azure" in host)


def test_a_dead_receiver_is_given_up():
    assert "could not be reached" in post(f"http://127.0.0.1:{free_port()}/{SECRET}")
