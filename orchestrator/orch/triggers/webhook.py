"""Posts an incident to the operator's webhook. Its URL is a secret, and is never logged."""

import asyncio
import logging
import threading
from typing import NamedTuple

import msgspec

from orch.sessions.lifecycle import Clock
from orch_analysis.schema.watch import Incident
from orch_analysis.wording import ms, printable

log = logging.getLogger(__name__)

_DEADLINE_S = 10
_RETRY_AFTER_S = (2, 10, 30, 120)
_EVIDENCE_LINES = 2
# These make links and mentions in Slack.
_ESCAPES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})


class _Failure(NamedTuple):
    reason: str
    may_pass: bool = True


class Webhook:
    def __init__(self, url: str, clock: Clock) -> None:
        self.failures = 0
        self._url, self._clock = url, clock
        # httpx logs each request's URL.
        logging.getLogger("httpx").setLevel(logging.WARNING)

    def post(self, incident: Incident, link: str) -> str | None:
        """Try for some minutes at most. Return why it was not delivered, if it was not."""
        body = msgspec.json.encode({"text": text_of(incident, link), "incident": incident})
        for wait_s in (*_RETRY_AFTER_S, None):
            if (failure := asyncio.run(self._try(body))) is None:
                break
            self.failures += 1
            log.warning("incident %s: the webhook %s", incident.id, failure.reason)
            if wait_s is None or not failure.may_pass:
                return failure.reason
            self._clock.wait(threading.Event(), wait_s)
        return None

    async def _try(self, body: bytes) -> _Failure | None:
        # Imported here, since every `orch profile` with no service would wait for it.
        import httpx

        # httpx's own timeouts start again with every byte, so they would not end a slow reply.
        try:
            async with (
                asyncio.timeout(_DEADLINE_S),
                httpx.AsyncClient(timeout=None) as client,
                client.stream(
                    "POST", self._url, content=body, headers={"Content-Type": "application/json"}
                ) as reply,
            ):
                code = reply.status_code
        except (httpx.HTTPError, OSError) as error:
            return _Failure(f"could not be reached ({type(error).__name__})")
        if reply.is_success:
            return None
        return _Failure(f"answered {code}", may_pass=reply.is_server_error or code in (408, 429))


def text_of(incident: Incident, link: str) -> str:
    """Return the verdict in a few lines."""
    finding = incident.findings[0]
    saving = (
        finding.predicted_step_ms and f"Fixed, a step should take {ms(finding.predicted_step_ms)}."
    )
    lines = [
        f"{incident.job}: {incident.kind.replace('_', ' ')}. {finding.title}",
        finding.role and f"Role: {finding.role}",
        finding.location and f"Where: {finding.location}",
        *finding.evidence[:_EVIDENCE_LINES],
        saving,
        finding.advice and f"Next: {finding.advice}",
        *incident.notes,
        f"`orch show {incident.session}`",
    ]
    return "\n".join([*(printable(line).translate(_ESCAPES) for line in lines if line), link])
