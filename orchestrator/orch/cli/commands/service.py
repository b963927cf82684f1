"""Commands that start, stop and check the service."""

import sys
import time
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import orch
from orch.cli import values
from orch.cli.output import JsonFlag, emit, terminal
from orch.cli.values import AddressFlag, StoreFlag, switch, value
from orch.errors import InputError, require_linux

if TYPE_CHECKING:
    from orch.daemon.plan import UpPlan

_NODES_NAMED = 3


def _port(text: str) -> Any:
    return value("N", f"{text} 0 takes a free one.", min=0, max=65_535)


def up(
    host: Annotated[
        str | None, value("IP", "Where to listen. Default: 127.0.0.1. 0.0.0.0 lets nodes join.")
    ] = None,
    port: Annotated[int | None, _port("The API's port. Default: 8790.")] = None,
    ray_port: Annotated[int | None, _port("The port that nodes join. Default: 6380.")] = None,
    join: Annotated[
        str | None, value("HOST:PORT", "Join that head, and run only a worker.")
    ] = None,
    ray_address: Annotated[
        str | None, value("HOST:PORT", "Use an existing Ray cluster, from one of its nodes.")
    ] = None,
    node_name: Annotated[
        str | None, value("NAME", "This node's name. Default: the host's.")
    ] = None,
    node_ip: Annotated[str | None, value("IP", "Where other nodes reach this one.")] = None,
    no_worker: Annotated[
        bool, switch("--no-worker", "Profile nothing on this machine, and only merge.")
    ] = False,
    any_process: Annotated[
        bool, switch("--any-process", "Allow `orch profile --pid` and `--match`.")
    ] = False,
    allow_inject: Annotated[
        bool, switch("--allow-inject", "Allow `orch profile --inject`.")
    ] = False,
    watch: Annotated[bool, switch("--watch", "Watch every job that has the agent.")] = False,
    webhook: Annotated[
        str | None, value("URL", "Where to post incidents, as ORCH_WEBHOOK.")
    ] = None,
    webhook_link: Annotated[
        str | None,
        value(
            "URL", "The live page as people reach it, or `signed` for a link that anyone can open."
        ),
    ] = None,
    capture_budget: Annotated[
        str | None, value("PERCENT", "What automatic captures may cost a job. Default: 1%.")
    ] = None,
    cool_down: Annotated[
        str | None, value("TIME", "The least time between two of them. Default: 10m.")
    ] = None,
    retain: Annotated[
        str | None, value("TIME", "Delete older sessions, histories and incidents. Default: never.")
    ] = None,
    foreground: Annotated[
        bool, switch("--foreground", "Stay until SIGTERM, and log to stderr.")
    ] = False,
    store: StoreFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Start a controller with its HTTP API, or join this node to one."""
    require_linux("`orch up`")
    from orch.daemon import lifecycle
    from orch.daemon.options import UpOptions

    options = UpOptions(
        host=host,
        port=port,
        store=store,
        any_process=any_process,
        allow_inject=allow_inject,
        join=join,
        ray_address=ray_address,
        ray_port=ray_port,
        node_ip=node_ip,
        node_name=node_name,
        no_worker=no_worker,
        watch=watch,
        webhook=webhook,
        webhook_link=webhook_link,
        capture_budget=values.percent("--capture-budget", capture_budget),
        cool_down=values.seconds("--cool-down", cool_down),
        retain=values.seconds("--retain", retain),
    )
    if foreground:
        lifecycle.run_in_foreground(options, lambda plan: _announce(plan, as_json))
    else:
        _announce(lifecycle.start_in_background(options), as_json)


def _announce(plan: "UpPlan", as_json: bool) -> None:
    from orch.daemon import network
    from orch.daemon.options import token_file

    api = plan.controller.address if plan.controller else None
    node = plan.node
    facts = {
        "address": api and api.url,
        "token_file": api and token_file(api.token),
        "store": api and api.store_url,
        "join": node and network.join(*node.head),
        "ray_token_file": node and token_file(node.token),
        "node": node and node.name,
    }
    labels = (
        "API and live page",
        "Token in",
        "Store",
        "Nodes join at",
        "Ray token in",
        "This node",
    )
    shown = [(label, str(v)) for label, v in zip(labels, facts.values(), strict=True) if v]
    emit(facts, as_json, lambda: terminal().labelled(shown))
    sys.stdout.flush()


def down(as_json: JsonFlag = False) -> None:
    """End what `orch up` started on this host, and nothing else."""
    from orch.daemon import lifecycle

    stopped = lifecycle.stop()
    text = "orch is down." if stopped else "`orch up` is not running on this host."
    emit({"stopped": stopped}, as_json, text)


def ready(
    wait: Annotated[str | None, value("TIME", "Wait this long for it.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Exit with 0 if this node has joined and its worker answers the controller."""
    from orch.daemon.record import why_not_ready

    deadline_s = time.monotonic() + (values.seconds("--wait", wait) or 0)
    while (reason := why_not_ready()) and time.monotonic() < deadline_s:
        time.sleep(0.1)
    emit({"ready": reason is None, "reason": reason}, as_json, reason or "This node is ready.")
    raise typer.Exit(1 if reason else 0)


def doctor(store: StoreFlag = None, address: AddressFlag = None, as_json: JsonFlag = False) -> None:
    """Check the controller, workers, versions, store, ptrace and NVML, and say what to fix."""
    checks = orch.Client(address, store=store).doctor()
    is_ok = all(check.status != "failed" for check in checks)
    emit({"ok": is_ok, "checks": checks}, as_json, lambda: _print_checks(checks))
    raise typer.Exit(0 if is_ok else 1)


def _print_checks(checks: list["orch.Check"]) -> None:
    """Print a row for each result. Nodes with the same result share it."""
    groups = defaultdict(list)
    for check in checks:
        text = f"{check.detail}\nFix: {check.fix}" if check.fix else check.detail
        groups[check.name, check.status, text, check.node is None].append(check.node or "-")
    terminal().listing(
        ("Check", "Status", "Node", "Detail"),
        ((name, status, _some(nodes), text) for (name, status, text, _), nodes in groups.items()),
    )


def _some(nodes: list[str]) -> str:
    more = [f"and {len(nodes) - _NODES_NAMED} more"] if len(nodes) > _NODES_NAMED else []
    return "\n".join(nodes[:_NODES_NAMED] + more)


def copy_agent(folder: Annotated[Path, typer.Argument()], as_json: JsonFlag = False) -> None:
    """Copy the agent into a folder to put on a job's PYTHONPATH, as an init container does."""
    from orch.launch import agent

    try:
        agent.copy_agent(folder)
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error}. Choose another folder.") from None
    where = str(folder.absolute())
    emit({"folder": where}, as_json, f"Start the job with ORCH_JOB=NAME and PYTHONPATH={where}")
