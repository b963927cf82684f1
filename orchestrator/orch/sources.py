"""Opens what a user names, be it a session's id, a folder, files or a URL, in one way.

The public functions that read such sources are here too. Imports are lazy, so that analysing local
traces does not load the SDK, and showing a stored summary does not load the analysis.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from io import BytesIO
from os import PathLike, fspath
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, BinaryIO

from orch.collector import collector_paused
from orch.errors import InputError
from orch.locations import (
    InputFile,
    download_all,
    found_files,
    is_among,
    is_session_id,
    is_session_url,
)
from orch_analysis.schema import records
from orch_analysis.schema.summary import Summary
from orch_storage import layout

if TYPE_CHECKING:
    from orch.offline.traces import Analysis
    from orch.sdk.session import Session
    from orch_analysis.export.stacks import Stacks
    from orch_analysis.export.timeline import Opener
    from orch_analysis.reduce.digest import RankDigest
    from orch_analysis.schema.memory import GpuMemory

Location = str | PathLike[str]


@dataclass
class OpenedSource:
    """Files, folders or URLs. Each part is read or worked out when it is first asked for."""

    locations: list[str]
    cleanup: ExitStack
    rank_from: str | None
    window: int

    def files(self, needed: Callable[[str], bool] | None = None) -> list[InputFile]:
        """Return local files. Those whose key in a session is not `needed` may be left out."""
        return self._all_files

    @cached_property
    def analysis(self) -> "Analysis":
        """A fresh analysis of the files, even if they come with a stored summary."""
        from orch.offline.analysis import analyse_files

        return analyse_files(self.files(), self.rank_from, self.window)

    @property
    def summary(self) -> Summary:
        return self.analysis.summary

    @property
    def notes(self) -> Sequence[str]:
        """Warnings about which files were taken, and how they were repaired."""
        return self.analysis.notes

    def digests(self) -> list["RankDigest"]:
        return self.analysis.load_digests()

    def traces(self) -> dict[int, "Opener"]:
        """Return, for each rank, a function that opens its trace any number of times."""
        paths = self.analysis.traces
        if any(path.is_fifo() for path in paths.values()):
            raise InputError("A timeline reads a trace more than once, so it cannot take a pipe.")
        return {rank: partial(_open_file, path) for rank, path in paths.items()}

    @cached_property
    def _all_files(self) -> list[InputFile]:
        return self.cleanup.enter_context(found_files(self.locations))


@dataclass
class _StoredSource(OpenedSource):
    """A stored session. It gives its stored summary, and downloads only what is asked for."""

    find: Callable[[], "Session"]

    @cached_property
    def _session(self) -> "Session":
        return self.find()

    def files(self, needed: Callable[[str], bool] | None = None) -> list[InputFile]:
        from tempfile import TemporaryDirectory

        # A URL is copied as it is, so that an unfinished or damaged session can still be read.
        if self.locations:
            return super().files()
        session = self._session
        folder = Path(self.cleanup.enter_context(TemporaryDirectory(prefix="orch-")))

        def fetch(key: str) -> None:
            (folder / key).parent.mkdir(parents=True, exist_ok=True)
            (folder / key).write_bytes(session.read(key))

        if needed is None:
            session.download(folder)
            keys = [*session.files, layout.MANIFEST]
        else:
            download_all(fetch, keys := list(filter(needed, session.files)))
        return [
            InputFile(folder / key, f"{session.url}/{key}", (folder / key).stat().st_size)
            for key in keys
        ]

    @property
    def summary(self) -> Summary:
        return self._session.summary

    @property
    def notes(self) -> Sequence[str]:
        return ()

    def digests(self) -> list["RankDigest"]:
        from orch_analysis.reduce.digest import decode_digest

        keys = self._rank_keys(lambda rank: layout.DIGEST).values()
        stored = [decode_digest(data) for data in download_all(self._session.read, keys)]
        usable = [digest for digest in stored if digest is not None]
        # Digests are only a cache. Absent ones, or another version's, come from the raw files.
        return usable if stored and len(usable) == len(stored) else super().digests()

    def traces(self) -> dict[int, "Opener"]:
        # A timeline opens each trace twice in a row.
        read = lru_cache(maxsize=1)(self._session.read)

        def fetch(key: str) -> BinaryIO:
            return BytesIO(read(key))

        keys = self._rank_keys(records.trace_name)
        return {rank: partial(fetch, key) for rank, key in keys.items()}

    def _rank_keys(self, name: Callable[[int], str]) -> dict[int, str]:
        return {
            rank: key
            for key in sorted(self._session.files)
            if (rank := layout.rank_of(key)) is not None and key.endswith(f"/{name(rank)}")
        }


@contextmanager
def open_source(
    *references: "Session | Location",
    store: Location | None = None,
    address: str | None = None,
    rank_from: str | None = None,
    window: int = -1,
) -> Iterator[OpenedSource]:
    """Yield the summary, digests and files of a source. Downloads last until the block ends.

    Args:
        references: One session, as an object, id, prefix, `latest` or URL; or else any files,
            folders and URLs. A path object is never taken for an id.
        store: Where to look up an id, as for a `Client`. So is `address`.
        rank_from: How to number loose traces, as for `analyze`. So is `window`.
    """
    locations = [fspath(given) for given in references if isinstance(given, str | PathLike)]
    has_session_object = len(locations) < len(references)
    if has_session_object and len(references) > 1:
        raise InputError("Give one session, or only files.")
    only = references[0] if len(references) == 1 and isinstance(references[0], str) else ""
    with ExitStack() as cleanup:

        def find() -> "Session":
            from orch.sdk.client import Client

            if not isinstance(first := references[0], str | PathLike):
                return first
            return cleanup.enter_context(Client(address, store=store)).session(first)

        if is_session_url(only):
            yield _StoredSource(locations, cleanup, rank_from, window, find)
        elif has_session_object or is_session_id(only, takes_files=True):
            yield _StoredSource([], cleanup, rank_from, window, find)
        else:
            yield OpenedSource(locations, cleanup, rank_from, window)


def analyze(
    *paths: Location,
    rank_from: str | None = None,
    window: int = -1,
    report: Location | None = None,
    save: bool = False,
    job: str | None = None,
    store: Location | None = None,
) -> Summary:
    """Summarise traces, a session, or py-spy and cProfile files.

    Args:
        paths: Files, folders (read recursively) or fsspec URLs, or one session's id.
        rank_from: Overrides the files' own ranks. `"order"` numbers the traces by name; anything
            else is a regular expression whose one group finds the rank in a path.
        window: Which recording to take where ranks have several: 1 is the oldest, -1 the newest.
        report: Also write the HTML report to this file.
        save: Also store the traces and the result as a session.
        job: That session's job. By default, the name of the first path.
        store: Where sessions are kept. By default, as for a `Client`.

    Raises:
        InputError: Nothing usable was found, or two files claim one rank.
    """
    from orch.offline.pages import check_report_path, write_report

    if report is not None:
        check_report_path(Path(report))
    if save:
        from orch.offline.sessions import open_archive, save_session

        archive = open_archive(fspath(store) if store else None)
    with open_source(*paths, store=store, rank_from=rank_from, window=window) as source:
        analysis = source.analysis
        if save:
            save_session(archive, analysis, job or _job_name(fspath(paths[0])))
        if report is not None:
            write_report(
                Path(report),
                analysis.summary,
                analysis.figures,
                analysis.manifest,
                source.locations,
            )
        return analysis.summary


def analyze_hang(*paths: Location) -> Summary:
    """Name the ranks that the others wait for, from flight-recorder dumps or a hang session.

    Args:
        paths: Files, folders (read recursively) or fsspec URLs, or one session's id.

    Raises:
        InputError: No usable dump was found.
    """
    with open_source(*paths) as source:
        return hang_in(source)


def analyze_memory(*paths: Location) -> "GpuMemory":
    """Say what fills each rank's GPU, from torch's memory snapshots and logs that hold its error.

    Args:
        paths: Files, folders (read recursively) or fsspec URLs.

    Raises:
        InputError: No usable snapshot or error was found.
    """
    from orch.offline.memory import memory_in_files

    locations = [fspath(path) for path in paths]
    with found_files(locations) as files:
        return memory_in_files(files, set(map(Path, locations)))


def load_stacks(
    *sources: "Session | Location", ranks: str | Iterable[int] = "all", all_threads: bool = False
) -> "Stacks":
    """Load py-spy's samples, for tables of leaf frames, flame graphs and other viewers.

    Args:
        sources: One session from a `Client` or its id, or files, folders and fsspec URLs.
        ranks: Such as `"0,3,8-15"`. A process whose rank is not known goes by its pid.
        all_threads: Include a session's threads other than the one that trains.

    Raises:
        InputError: There are no samples, or none of those ranks.
    """
    with open_source(*sources) as source:
        chosen = ranks if isinstance(ranks, str) else ",".join(map(str, ranks))
        return stacks_in(source, chosen, all_threads=all_threads)


@collector_paused()
def hang_in(source: OpenedSource) -> Summary:
    from orch_analysis.hang.files import diagnose_files

    return diagnose_files([file.path for file in source.files()], set(map(Path, source.locations)))


def stacks_in(source: OpenedSource, ranks: str, *, all_threads: bool) -> "Stacks":
    from orch_analysis.export.stacks import Stacks, select_ranks
    from orch_analysis.reduce.profiles import load_profiles
    from orch_workers.options import parse_ranks

    try:
        wanted = parse_ranks(ranks)
    except ValueError as error:
        raise InputError(f"--ranks {error}.") from None

    def is_needed(key: str) -> bool:
        """Match only the chosen ranks' samples, since the traces beside them are far larger."""
        rank = layout.rank_of(key)
        is_samples = Path(key).name.startswith((records.RANK_RECORD, "stacks"))
        return is_samples and rank is not None and is_among(rank, wanted)

    warnings: list[str] = []
    files, named = [file.path for file in source.files(is_needed)], set(map(Path, source.locations))
    profiles = load_profiles(files, warnings, named=named, all_threads=all_threads)
    return Stacks(select_ranks(profiles, wanted), warnings, [])


def _job_name(location: str) -> str:
    path = PurePath(location.partition("?")[0]) if "://" in location else Path(location).resolve()
    return path.name or "traces"


def _open_file(path: Path) -> BinaryIO:
    try:
        return path.open("rb")
    except OSError as error:
        raise InputError(f"{path}: it cannot be read ({error.strerror}).") from None
