"""The routes, flags, JSON keys and SDK names that programs rely on.

`public_surface.txt` has a line for each. Add a line for anything new, and never remove one.
"""

import inspect
import json
import shutil
import sys
from pathlib import Path

import msgspec
import pytest
import typer

import orch
import orch_agent
from orch.api.app import create_app
from orch.cli.main import build_app, main

HERE = Path(__file__).parent
FIXTURE = HERE.parent / "fixtures" / "session-v1"
# Each runs without a controller. The rest print the types in `records` or a session.
COMMANDS = (
    *("show", "sessions", "link", "download", "open", "stop", "cancel latest", "stacks"),
    *("operators latest", "timeline latest", "merge", "prune --keep 0 --dry-run"),
    *("delete latest", "copy-agent agent", "down", "ready", "show nothing"),
)


def routes():
    document = create_app(None, "token").openapi()
    for path, methods in document["paths"].items():
        for method, route in methods.items():
            name = f"route {method.upper()} {path}"
            yield name
            yield from (f"{name} ?{p['name']}" for p in route.get("parameters", ()))
    for model in ("SessionSpec", "NewSchedule", "Manifest", "RankResult", "Artifact"):
        fields = document["components"]["schemas"][model]["properties"]
        yield from (f"body {model}.{field}" for field in fields)


def flags():
    for name, command in typer.main.get_command(build_app()).commands.items():
        yield f"command {name}"
        for parameter in command.params:
            if parameter.param_type_name == "option":
                value = "" if parameter.is_flag else " VALUE"
                yield from (f"flag {name} {flag}{value}" for flag in parameter.opts)


def sdk():
    owners = [("orch", orch, orch.__all__), ("orch_agent", orch_agent, orch_agent.__all__)]
    for cls in (orch.Client, orch.Session):
        owners.append((cls.__name__, cls, [name for name in dir(cls) if name[0] != "_"]))
    for label, owner, names in owners:
        for name in names:
            member = getattr(owner, name)
            is_called = inspect.isfunction(member) or member is orch.Client
            yield f"sdk {label}.{name}{bare_signature(member) if is_called else ''}"


def bare_signature(function):
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([p.replace(annotation=p.empty) for p in parameters])


def records():
    def keys(kind, within=()):
        if any(kind is outer for outer in within):
            return
        for field in getattr(kind, "fields", ()):
            yield field.encode_name
            yield from (f"{field.encode_name}.{key}" for key in keys(field.type, (*within, kind)))
        inner = [getattr(kind, name, None) for name in ("item_type", "value_type")]
        for part in filter(None, [*inner, *getattr(kind, "types", ())]):
            yield from keys(part, within)

    kinds = (getattr(orch, name) for name in orch.__all__ if name != "Finding")
    for cls in (kind for kind in kinds if hasattr(kind, "__struct_fields__")):
        yield from (f"key {cls.__name__}.{key}" for key in keys(msgspec.inspect.type_info(cls)))


def printed_keys(value):
    if isinstance(value, list):
        return {key for item in value for key in printed_keys(item)}
    if not isinstance(value, dict):
        return set()
    return {*value, *(f"{key}.{inner}" for key in value for inner in printed_keys(value[key]))}


@pytest.fixture
def printed(tmp_path, monkeypatch, capsys):
    manifest = json.loads((FIXTURE / "manifest.json").read_text())
    shutil.copytree(FIXTURE, tmp_path.joinpath("store", *map(manifest.get, ("scope", "job", "id"))))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ORCH_STORE", "store")
    monkeypatch.setenv("ORCH_STATE_DIR", str(tmp_path / "state"))
    monkeypatch.setattr("webbrowser.open", lambda url: False)
    lines = []
    for words in COMMANDS:
        monkeypatch.setattr(sys, "argv", ["orch", *words.split(), "--json"])
        with pytest.raises(SystemExit):
            main()
        document = json.loads(capsys.readouterr().out)
        keys = set(document) if "findings" in document else printed_keys(document)
        lines += [f"json `{words}` {key}" for key in keys]
    return lines


def test_nothing_public_has_changed(printed):
    found = sorted({*routes(), *flags(), *sdk(), *records(), *printed})

    assert found == (HERE / "public_surface.txt").read_text().splitlines()
