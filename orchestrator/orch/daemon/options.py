"""Turns the flags and secrets of `orch up` into a plan, and checks them."""

import ipaddress
import os
import re
import secrets
import socket
import ssl
from dataclasses import dataclass
from pathlib import Path

from pydantic import HttpUrl

from orch.api.tokens import Tokens
from orch.cluster.environment import RAY_TOKEN_VARIABLE, require_startable_ray
from orch.daemon import network
from orch.daemon.addresses import Address
from orch.daemon.plan import ControllerPlan, NodePlan, UpPlan
from orch.errors import InputError
from orch.settings import SIGNED, Settings, WatchOptions, load_settings
from orch_storage.store import absolute_url
from orch_workers.host.paths import state_dir

API_PORT = 8790
# Not Ray's usual port, which the job's own Ray may have.
RAY_PORT = 6380

_API_TOKEN_FILE, _RAY_TOKEN_FILE = "token", "ray-token"
_NODE_NAME = re.compile(r"\w[\w.-]{0,252}", re.ASCII)
_ALLOWING = ("any_process", "allow_inject")
_WATCHING = ("watch", "webhook", "webhook_link", "capture_budget", "cool_down", "retain")
_MAX_RETAIN_S = 100 * 365 * 86_400
_NOT_WITH = {
    "join": ("ray_address", "host", "port", "ray_port", *_ALLOWING, *_WATCHING),
    "ray_address": ("ray_port", "node_ip", "node_name", "no_worker"),
}


@dataclass(kw_only=True)
class UpOptions:
    host: str | None = None
    port: int | None = None
    store: str | None = None
    any_process: bool = False
    allow_inject: bool = False
    join: str | None = None
    ray_address: str | None = None
    ray_port: int | None = None
    node_ip: str | None = None
    node_name: str | None = None
    no_worker: bool = False
    watch: bool = False
    webhook: str | None = None
    webhook_link: str | None = None
    capture_budget: float | None = None
    """A percentage of a job's time."""
    cool_down: float | None = None
    retain: float | None = None
    """Both in seconds."""


def make_plan(options: UpOptions) -> UpPlan:
    _check(options)
    if options.ray_address is None:
        require_startable_ray()
    settings = load_settings(store=options.store, webhook=options.webhook)
    if options.join is not None:
        head = network.split("--join", options.join, RAY_PORT)
        return UpPlan(node=_node(options, head), controller=None)

    watching = _watching(options, settings.webhook)
    certificate, key = _tls_files(settings)
    port = API_PORT if options.port is None else options.port
    listener = network.listen("--host or --port", options.host or network.LOOPBACK, port)
    bound_ip, port = listener.getsockname()[:2]
    ip = options.node_ip or network.own_ip(bound_ip)
    token = api_token(settings.token)
    tokens_file = _absolute(settings.tokens_file)
    Tokens(token, tokens_file).check()
    if options.ray_address is None:
        ray_port = RAY_PORT if options.ray_port is None else options.ray_port
        with network.listen("--node-ip or --ray-port", ip, ray_port) as free:
            head = ip, free.getsockname()[1]
    else:
        head = network.split("--ray-address", options.ray_address, 6379)
    reachable_ip = ip if ipaddress.ip_address(bound_ip).is_unspecified else bound_ip
    url = f"http{'s' * bool(certificate)}://{network.join(reachable_ip, port)}"
    controller = ControllerPlan(
        listener=listener.detach(),
        address=Address(url, token, absolute_url(settings.store_url), certificate),
        tls_key=key,
        tokens_file=tokens_file,
        any_process=options.any_process,
        allow_inject=options.allow_inject,
        ray_address=network.join(*head),
        watching=watching,
    )
    node = None if options.ray_address else _node(options, head)
    return UpPlan(node=node, controller=controller)


def _tls_files(settings: Settings) -> tuple[str | None, str | None]:
    certificate, key = _absolute(settings.tls_cert), _absolute(settings.tls_key)
    try:
        if certificate or key:
            # With no password given, OpenSSL would ask for one on the terminal.
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate or "", key, "")
    except OSError as error:
        raise InputError(
            f"ORCH_TLS_CERT and ORCH_TLS_KEY cannot be used ({error.strerror}). They name a "
            "certificate and its key, as PEM files with no password."
        ) from None
    return certificate, key


