"""Commands that analyse a session or files, and print or export the result."""

import gc
import re
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import orch
from orch.cli import values
from orch.cli.attaching import AttachFlag, check_target, report_path
from orch.cli.output import (
    JsonFlag,
    VerboseFlag,
    console,
    emit,
    finish_with_summary,
    note,
    terminal,
)
from orch.cli.values import AddressFlag, ReportFlag, SessionArgument, StoreFlag, switch, value
from orch.errors import InputError
from orch_analysis.wording import byte_size, counted, number, numbered

if TYPE_CHECKING:
    from orch_analysis.export.stacks import Stacks
    from orch_analysis.schema.exports import OperatorRow

SourcesArgument = Annotated[
    list[str],
    typer.Argument(metavar="SESSION|PATH...", help="A stored session, or traces anywhere."),
]
RankFromFlag = Annotated[
    str | None,
    value(
        "order|REGEX",
        "Number the traces by name, or find each rank in its path, as in 'gpu(\\d+)'.",
        "--rank-from",
    ),
]
ModulesFlag = Annotated[bool, switch("--modules", "Also print the tree of modules.")]
WindowFlag = Annotated[
    int, value("N", "Of several recordings, 1 is the oldest and -1 the newest.", "--window")
]


def analyze(
    paths: Annotated[list[str], typer.Argument(metavar="PATH...", help="Files, folders or URLs.")],
    rank_from: RankFromFlag = None,
    window: WindowFlag = -1,
    report: ReportFlag = None,
    attach: AttachFlag = None,
    modules: ModulesFlag = False,
    save: Annotated[bool, switch("--save", "Store the result as a session.")] = False,
    job: Annotated[
        str | None, value("NAME", "With --save. By default, the path's name.", "--job")
    ] = None,
    store: StoreFlag = None,
    verbose: VerboseFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Summarise traces from anywhere, a downloaded session, or py-spy and cProfile files."""
    # Imports make no garbage, so the collector need not walk their objects, now or at exit.
    gc.disable()
    import_module("orch.offline.analysis")
    gc.freeze()
    gc.enable()
    with report_path(report, attach) as page:
        summary = orch.analyze(
            *paths, rank_from=rank_from, window=window, report=page, save=save, job=job, store=store
        )
        if attach:
            orch.attach(summary, attach, report=page)
    finish_with_summary(summary, as_json, verbose=verbose, with_modules=modules)


def show(
    session: SessionArgument = "latest",
    markdown: Annotated[bool, switch("--markdown", "As Markdown, for a ticket.")] = False,
    attach: AttachFlag = None,
    modules: ModulesFlag = False,
    store: StoreFlag = None,
    address: AddressFlag = None,
    verbose: VerboseFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Print a stored session's summary."""

    if markdown and as_json:
        raise InputError("Give --markdown or --json, not both.")
    check_target(attach)
    with orch.Client(address, store=store) as client:
        stored = client.session(session)
        summary = stored.summary
        if attach:
            orch.attach(stored, attach)
    finish_with_summary(
        summary, as_json, verbose=verbose, as_markdown=markdown, with_modules=modules
    )


def operators(
    sources: SourcesArgument,
    ranks: Annotated[str, value("LIST", "Such as 3, or 0,8-15.")] = "all",
    sort_by: Annotated[
        str | None, value("KEY", "One of torch's keys, such as cpu_time_total or count.")
    ] = None,
    limit: Annotated[int, typer.Option(min=0, help="How many rows; 0 for all.")] = 20,
    by_shape: Annotated[bool, switch("--by-shape", "A row per input shape.")] = False,
    rank_from: RankFromFlag = None,
    window: WindowFlag = -1,
    store: StoreFlag = None,
    address: AddressFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Print an operator table for one rank, or the mean across ranks."""
    from orch.offline.exports import operators_of
    from orch.sources import open_source
    from orch_analysis.export.operator_table import check_sort_key, operator_table

    if sort_by is not None:
        check_sort_key(sort_by)
    with open_source(
        *sources, store=store, address=address, rank_from=rank_from, window=window
    ) as source:
        by_rank = operators_of(source.traces(), ranks, by_shape=by_shape)
    rows = operator_table(by_rank, sort_by, limit or None)
    for warning in source.notes:
        note(warning)
    document = {"ranks": list(by_rank), "operators": rows}
    emit(document, as_json, lambda: _print_operators(rows, len(by_rank)))


def _print_operators(rows: list["OperatorRow"], rank_count: int) -> None:
    from orch.present.tables import Column, make_table

    columns: list[Column[OperatorRow]] = [
        Column("calls", lambda row: round(row.count)),
        Column("self CPU ms", lambda row: number(row.self_cpu_ms)),
        Column("CPU ms", lambda row: number(row.cpu_ms)),
        Column("self GPU ms", lambda row: number(row.self_gpu_ms)),
        Column("GPU ms", lambda row: number(row.gpu_ms)),
        Column("CPU memory", lambda row: byte_size(row.cpu_memory_bytes)),
        Column("GPU memory", lambda row: byte_size(row.gpu_memory_bytes)),
        Column("MFLOPs", lambda row: None if row.flops is None else row.flops / 1e6),
        Column("most on rank", lambda row: str(row.max_rank) if rank_count > 1 else None),
        Column("operator", lambda row: f"{row.name} {row.input_shapes or ''}".rstrip()),
    ]
    table = make_table("Operators", rows, columns)
    terminal().listing(table.headers, table.rows)


def stacks(
    sources: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[SESSION | PATH...]", help="A session (default: latest), or py-spy's files."
        ),
    ] = None,
    ranks: Annotated[str, value("LIST", "Such as 0,3,8-15.")] = "all",
    per_rank: Annotated[bool, switch("--per-rank", "A table for each rank.")] = False,
    against_peers: Annotated[
        int | None, value("RANK", "Compare this rank with the others.")
    ] = None,
    library: Annotated[
        str | None, value("NAME", "Attribute leaves to this, and not to your own code.")
    ] = None,
    by_caller: Annotated[
        bool, switch("--by-caller", "Keep identical leaves apart by their callers.")
    ] = False,
    rows: Annotated[str, value("N|all", "Rows in each table.")] = "10",
    all_threads: Annotated[
        bool, switch("--all-threads", "Not only a session's training threads.")
    ] = False,
    output: Annotated[
        Path | None,
        value(
            "FILE",
            "Write a flame graph (.svg), speedscope (.json) or collapsed stacks (.txt).",
            "--output",
            "-o",
        ),
    ] = None,
    store: StoreFlag = None,
    address: AddressFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Show where Python time went: leaf frames, a flame graph, or one rank against its peers."""
    from orch.present.terminal import print_leaves
    from orch.sources import open_source, stacks_in

    if not re.fullmatch(r"all|[1-9][0-9]{0,8}", rows):
        raise InputError(f"--rows takes a number of at least 1, or `all`, not {rows!r}.")
    sources = sources or ["latest"]
    with open_source(*sources, store=store, address=address) as source:
        found = stacks_in(source, ranks, all_threads=all_threads)
    if against_peers is not None:
        found = found.against_peers(against_peers)
    limit = None if rows == "all" else int(rows)
    report = found.report(library=library, by_caller=by_caller, per_rank=per_rank, rows=limit)
    if output is not None:
        _write_stacks(found, output, sources)
    emit(report, as_json, lambda: print_leaves(report, library, console()))
    if output is not None:
        note(f"Wrote {output}")


def _write_stacks(found: "Stacks", output: Path, sources: list[str]) -> None:
    if output.resolve() in (Path(source).resolve() for source in sources):
        raise InputError(f"{output} is one of the inputs. Give another --output.")
    formats = {".svg": found.flame_graph, ".json": found.speedscope}
    text = formats.get(output.suffix.lower(), found.collapsed)()
    try:
        output.write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"Cannot write {output}: {error.strerror}.") from None


def timeline(
    sources: SourcesArgument,
    output: Annotated[Path, value("FILE", "Gzipped if it ends in .gz.", "--output", "-o")] = Path(
        "timeline.json.gz"
    ),
    ranks: Annotated[str, value("LIST", "Such as 0,3,8-15.")] = "all",
    steps: Annotated[str, value("LIST", "As the summary has them.")] = "all",
    max_size: Annotated[
        str | None, value("SIZE", "Of the JSON before gzip, such as 200MB.")
    ] = None,
    rank_from: RankFromFlag = None,
    window: WindowFlag = -1,
    store: StoreFlag = None,
    address: AddressFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Merge ranks' traces on one clock, for Perfetto."""
    from msgspec.structs import asdict

    from orch.offline.exports import write_timeline_file
    from orch.sources import open_source

    chosen = _numbers("--ranks", ranks), _numbers("--steps", steps)
    max_bytes = values.size("--max-size", max_size)
    with open_source(
        *sources, store=store, address=address, rank_from=rank_from, window=window
    ) as source:
        result = write_timeline_file(source.traces(), source.summary, output, *chosen, max_bytes)
    result.warnings += source.notes
    for warning in result.warnings:
        note(warning)
    emit(
        {"path": str(output), **asdict(result)},
        as_json,
        f"Wrote {counted(result.slices, 'slice')} of {numbered('rank', result.ranks)} to {output}. "
        "Open it at https://ui.perfetto.dev",
    )


def _numbers(flag: str, text: str) -> list[range] | None:
    from orch_workers.options import parse_ranks

    try:
        return parse_ranks(text)
    except ValueError:
        raise InputError(f"{flag} takes `all` or a list such as 0,3,8-15, not {text!r}.") from None
