"""Opens the two sides of a comparison, and writes its report."""

import re
from collections.abc import Iterable
from contextlib import ExitStack
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from orch.errors import InputError
from orch.locations import is_session_id
from orch.offline.pages import check_report_path, write_page
from orch.sources import Location, open_source
from orch_analysis.compare import verdict
from orch_analysis.compare.runs import ComparedRun, history_of, world_size_of
from orch_analysis.schema.compare import Comparison
from orch_analysis.verdict.stretch import require_stretch

# The SDK is imported only where a side needs it, since it takes longer than comparing small traces.
if TYPE_CHECKING:
    from orch.sdk.session import Session

Reference: TypeAlias = "Session | Location"

_MAX_RUNS = 50
_STRETCH = re.compile(r"(.+)@([0-9]{1,12})?-([0-9]{1,12})?", re.DOTALL)


def compare(
    base: "Reference | Iterable[Reference]",
    candidate: "Reference | Iterable[Reference]",
    *,
    max_regression_pct: float | None = None,
    report: Location | None = None,
    store: Location | None = None,
    address: str | None = None,
) -> Comparison:
    """Say whether the candidate's steps are slower or faster than the base's, and what changed.

    Args:
        base: A session or its id, a folder or URL of traces, or steps of a job's or a session's
            history, as in `"train@1000-2000"`. Several runs make the answer surer.
        candidate: The same.
        max_regression_pct: Sets `gate`: `failed` if it is slower by more, `passed` if it is not,
            and `undecided` if the noise allows both.
        report: Also write an HTML report to this file.
        store: Where to look up ids and jobs, as for a `Client`. So is `address`.

    Raises:
        InputError: A side was not found, or has no steps.
    """
    if max_regression_pct is not None and not max_regression_pct >= 0:
        raise InputError("The largest regression to allow must be 0% or more.")
    if report is not None:
        check_report_path(Path(report))
    with ExitStack() as cleanup:
        sides = [
            [open_run(reference, cleanup, store, address) for reference in _listed(side)]
            for side in (base, candidate)
        ]
        comparison, explanation = verdict.compare(sides[0], sides[1], max_regression_pct)
    if report is not None:
        from orch.present.comparison import render_comparison

        write_page(Path(report), render_comparison(comparison, explanation, sides[0], sides[1]))
    return comparison


def open_run(
    reference: Reference, cleanup: ExitStack, store: Location | None, address: str | None
) -> ComparedRun:
    name = fspath(reference) if isinstance(reference, str | PathLike) else reference.id
    stretch = isinstance(reference, str) and not Path(name).exists() and _STRETCH.fullmatch(name)
    if not stretch:
        source = cleanup.enter_context(open_source(reference, store=store, address=address))
        return ComparedRun(name, source.digests(), source.traces())
    whose, steps = stretch[1], range(int(stretch[2] or 0), int(stretch[3] or 10**12) + 1)
    if not (is_session_id(whose, takes_files=True) or "/" in whose):
        from orch.sdk.client import Client

        client = cleanup.enter_context(Client(address, store=store))
        return ComparedRun(name, stretch=client._stretch(whose, steps))
    digests = cleanup.enter_context(open_source(whose, store=store, address=address)).digests()
    return ComparedRun(
        name, stretch=require_stretch(history_of(digests), steps, world_size_of(digests))
    )


def _listed(side: "Reference | Iterable[Reference]") -> list[Reference]:
    references = list(side) if isinstance(side, Iterable) and not isinstance(side, str) else [side]
    if not 1 <= len(references) <= _MAX_RUNS:
        raise InputError(f"A side takes from 1 to {_MAX_RUNS} runs.")
    if len(set(references)) < len(references):
        raise InputError("A side names one run twice, which would make it look surer. Drop one.")
    return references
