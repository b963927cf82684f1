"""The merge job: from a session's stored files to its summary, timeline and report.

Tasks gather the digests of some nodes each, one function judges them all, and the rest is made once
the verdict is out. Tasks run on an executor: Ray's under `orch up`, and threads otherwise. A small
session needs none, so a service keeps no process waiting for it.
"""

import contextlib
import functools
import logging
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from pathlib import Path
from typing import BinaryIO

import msgspec
from pydantic import ValidationError

from orch.collector import collector_paused
from orch.errors import InputError, OrchError
from orch.locations import download_all
from orch.present.figures import Figures, make_figures
from orch.present.pages import render_report
from orch.sessions.digests import load_digests, part_count
from orch.sessions.publish import publish, publish_verdict
from orch.sessions.tasks import TASK_TIMEOUT_S, RemoteExecutor, begin, result_of, run_here
from orch_analysis.export.timeline import Opener, write_timeline
from orch_analysis.hang.diagnose import diagnose, overrule
from orch_analysis.merge import merge
from orch_analysis.read.cprofile import merge_profiles
from orch_analysis.schema import records
from orch_analysis.schema.hang import WATCH_RECORD, HangCheck
from orch_analysis.schema.summary import RankStatus, Summary
from orch_storage import layout
from orch_storage.archive import Archive
from orch_storage.errors import CorruptError, NotFoundError
from orch_storage.manifest import Artifact, Manifest, NodeOutcome

log = logging.getLogger(__name__)

# Of JSON. Perfetto opens this in seconds.
_TIMELINE_BYTES = 32 << 20


def merge_session(
    archive: Archive,
    manifest: Manifest,
    tasks: Executor,
    on_verdict: Callable[[], None] = lambda: None,
) -> None:
    """Make and store the session's results, and save its manifest in a final state.

    The summary is stored first, and `on_verdict` is called once it can be read.
    """
    if manifest.kind == "hang":
        publish(archive, manifest, _summarise_hang(archive, manifest))
        return
    summary, figures = _judge(archive, manifest, tasks)
    publish_verdict(archive, manifest, summary)
    on_verdict()
    begun = {}
    if traces := list(rank_files(manifest, records.trace_name).values()):
        begun["timeline"] = begin(
            tasks, traces, store_timeline, archive, manifest.with_only(traces), summary
        )
    if profiles := list(rank_files(manifest, records.cprofile_name).values()):
        begun["merged cProfile"] = begin(
            tasks, profiles, _merge_cprofiles, archive, manifest.with_only(profiles)
        )
    for name, result in begun.items():
        try:
            manifest.add(result())
        except OrchError as error:
            summary.warnings.append(f"The session has no {name}. {error}")

    publish(archive, manifest, summary, lambda: run_here(render_report, summary, figures, manifest))


def is_judged_in_a_task(manifest: Manifest, tasks: Executor) -> bool:
    """Return whether the session's digests are too many for a service's controller to hold."""
    return isinstance(tasks, RemoteExecutor) and part_count(manifest) > 1


def _judge(archive: Archive, manifest: Manifest, tasks: Executor) -> tuple[Summary, Figures]:
    if not is_judged_in_a_task(manifest, tasks):
        return run_here(summarise, archive, manifest, tasks)
    task = tasks.submit(summarise, archive, manifest, tasks)
    # A process to gather with starts beside the judge's, and not after it.
    tasks.submit(warm_up, archive)
    return result_of(task, part_count(manifest) * TASK_TIMEOUT_S)


def merge_again(archive: Archive, manifest: Manifest, tasks: Executor) -> None:
    """Merge from the store alone, with whatever the nodes have uploaded by now."""
    nodes = {result.node for result in manifest.ranks if result.node}
    if manifest.is_final or manifest.state == "merging":
        listed = {artifact.key for artifact in manifest.artifacts}
        nodes = {node for node in nodes if layout.outcome_key(node) not in listed}
    else:
        for result in manifest.ranks:
            if result.node:
                result.reason = "the session was interrupted before its node reported"

    def stored_outcome(node: str) -> NodeOutcome | None:
        with contextlib.suppress(NotFoundError, ValidationError):
            return archive.outcome(manifest, node)
        return None

    outcomes = list(filter(None, download_all(stored_outcome, sorted(nodes))))
    add_outcomes(manifest, outcomes)
    merge_session(archive, manifest, tasks)


def add_outcomes(manifest: Manifest, outcomes: list[NodeOutcome]) -> None:
    """Put the nodes' results and files in the manifest."""
    ranks = {result.rank: result for result in manifest.ranks}
    for result in (result for outcome in outcomes for result in outcome.ranks):
        result = result.model_copy(update={"pod": ranks.get(result.rank, result).pod})
        ranks[result.rank] = result
    manifest.ranks = [ranks[rank] for rank in sorted(ranks)]
    manifest.add([artifact for outcome in outcomes for artifact in outcome.stored_artifacts])


