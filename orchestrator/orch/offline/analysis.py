"""Tells what kind of files a user named, and hands them to the right analysis."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from orch.offline.files import InputFile, found_files
from orch.offline.traces import Analysis, analyse_traces
from orch_analysis.stacks import loose
from orch_analysis.summary import Summary
from orch_analysis.trace.limits import NotATraceError
from orch_analysis.trace.windows import some_of

Location = str | os.PathLike[str]


def analyze(*paths: Location, rank_from: str | None = None, window: int = -1) -> Summary:
    """Summarise traces, a downloaded session, or py-spy and cProfile files.

    Args:
        paths: Files, folders (read recursively) or fsspec URLs.
        rank_from: Overrides the files' own ranks. `"order"` numbers the traces by name; anything
            else is a regular expression whose one group finds the rank in a path.
        window: Which recording to take where ranks have several: 1 is the oldest, -1 the newest.

    Raises:
        InputError: Nothing usable was found, or two files claim one rank.
    """
    with analysed(paths, rank_from, window) as analysis:
        return analysis.summary


@contextmanager
def analysed(paths: Sequence[Location], rank_from: str | None, window: int) -> Iterator[Analysis]:
    """The files that the result names exist until the block ends."""
    with found_files([os.fspath(path) for path in paths]) as files:
        yield _analyse(files, rank_from, window)


def _analyse(files: list[InputFile], rank_from: str | None, window: int) -> Analysis:
    # Looking into a pipe would use it up.
    profiles = [file for file in files if file.path.is_file() and loose.recognise(file.path)]
    traces = [file for file in files if file not in profiles]
    try:
        if traces:
            analysis = analyse_traces(traces, rank_from, window)
            if profiles:
                analysis.summary.warnings.append(
                    f"Left out {some_of([file.name for file in profiles])}: "
                    "analyze py-spy and cProfile files apart from traces."
                )
            return analysis
    except NotATraceError:
        if not profiles:
            raise
    return Analysis(loose.summarise([file.path for file in profiles]), {}, {})
