"""Commands that start, list and act on running jobs."""

import shutil
import signal
from datetime import timedelta
from pathlib import Path
from typing import Annotated

import typer

import orch
from orch.cli import values
from orch.cli.output import (
    JsonFlag,
    VerboseFlag,
    console,
    describe,
    emit,
    finish_with_summary,
    note,
    terminal,
)
from orch.cli.values import (
    AddressFlag,
    ReportFlag,
    ScopeFlag,
    SessionArgument,
    StoreFlag,
    switch,
    value,
)
from orch.errors import InputError, require_linux
from orch_analysis.wording import format_ranks
from orch_storage import layout

_MAX_NAME = 256


def run(
    words: Annotated[list[str], typer.Argument(metavar="-- COMMAND...")],
    job: Annotated[str, value("NAME", "The job's name.", envvar="ORCH_JOB")],
    signal_dir: Annotated[
        Path | None,
        typer.Option(help="Let SIGUSR2 to a rank start and stop a trace, written to this folder."),
    ] = None,
    profile: Annotated[
        bool, switch("--profile", "Store a session of stacks and metrics from launch.")
    ] = False,
    duration: Annotated[
        str | None, value("TIME", "With --profile: stop sooner than 10m or the job's end.")
    ] = None,
    rate: Annotated[
        int | None,
        value("HZ", "With --profile: py-spy's rate.", min=1, max=1000),
    ] = None,
    store: StoreFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Start a job with the agent, and keep its record. Its output and exit status stay its own."""
    require_linux("`orch run`")
    from orch.launch.agent import job_environment
    from orch.launch.supervisor import LaunchRequest, become_supervisor

    if not job.strip() or len(job) > _MAX_NAME or job != job.encode(errors="replace").decode():
        raise InputError(
            f"--job takes a name in UTF-8 of up to {_MAX_NAME} characters, as in train."
        )
    if not profile and (duration or rate):
        raise InputError("--duration and --rate need --profile.")
    environment = job_environment(job)
    if signal_dir is not None:
        environment["ORCH_SIGNAL_DIR"] = str(signal_dir.absolute())
        # The job inherits this, so the signal kills no wrapper, and no rank that is still starting.
        signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    if not shutil.which(words[0]):
        cause = "Permission denied" if Path(words[0]).exists() else "No such file or directory"
        raise InputError(f"Cannot run {words[0]!r}: {cause}. Check the command after --.")
    request = LaunchRequest(job, _duration_s(duration) if profile else None, rate, store)
    become_supervisor(words, environment, request)


def _duration_s(text: str | None) -> float:
    from orch_workers.options import MAX_TRACED_S

    seconds = values.seconds("--duration", text)
    if seconds is not None and not 0 < seconds <= MAX_TRACED_S:
        raise InputError(f"--duration must be over 0 and at most {MAX_TRACED_S} s.")
    return seconds or MAX_TRACED_S


def jobs(scope: ScopeFlag = None, address: AddressFlag = None, as_json: JsonFlag = False) -> None:
    """List the running jobs."""
    found = [job for job in orch.Client(address).jobs() if scope in (None, job.scope)]
    none = "No job is running. Start one with `orch run --job NAME -- COMMAND`."
    emit({"jobs": found}, as_json, (lambda: _print_jobs(found)) if found else none)


def _print_jobs(found: list["orch.Job"]) -> None:
    from orch.present.roles import listed

    has_roles = any(len(job.roles) > 1 for job in found)
    terminal().listing(
        (
            "Job",
            "Run",
            "Scope",
            "Ranks",
            *["Roles"] * has_roles,
            "Agent",
            "Step",
            "Step time",
            "Lost",
            "Last step",
            "Nodes",
        ),
        (
            (
                job.name,
                job.run,
                job.scope,
                format_ranks(job.ranks)
                + (f" of {job.world_size}" if (job.world_size or 0) >= len(job.ranks) else ""),
                *["\n".join(listed([role]) for role in job.roles)] * has_roles,
                "yes" if job.has_agent else "no",
                job.step,
                None if job.step_ms is None else f"{job.step_ms:.1f} ms",
                None if job.lost_pct is None else f"{job.lost_pct:.0f}%",
                None if job.seconds_since_step is None else f"{job.seconds_since_step:.0f} s ago",
                ", ".join(job.nodes) if len(job.nodes) <= 3 else f"{len(job.nodes)} nodes",
            )
            for job in found
        ),
    )


def history(
    job: Annotated[str | None, value("NAME", "A job, as `orch jobs` lists it.")] = None,
    run: Annotated[str | None, value("ID", "One of several runs with that name.")] = None,
    scope: ScopeFlag = None,
    store: StoreFlag = None,
    address: AddressFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Show a job's whole run, with no capture: step time, memory, changes and stalls."""
    from orch.present.history import print_history

    found = orch.Client(address, store=store).history(job, run=run, scope=scope)
    emit(found, as_json, lambda: print_history(found, console()))


def hang(
    paths: Annotated[
        list[str] | None,
        typer.Argument(metavar="[PATH]...", help="Dumps or logs: files, folders or URLs."),
    ] = None,
    job: Annotated[str | None, value("NAME", "A running job, as `orch jobs` lists it.")] = None,
    run: Annotated[str | None, value("ID", "One of several runs with that name.")] = None,
    scope: ScopeFlag = None,
    patience: Annotated[
        str | None, value("TIME", "How long a stall must last. Default: by the job's pace.")
    ] = None,
    report: ReportFlag = None,
    store: StoreFlag = None,
    address: AddressFlag = None,
    verbose: VerboseFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Name the ranks that a hung job is waiting for, and the line that they are on."""
    from orch.offline.pages import check_report_path, write_page, write_report

    if report is not None:
        check_report_path(Path(report))
    if paths and not (job or run or scope or patience):
        from orch.sources import hang_in, open_source

        with open_source(*paths, store=store, address=address) as source:
            summary = hang_in(source)
        if report is not None:
            write_report(Path(report), summary, sources=paths)
        finish_with_summary(summary, as_json, verbose=verbose)
    if paths or not (job or run):
        raise InputError(
            "Give either --job NAME for a running job, or only a PATH with dumps or a log."
        )
    with orch.Client(address, store=store) as client:
        patience_s = values.seconds("--patience", patience)
        try:
            session = client.hang(job, run=run, scope=scope, patience_s=patience_s)
        except InputError as error:
            summary = _how_it_ended(client, error, job, run, scope)
            if report is not None:
                write_report(Path(report), summary)
            finish_with_summary(summary, as_json, verbose=verbose)
        summary = session.summary
        if report is not None:
            write_page(Path(report), session.read(layout.REPORT))
    finish_with_summary(summary, as_json, verbose=verbose)


def _how_it_ended(
    client: "orch.Client", error: InputError, job: str | None, run: str | None, scope: str | None
) -> "orch.Summary":
    """Return the stored verdict on a job that hung or crashed, or else raise the error."""
    try:
        past = client.history(job, run=run, scope=scope)
    except InputError:
        raise error from None
    if past.is_running:
        raise error
    if not past.findings or past.findings[0].cause not in ("hang", "crash"):
        raise InputError(f"Job {past.job!r} is not running. {past.ending}")
    return orch.Summary(findings=past.findings, warnings=[f"The job has ended. {past.ending}"])


def stop(
    session: Annotated[
        str | None, typer.Argument(metavar="SESSION", help="By default, the one that is running.")
    ] = None,
    store: StoreFlag = None,
    address: AddressFlag = None,
    verbose: VerboseFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """End a running session now, and print its summary."""
    from orch_analysis.schema.service import FINAL_STATES

    client = orch.Client(address, store=store)
    found = client.current_session() if session is None else client.session(session)
    if found.status in FINAL_STATES:
        note(f"Session {found.id} of {found.job} had already ended.")
    finish_with_summary(found.stop().summary, as_json, verbose=verbose)


def cancel(
    session: SessionArgument,
    store: StoreFlag = None,
    address: AddressFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """End a queued or running session, and drop what it recorded."""
    ended = orch.Client(address, store=store).session(session).cancel()
    emit({"session": describe(ended)}, as_json, f"Session {ended.id} is {ended.status}.")


def schedules(
    delete: Annotated[str | None, value("ID", "End this schedule. Its sessions stay.")] = None,
    address: AddressFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """List the schedules that `orch profile --every` made, or delete one."""
    client = orch.Client(address)
    if delete is not None:
        client.unschedule(delete)
        emit({"deleted": delete}, as_json, f"Schedule {delete} is deleted.")
        return
    found = client.schedules()
    none = "There are no schedules. Make one with `orch profile --every 30m`."
    emit({"schedules": found}, as_json, (lambda: _print_schedules(found)) if found else none)


def _print_schedules(found: list["orch.Schedule"]) -> None:
    terminal().listing(
        ("Schedule", "Job", "Every", "Keeps", "Next", "Last turn"),
        (
            (
                schedule.id,
                schedule.job,
                timedelta(seconds=schedule.every_s),
                schedule.keep or "all",
                f"{schedule.next_time.astimezone():%Y-%m-%d %H:%M:%S}",
                f"Skipped. {schedule.problem}" if schedule.problem else schedule.last_session,
            )
            for schedule in found
        ),
    )
