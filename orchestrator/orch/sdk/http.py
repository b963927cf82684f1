"""Requests to a controller, each with a deadline and a readable failure."""

import contextlib
import ipaddress
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import httpx
import msgspec

from orch.errors import InputError, OrchError

T = TypeVar("T")

# Long enough for an embedded Ray to start on a busy machine.
_TIMEOUT_S = 120
_CONNECT_TIMEOUT_S = 5


class Http:
    def __init__(self, url: str, token: str | None, hint: Callable[[], str] | None = None) -> None:
        """`hint` says what to do when the controller cannot be reached."""
        self._hint = hint or (lambda: "Check ORCH_ADDRESS, or start one with `orch up`.")
        token = (token or "").strip()
        if not (token.isascii() and token.isprintable()):
            raise InputError("ORCH_TOKEN holds characters that no token has. Copy it again.")
        try:
            self._url = httpx.URL(url.strip() if "://" in url else f"http://{url.strip()}")
        except httpx.InvalidURL as error:
            raise InputError(
                f"ORCH_ADDRESS is not a URL such as http://host:8790: {error}."
            ) from None
        self._client = httpx.Client(
            base_url=self._url,
            headers={"Authorization": f"Bearer {token}"} if token else {},
            timeout=httpx.Timeout(_TIMEOUT_S, connect=_CONNECT_TIMEOUT_S),
            # A proxy cannot reach our loopback, and should not see the token.
            trust_env=not _is_loopback(self._url.host),
        )

    def close(self) -> None:
        self._client.close()

    def send(self, method: str, path: str, **options: Any) -> bytes:
        with self.stream(method, path, **options) as response:
            return response.read()

    def ask(self, method: str, path: str, reply: type[T], **options: Any) -> T:
        try:
            return msgspec.json.decode(self.send(method, path, **options), type=reply)
        except msgspec.DecodeError as error:
            raise OrchError(f"{self._url} does not answer as orch does ({error}).") from None

    @contextlib.contextmanager
    def stream(self, method: str, path: str, **options: Any) -> Iterator[httpx.Response]:
        try:
            with self._client.stream(method, f"/v1{path}", **options) as response:
                if not response.is_success:
                    raise self._refusal(response)
                yield response
        except httpx.HTTPError as error:
            cause = str(error).rstrip(".") or type(error).__name__
            raise OrchError(
                f"The controller at {self._url} cannot be reached: {cause}. {self._hint()}"
            ) from None

    def _refusal(self, response: httpx.Response) -> OrchError:
        try:
            message = msgspec.json.decode(response.read(), type=dict[str, str])["error"]
        except (msgspec.DecodeError, KeyError):
            status = f"{response.status_code} {response.reason_phrase}"
            return OrchError(f"The controller at {self._url} answered {status}. See its log.")
        return (
            InputError(message) if response.status_code in (400, 404, 413) else OrchError(message)
        )


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
