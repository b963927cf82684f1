"""Puts a run's histories, from its agents or the store, together into what `orch history` says."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from msgspec.structs import asdict

from orch.errors import InputError
from orch.sessions.runs import NoSuchRun, Run, Selection
from orch_analysis.history.endings import outcome
from orch_analysis.history.past import Past
from orch_analysis.history.run import RunHistory, moment
from orch_analysis.reduce.digest import HistoryDigest
from orch_analysis.reduce.history import reduce_history
from orch_analysis.schema.compare import Stretch
from orch_analysis.schema.history import EarlierRun, JobHistory
from orch_analysis.schema.watch import Ending, KeptHistories, KeptRank
from orch_analysis.verdict.account import Account
from orch_analysis.verdict.stretch import require_stretch
from orch_analysis.wording import capitalised, name_ranks
from orch_storage import layout, watching
from orch_storage.errors import StoreError
from orch_storage.layout import Scopes, is_within
from orch_storage.store import Store
from orch_workers.discovery import RankProcess
from orch_workers.spec import SessionSpec

_EARLIER_RUNS = 10

Histories = Mapping[int, HistoryDigest | str]
"""Each rank's history, or the reason why it has none."""


@dataclass
class FoundRun:
    """A run's histories, from its agents or from the store."""

    job: str
    scope: str
    id: str
    nodes: dict[int, str]
    world_size: int | None
    histories: Histories
    folder: str | None = None
    files: Sequence[KeptHistories] = ()
    """These two are for one that came from the store."""

    @classmethod
    def running(cls, run: Run, histories: Histories) -> Self:
        nodes = {rank: process.node for rank, process in run.ranks.items()}
        return cls(run.names[0], run.scope, run.id, nodes, run.world_size, histories)

    @property
    def endings(self) -> dict[int, Ending]:
        return {one.rank: one.ending for kept in self.files for one in kept.ranks if one.ending}

    def steps(self) -> RunHistory | None:
        """Return the histories of the ranks that have made steps, if any has."""
        histories = self.histories.items()
        found = {r: h for r, h in histories if isinstance(h, HistoryDigest) and h.segments}
        return RunHistory(found, self.nodes, self.world_size) if found else None

    def past(self) -> Past | None:
        steps = self.steps()
        return Past(steps) if steps else None

    def stretch(self, steps: range) -> Stretch:
        return require_stretch(self.steps(), steps, self.world_size)


def find_run(
    store: Store,
    spec: SessionSpec,
    select: Callable[[SessionSpec], Selection],
    read: Callable[[dict[int, RankProcess]], Histories],
    scopes: Scopes = None,
) -> FoundRun:
    """Return the run that a spec names, or if that is not running, the last that is stored."""
    try:
        run = select(spec).run
    except NoSuchRun:
        if spec.scope is not None:
            scopes = frozenset([spec.scope] if is_within(spec.scope, scopes) else [])
        for folder in (
            watching.history_folders(store, spec.job, scopes) if spec.job or spec.run else ()
        ):
            if layout.is_launch(folder, spec.run) and (found := _stored(store, folder)):
                return found
        raise
    if not any(process.has_agent for process in run.ranks.values()):
        raise InputError(
            run.mismatch
            or f"Job {run.names[0]!r} has no agent, so it keeps no history. Start it with "
            "`orch run`, or give it one with `orch profile --inject`."
        )
    return FoundRun.running(run, read(run.ranks))


def job_history(store: Store, found: FoundRun) -> JobHistory:
    past = found.past()
    history = JobHistory(
        **(asdict(past.history()) if past else {}),
        job=found.job,
        run=found.id,
        ranks=list(past.run.ranks) if past else [],
        world_size=found.world_size,
        findings=Account(past).findings() if past else [],
        warnings=_warnings(max(found.world_size or 0, max(found.nodes) + 1), found.histories),
    )
    if found.files:
        _add_ending(history, found)
    try:
        folders = watching.history_folders(store, found.job, frozenset([found.scope]))
        own = found.folder or next((f for f in folders if layout.is_launch(f, found.id)), None)
        others = [folder for folder in folders if folder != own][:_EARLIER_RUNS]
        history.earlier_runs = [one for folder in others if (one := _earlier_run(store, folder))]
    except StoreError as error:
        history.warnings.append(f"Earlier runs are not listed. {error}")
    return history


def _stored(store: Store, folder: str) -> FoundRun | None:
    files = watching.load_histories(store, folder)
    if not (nodes := {rank.rank: kept.node for kept in files for rank in kept.ranks}):
        return None
    histories = {rank.rank: _reduced(rank) for kept in files for rank in kept.ranks}
    run, last = layout.launch_of(folder).rpartition("-")[2], files[-1]
    return FoundRun(last.job, last.scope, run, nodes, last.world_size, histories, folder, files)


def _add_ending(history: JobHistory, found: FoundRun) -> None:
    ranks = [rank for kept in found.files for rank in kept.ranks]
    saved = moment(found.files[-1].saved_ns)
    history.is_running, history.ending = (
        False,
        f"It was last seen at {saved:%Y-%m-%d %H:%M:%S} UTC.",
    )
    if endings := found.endings:
        ended = outcome(endings, found.nodes)
        history.ending, history.findings[:0] = ended.sentence, ended.findings
        history.steps = max(history.steps, _steps(ranks))


def _reduced(rank: KeptRank) -> HistoryDigest | str:
    try:
        return reduce_history(rank.history) if rank.history else "its agent never answered"
    except InputError as error:
        return str(error)


def _earlier_run(store: Store, folder: str) -> EarlierRun | None:
    """Describe a launch from one node's file, so that a large job costs no more than a small."""
    for kept in watching.load_histories(store, folder, limit=1):
        ends_ns = [rank.ending.time_ns for rank in kept.ranks if rank.ending]
        return EarlierRun(
            run=layout.launch_of(folder),
            steps=_steps(kept.ranks),
            started=moment(kept.started_ns),
            ended=moment(max(ends_ns, default=kept.saved_ns)),
        )
    return None


def _steps(ranks: Iterable[KeptRank]) -> int:
    def steps(rank: KeptRank) -> int:
        pulse = rank.ending.pulse if rank.ending else None
        segments = rank.history.segments[-1:] if rank.history else []
        return max([pulse.step if pulse else 0, *(s.first_step + s.steps for s in segments)])

    return max(map(steps, ranks), default=0)


def _warnings(rank_count: int, histories: Histories) -> list[str]:
    reasons: dict[str, list[int]] = defaultdict(list)
    for rank in range(rank_count):
        history = histories.get(rank, "it is on no node that answered")
        if isinstance(history, str):
            reasons[f"No history, because {history}."].append(rank)
        elif not history.segments:
            reasons["No step has been made yet."].append(rank)
        elif history.is_recent_only:
            reasons["ORCH_HISTORY is 0, so only recent step times are known."].append(rank)
    return [f"{capitalised(name_ranks(ranks))}: {text}" for text, ranks in reasons.items()]
