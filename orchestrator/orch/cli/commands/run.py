import os
import signal
from pathlib import Path
from typing import Annotated

import typer

from orch.cli.output import JsonFlag
from orch.errors import InputError

# Flags after the command's first word are the command's own.
SETTINGS = {"allow_interspersed_args": False}


def command(
    words: Annotated[list[str], typer.Argument(metavar="-- COMMAND...")],
    job: Annotated[str, typer.Option(envvar="ORCH_JOB", metavar="NAME", help="The job's name.")],
    signal_dir: Annotated[
        Path | None,
        typer.Option(help="Let SIGUSR2 to a rank start and stop a trace, written to this folder."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Start a job with the agent. Its output and exit status are the job's own."""
    from orch.launch import job_environment

    if not job.strip():
        raise InputError("--job needs a name, such as --job train.")
    environment = job_environment(job)
    if signal_dir is not None:
        environment["ORCH_SIGNAL_DIR"] = str(signal_dir.absolute())
    # Python ignores these, and the job would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(words[0], words, environment)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise InputError(f"Cannot run {words[0]!r}: {cause}. Check the command after --.") from None
