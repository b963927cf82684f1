"""Posts an incident to the operator's webhook. Its URL is a secret, and is never logged."""

import asyncio
import contextlib
import html
import logging
import ssl
import threading
from collections.abc import AsyncIterator, Callable
from email.utils import parsedate_to_datetime
from functools import cached_property
from typing import NamedTuple
from urllib.parse import urlsplit

import msgspec

from orch.sessions.lifecycle import Clock
from orch_analysis.schema.watch import Incident
from orch_analysis.wording import ms, printable

log = logging.getLogger(__name__)

_DEADLINE_S = 10
_RETRY_AFTER_S = (2, 10, 30, 120)
_LONGEST_WAIT_S = 900
_TEAMS_CONNECTORS = (".webhook.office.com", "outlook.office.com")
_TEAMS_WORKFLOWS = (".logic.azure.com", ".powerplatform.com")
_EVIDENCE_LINES = 2
# These make links and mentions in Slack.
_ESCAPES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})


class _Failure(NamedTuple):
    reason: str
    may_pass: bool = True
    wait_s: float = 0
    """For how long the receiver has asked to be left alone."""


class Webhook:
    def __init__(self, url: str, clock: Clock) -> None:
        self.failures = 0
        self._url, self._clock = url, clock
        self._host = urlsplit(url).hostname or ""
        # httpx logs each request's URL.
        logging.getLogger("httpx").setLevel(logging.WARNING)

    def post(self, incident: Incident, link: str, mark: Callable[[bool], None]) -> str | None:
        """Try for some minutes at most. Return a note, unless it is known to have been delivered.

        `mark` is called with True just before the message leaves, and with False if that failed.
        """
        text, is_workflow = text_of(incident, link), self._host.endswith(_TEAMS_WORKFLOWS)
        body = msgspec.json.encode(
            {"text": text, "incident": incident} | (_card(text) if is_workflow else {})
        )
        for wait_s in (*_RETRY_AFTER_S, None):
            if (failure := asyncio.run(self._try(body, mark))) is None:
                break
            mark(False)
            self.failures += 1
            log.warning("incident %s: the webhook %s", incident.id, failure.reason)
            if wait_s is None or not failure.may_pass:
                return f"Nobody was told: the webhook {failure.reason}."
            self._clock.wait(threading.Event(), max(wait_s, min(failure.wait_s, _LONGEST_WAIT_S)))
        return (
            "Teams accepted the message, and does not say whether it was posted."
            if is_workflow
            else None
        )

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        """One for all calls, since each holds a megabyte of certificates for good."""
        import httpx

        return httpx.create_ssl_context()

    async def _try(self, body: bytes, mark: Callable[[bool], None]) -> _Failure | None:
        # Imported here, since every `orch profile` with no service would wait for it.
        import httpx

        async def once_connected() -> AsyncIterator[bytes]:
            mark(True)
            yield body

        headers = {"Content-Type": "application/json", "Content-Length": str(len(body))}
        # httpx's own timeouts start again with every byte, so they would not end a slow reply.
        try:
            async with (
                asyncio.timeout(_DEADLINE_S),
                httpx.AsyncClient(timeout=None, verify=self._tls) as client,
                client.stream(
                    "POST", self._url, content=once_connected(), headers=headers
                ) as reply,
            ):
                code = reply.status_code
                # A connector of Teams answers 200 to everything, and counts what it has posted.
                is_connector = reply.is_success and self._host.endswith(_TEAMS_CONNECTORS)
                if is_connector and not (await anext(reply.aiter_bytes(), b"")).strip().isdigit():
                    return _Failure("is a Teams connector that posted nothing")
        except (httpx.HTTPError, OSError) as error:
            return _Failure(f"could not be reached ({type(error).__name__})")
        if reply.is_success:
            return None
        may_pass = reply.is_server_error or code in (408, 429)
        return _Failure(
            f"answered {code}", may_pass, self._wait_s(reply.headers.get("Retry-After", ""))
        )

    def _wait_s(self, retry_after: str) -> float:
        """Read a number of seconds, or a date."""
        with contextlib.suppress(ValueError):
            if retry_after.isdigit():
                return int(retry_after)
            return parsedate_to_datetime(retry_after).timestamp() - self._clock.time_ns() / 1e9
        return 0


def _card(text: str) -> dict[str, object]:
    """Return what a workflow of Teams posts. A text run is never taken for markup."""
    runs = [[{"type": "TextRun", "text": html.unescape(line)}] for line in text.splitlines()]
    body = [{"type": "RichTextBlock", "inlines": one} for one in runs]
    content = {"type": "AdaptiveCard", "version": "1.2", "body": body}
    attachment = {"contentType": "application/vnd.microsoft.card.adaptive", "content": content}
    return {"type": "message", "attachments": [attachment]}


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
    return "\n".join(
        [*(printable(line).translate(_ESCAPES) for line in lines if line), link]
    ).rstrip()
