"""`orch memory`."""

from pathlib import Path
from typing import Annotated

import typer

import orch
from orch.cli.output import JsonFlag, emit, terminal
from orch.cli.values import AddressFlag, ReportFlag, ScopeFlag, StoreFlag, value
from orch.errors import InputError

_RANKS_SHOWN, _LINES_SHOWN = 8, 6


def memory(
    paths: Annotated[
        list[str] | None,
        typer.Argument(metavar="[PATH]...", help="Snapshots and logs: files, folders or URLs."),
    ] = None,
    job: Annotated[str | None, value("NAME", "A job that is running, or that has died.")] = None,
    run: Annotated[str | None, value("ID", "One of several runs with that name.")] = None,
    scope: ScopeFlag = None,
    report: ReportFlag = None,
    store: StoreFlag = None,
    address: AddressFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Show what fills each rank's GPU, or did when it ran out, and what each fix would free."""
    from orch.offline.pages import check_report_path, write_report
    from orch_analysis.schema.summary import Summary

    if bool(paths) == bool(job or run) or (paths and scope):
        raise InputError("Give either --job NAME, or only a PATH with snapshots or a log.")
    if report is not None:
        check_report_path(Path(report))
    if paths:
        found = orch.analyze_memory(*paths)
    else:
        found = orch.Client(address, store=store).memory(job, run=run, scope=scope)
    if report is not None:
        summary = Summary(findings=found.findings, warnings=found.warnings, memory=found)
        write_report(Path(report), summary, sources=paths or ())
    emit(found, as_json, lambda: _print(found))


def _print(found: "orch.GpuMemory") -> None:
    from orch.present import memory, verdict
    from orch.present.terminal import print_findings, print_notes
    from orch_analysis.schema.summary import Summary

    screen = terminal()
    print_findings(screen, Summary(findings=found.findings))
    if not found.findings:
        screen.paragraph(verdict.memory_headline(found), "bold")
    for table in memory.parts(found, _RANKS_SHOWN), memory.lines(found, _LINES_SHOWN):
        if table.rows:
            screen.table(table)
    print_notes(screen, "Warnings", found.warnings, "yellow")
    print_notes(screen, "Snapshots, for pytorch.org/memory_viz", found.snapshots)