def _absolute(path: str | None) -> str | None:
    return path and str(Path(path).expanduser().absolute())


def _watching(options: UpOptions, webhook: str | None) -> WatchOptions:
    if options.retain is not None and not 0 < options.retain <= _MAX_RETAIN_S:
        raise InputError("--retain must be over 0 and at most 100 years. Leave it out to keep all.")
    try:
        url = webhook and str(HttpUrl(webhook.strip()))
    except ValueError:
        # The URL is a secret, so the message does not repeat it.
        raise InputError("--webhook, or ORCH_WEBHOOK, takes an http:// or https:// URL.") from None
    found = WatchOptions(watch=options.watch, webhook=url or None, retain_s=options.retain)
    found.link = options.webhook_link
    if found.link not in (None, SIGNED) and not re.fullmatch(
        r"https?://[^\s<>#]+", found.link or ""
    ):
        raise InputError(f"--webhook-link takes the live page's URL, or the word {SIGNED}.")
    if options.capture_budget is not None:
        found.capture_share = options.capture_budget / 100
    if options.cool_down is not None:
        found.cool_down_s = options.cool_down
    return found


def _node(options: UpOptions, head: tuple[str, int]) -> NodePlan:
    is_head = options.join is None
    return NodePlan(
        is_head=is_head,
        head=head,
        ip=head[0] if is_head else options.node_ip,
        name=options.node_name or socket.gethostname(),
        has_worker=not options.no_worker,
        token=ray_token(is_head=is_head),
    )


def _check(options: UpOptions) -> None:
    given = {name for name, value in vars(options).items() if value not in (None, False)}
    for name in given & _NOT_WITH.keys():
        if clash := given.intersection(_NOT_WITH[name]):
            flags = " and ".join(f"--{flag.replace('_', '-')}" for flag in (name, min(clash)))
            raise InputError(f"{flags} do not go together. Leave one out.")
    if options.node_name is not None and not _NODE_NAME.fullmatch(options.node_name):
        raise InputError("--node-name takes letters, digits, dots and dashes, as a host name does.")
    if options.node_ip is not None:
        try:
            ipaddress.ip_address(options.node_ip)
        except ValueError:
            raise InputError(f"--node-ip takes an IP address, not {options.node_ip!r}.") from None
        network.listen("--node-ip", options.node_ip, 0).close()


def api_token(given: str | None) -> str:
    """Return the API's token: the given one, or else one that is made once and saved."""
    return _clean_token("ORCH_TOKEN", given) or _saved(_API_TOKEN_FILE) or _new(_API_TOKEN_FILE)


def ray_token(*, is_head: bool) -> str:
    """Return Ray's token. It runs any code on every node, so it owes nothing to the API's.

    A head that is given none makes one and saves it, so nodes that share its home have it.
    """
    given = _clean_token(RAY_TOKEN_VARIABLE, os.environ.get(RAY_TOKEN_VARIABLE))
    if token := given or _saved(_RAY_TOKEN_FILE):
        return token
    if is_head:
        return _new(_RAY_TOKEN_FILE)
    raise InputError(
        f"A node needs its head's secret, which is not ORCH_TOKEN. Set {RAY_TOKEN_VARIABLE} as on "
        f"the head, or to what the file {_RAY_TOKEN_FILE} in the head's state folder holds."
    )


def token_file(token: str) -> str | None:
    """Return the file in which this token is saved, if it is."""
    names = (name for name in (_API_TOKEN_FILE, _RAY_TOKEN_FILE) if _saved(name) == token)
    return next((str(state_dir() / name) for name in names), None)


def _new(name: str) -> str:
    token = secrets.token_hex(32)
    with os.fdopen(os.open(state_dir() / name, os.O_WRONLY | os.O_CREAT, 0o600), "w") as file:
        print(token, file=file)
    return token


def _saved(name: str) -> str:
    path = state_dir() / name
    return _clean_token(str(path), path.read_text(errors="replace")) if path.exists() else ""


def _clean_token(source: str, text: str | None) -> str:
    token = (text or "").strip()
    if not (token.isascii() and token.isprintable()):
        raise InputError(f"{source} may hold only printable ASCII. Try `openssl rand -hex 32`.")
    return token
