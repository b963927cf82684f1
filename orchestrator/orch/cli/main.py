"""Registers the commands, and turns errors into a message and an exit status."""

import atexit
import contextlib
import gc
import json
import os
import sys
from importlib import import_module
from typing import Annotated, NoReturn

import typer

from orch.cli import output
from orch.errors import InputError, InvalidFields, OrchError

_INTERRUPTED = 130
_OBJECTS_BETWEEN_COLLECTIONS = 100_000
# Each command's function in `orch.cli.commands`, in the order in which `--help` lists them.
_COMMANDS = {
    "run": "jobs.run",
    "jobs": "jobs.jobs",
    "profile": "profile.command",
    "history": "jobs.history",
    "hang": "jobs.hang",
    "memory": "memory.memory",
    "stop": "jobs.stop",
    "cancel": "jobs.cancel",
    "schedules": "jobs.schedules",
    "watch": "watch.watch",
    "incidents": "watch.incidents",
    "demo": "demo.demo",
    "analyze": "analysis.analyze",
    "compare": "compare.compare",
    "show": "analysis.show",
    "operators": "analysis.operators",
    "stacks": "analysis.stacks",
    "timeline": "analysis.timeline",
    "sessions": "stored.sessions",
    "open": "stored.open_report",
    "link": "stored.link",
    "download": "stored.download",
    "merge": "stored.merge",
    "delete": "stored.delete",
    "prune": "stored.prune",
    "up": "service.up",
    "down": "service.down",
    "ready": "service.ready",
    "doctor": "service.doctor",
    "copy-agent": "service.copy_agent",
}
# These start no program of the user's, which would inherit `_QUICK_START`.
_QUICK = {
    *("analyze", "compare", "hang", "history", "incidents", "jobs", "memory", "merge"),
    *("operators", "profile", "sessions", "show", "stacks", "timeline"),
}
_QUICK_START = {
    # numpy would start a spinning thread for each core, and a process with threads cannot fork.
    "OPENBLAS_NUM_THREADS": "1",
    # pydantic would first read the metadata of every installed package.
    "PYDANTIC_DISABLE_PLUGINS": "1",
}
# In `orch run`, the flags after the job's first word are the job's own.
_CONTEXT_SETTINGS = {"run": {"allow_interspersed_args": False}}


def build_app(first_word: str | None = None) -> typer.Typer:
    """Return the application, with all its commands by default.

    Given the first word of a command line, it loads only what that line needs, to start quickly.
    """
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    app.callback()(_root)
    is_listing = first_word in ("", "-h", "--help", "--version")
    for name in [first_word] if first_word in _COMMANDS else _COMMANDS:
        module_name, _, function_name = _COMMANDS[name].partition(".")
        module = import_module(f"orch.cli.commands.{module_name}")
        function = getattr(module, function_name)
        register = app.command(
            name, help=function.__doc__, context_settings=_CONTEXT_SETTINGS.get(name)
        )
        if is_listing:
            register(lambda: None)
        else:
            # A module with `with_flags` generates its command's flags, which takes slow imports.
            register(module.with_flags() if hasattr(module, "with_flags") else function)
    return app


def main() -> None:
    # Imports make lasting objects, through which the collector would go again and again, and
    # once more at exit.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)
    # httpx goes without its own command line if this fails to import, and that loads three others.
    sys.modules["httpx._main"] = None  # type: ignore[assignment]
    if (first_word := next(iter(sys.argv[1:]), "")) in _QUICK:
        os.environ.update(_QUICK_START)
    try:
        build_app(first_word)(prog_name="orch")
    except InvalidFields as error:
        _fail(error.with_flags, 2)
    except OrchError as error:
        _fail(str(error), 2 if isinstance(error, InputError) else 1)
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
    except BrokenPipeError:
        # The reader has gone, as with `| head`. Python would fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        if error.filename is None:
            raise
        _fail(f"Cannot use {str(error.filename)[:200]}: {error.strerror}. Name another path.", 2)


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