def warm_up(archive: Archive | None = None) -> None:
    """Load the merge's code, so that a session does not wait for it.

    A task that is passed an archive has loaded its store's libraries as well.
    """
    render_report(Summary())


@collector_paused()
def summarise(
    archive: Archive, manifest: Manifest, tasks: Executor | None = None
) -> tuple[Summary, Figures]:
    """Return a profile's summary and the report's figures. It reads digests, not traces."""
    digests = load_digests(archive, manifest, tasks)
    absent: dict[int, tuple[RankStatus, str]] = {}
    for result in manifest.ranks:
        if problem := digests.problems.pop(layout.rank_folder(result.rank), None):
            absent[result.rank] = "failed", problem
        elif result.status != "ok":
            absent[result.rank] = result.status, result.reason or "no reason was recorded"
    summary = merge(digests.ranks, digests.nodes, absent)
    pods = {result.rank: result.pod for result in manifest.ranks}
    for rank in summary.ranks:
        rank.pod = pods.get(rank.rank)
        if rank.overhead:
            rank.overhead.injection_pause_ms = manifest.injection_pauses_ms.get(rank.rank)
    if check := _stored_check(archive, manifest):
        overrule(summary, check)
    left_out = [f"{folder} is left out: {why}." for folder, why in digests.problems.items()]
    summary.warnings = [*manifest.warnings, *left_out, *summary.warnings]
    try:
        return summary, make_figures(summary, digests.ranks, digests.nodes)
    # What a rank recorded is not trusted, and a chart must not cost the verdict.
    except Exception as error:
        log.debug("session %s has no figures", manifest.id, exc_info=True)
        summary.warnings.append(f"The report has no flame graph or charts: {error!r}.")
        return summary, Figures()


def store_timeline(archive: Archive, manifest: Manifest, summary: Summary) -> list[Artifact]:
    """Merge the session's traces into one timeline, if it has any, and store that."""
    if not rank_files(manifest, records.trace_name):
        return []
    with tempfile.TemporaryDirectory(prefix="orch-") as scratch:
        sources = trace_openers(archive, manifest, Path(scratch))
        path = Path(scratch) / layout.TIMELINE
        with path.open("wb") as out:
            write_timeline(sources, out, summary, max_bytes=_TIMELINE_BYTES)
        return [archive.put_file(manifest, layout.TIMELINE, path)]


def trace_openers(archive: Archive, manifest: Manifest, scratch: Path) -> dict[int, Opener]:
    """Return, for each rank, a function that fetches its trace into `scratch` and opens it."""
    return {
        rank: functools.partial(_opened, archive, manifest, trace, scratch)
        for rank, trace in rank_files(manifest, records.trace_name).items()
    }


def rank_files(manifest: Manifest, name: Callable[[int], str]) -> dict[int, Artifact]:
    """Return, for each rank that has it, the file that `name` gives for that rank."""
    by_rank = ((layout.rank_of(artifact.key), artifact) for artifact in manifest.artifacts)
    return {
        rank: artifact
        for rank, artifact in by_rank
        if rank is not None and artifact.key == f"{layout.rank_folder(rank)}/{name(rank)}"
    }


def _summarise_hang(archive: Archive, manifest: Manifest) -> Summary:
    check = _stored_check(archive, manifest)
    assert check, "a check is stored before its session is merged"
    summary = diagnose(check).summary
    summary.warnings += manifest.warnings
    return summary


def _stored_check(archive: Archive, manifest: Manifest) -> HangCheck | None:
    for artifact in manifest.artifacts:
        if artifact.key == WATCH_RECORD:
            return msgspec.json.decode(archive.read(manifest, artifact), type=HangCheck)
    return None


def _merge_cprofiles(archive: Archive, manifest: Manifest) -> list[Artifact]:
    merged = merge_profiles(archive.read(manifest, profile) for profile in manifest.artifacts)
    return [archive.put(manifest, layout.MERGED_CPROFILE, merged)]


@contextlib.contextmanager
def _opened(
    archive: Archive, manifest: Manifest, artifact: Artifact, scratch: Path
) -> Iterator[BinaryIO]:
    path = scratch / artifact.key
    if not path.exists():
        try:
            archive.fetch(manifest, artifact, path)
        except CorruptError as error:
            # The timeline leaves out a rank whose trace is bad input, and goes on.
            raise InputError(str(error)) from error
    with path.open("rb") as file:
        yield file
