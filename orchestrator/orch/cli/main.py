"""Gathers the commands, and turns errors into a message and an exit status."""

import contextlib
import json
import os
import pkgutil
import sys
from importlib import import_module
from typing import Annotated, NoReturn

import typer

from orch.cli import commands, output
from orch.errors import InputError, OrchError, public_errors

_INTERRUPTED = 130
# As `--help` lists them.
_ORDER = (
    *("run", "jobs", "profile", "hang", "stop", "cancel", "schedules", "demo"),
    *("analyze", "show", "operators", "stacks", "timeline"),
    *("sessions", "open", "link", "download", "merge", "delete", "prune"),
    *("up", "down", "ready", "doctor", "copy-agent"),
)


def build_app(only: str | None = None) -> typer.Typer:
    """With `only` the name of a command, the others are not loaded, which saves time."""
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    app.callback()(_root)
    names = [module.name.replace("_", "-") for module in pkgutil.iter_modules(commands.__path__)]
    names = [only] if only and only in names else names
    for name in sorted(names, key=lambda name: (*_ORDER, name).index(name)):
        module = import_module(f"{commands.__name__}.{name.replace('-', '_')}")
        app.command(name, context_settings=getattr(module, "SETTINGS", None))(module.command)
    return app


def main() -> None:
    try:
        with public_errors():
            build_app(only=next(iter(sys.argv[1:]), None))(prog_name="orch")
    except OrchError as error:
        _fail(str(error), 2 if isinstance(error, InputError) else 1)
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
    except BrokenPipeError:
        # As under `| head`. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"orch {version('orch-profiler')}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Find which rank of a PyTorch job is slow, why, on which line, and what a fix would save."""


def _fail(message: str, status: int) -> NoReturn:
    output.note(f"orch: {message}")
    if "--json" in sys.argv:
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps({"error": message}))
    sys.exit(status)
