import gc
import os
from typing import Annotated

import typer

from orch.cli.output import JsonFlag, finish_with_summary
from orch.cli.values import StoreFlag

RankFromFlag = Annotated[
    str | None,
    typer.Option(
        "--rank-from",
        metavar="order|REGEX",
        help="Number the traces by name, or find each rank in its path, as in 'gpu(\\d+)'.",
    ),
]
WindowFlag = Annotated[
    int,
    typer.Option(
        "--window", metavar="N", help="Of several recordings, 1 is the oldest and -1 the newest."
    ),
]


def command(
    paths: Annotated[list[str], typer.Argument(metavar="PATH...", help="Files, folders or URLs.")],
    rank_from: RankFromFlag = None,
    window: WindowFlag = -1,
    report: Annotated[
        str | None, typer.Option("--report", metavar="FILE", help="Also write the HTML report.")
    ] = None,
    save: Annotated[bool, typer.Option("--save", help="Store the result as a session.")] = False,
    job: Annotated[
        str | None,
        typer.Option("--job", metavar="NAME", help="With --save. By default, the path's name."),
    ] = None,
    store: StoreFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Summarise traces from anywhere, a downloaded session, or py-spy and cProfile files."""
    # numpy would start a spinning thread for each core, and a process with threads cannot fork.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    # What imports make is never garbage, so the collector need not walk it, now or at exit.
    gc.disable()
    from orch.offline import analyze

    gc.freeze()
    gc.enable()
    summary = analyze(
        *paths, rank_from=rank_from, window=window, report=report, save=save, job=job, store=store
    )
    finish_with_summary(summary, as_json)
