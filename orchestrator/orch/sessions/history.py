"""Puts a run's histories, from its agents or the store, together into what `orch history` says."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Self

from msgspec.structs import asdict

from orch.errors import InputError
from orch.sessions.launches import StoredLaunch, endings_of, nodes_of, ranks_of, stored_launches
from orch.sessions.roles import roles_of
from orch.sessions.runs import NoSuchRun, Run, Selection
from orch_analysis.history.endings import Outcome, outcome
from orch_analysis.history.goodput import Attempt, goodput_of, startup_of
from orch_analysis.history.past import Past
from orch_analysis.history.run import RunHistory, moment
from orch_analysis.reduce.digest import HistoryDigest
from orch_analysis.reduce.history import reduce_history
from orch_analysis.schema.compare import Stretch
from orch_analysis.schema.findings import Finding
from orch_analysis.schema.history import EarlierRun, JobHistory
from orch_analysis.schema.roles import Part
from orch_analysis.schema.watch import KeptRank
from orch_analysis.verdict.account import Account
from orch_analysis.verdict.stretch import require_stretch
from orch_analysis.wording import capitalised, name_ranks
from orch_storage import watching
from orch_storage.errors import StoreError
from orch_storage.layout import Scopes, is_within
from orch_storage.store import Store
from orch_workers.discovery import RankProcess
from orch_workers.spec import SessionSpec

_EARLIER_RUNS, _LAUNCHES_READ, _LONGEST_GAP_S = 10, 100, 86_400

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
    stored: StoredLaunch | None = None
    parts: Mapping[int, Part] = field(default_factory=dict)

    @classmethod
    def running(cls, run: Run, histories: Histories) -> Self:
        nodes = {rank: process.node for rank, process in run.ranks.items()}
        parts = {rank: process.part for rank, process in run.ranks.items() if process.part}
        return cls(run.names[0], run.scope, run.id, nodes, run.world_size, histories, None, parts)

    @cached_property
    def followers(self) -> set[int]:
        """The ranks of the roles whose steps are not the job's."""
        return {rank for rank, part in self.parts.items() if not part.leads}

    def steps(self) -> RunHistory | None:
        """Return the histories of the ranks that have made steps, if any has."""
        histories = ((r, h) for r, h in self.histories.items() if r not in self.followers)
        found = {r: h for r, h in histories if isinstance(h, HistoryDigest) and h.segments}
        return RunHistory(found, self.nodes, self.world_size) if found else None

    def past(self) -> Past | None:
        steps = self.steps()
        return Past(steps, has_roles=bool(self.followers)) if steps else None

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
        folders = watching.history_folders(store, spec.job, scopes) if spec.job or spec.run else ()
        for launch in stored_launches(store, folders):
            if launch.is_named(spec.run) and (found := _stored(launch)):
                return found
        raise
    if run.awaits_agent:
        raise InputError(
            f"Job {run.names[0]!r} has no history yet. That begins once it has imported torch."
        )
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
        warnings=_warnings(max(found.world_size or 0, max(found.nodes) + 1), found),
        roles=roles_of(found.parts),
    )
    digests = [one for one in found.histories.values() if not isinstance(one, str)]
    history.startup = startup_of([one.startup for one in digests if one.startup])
    ended = _add_ending(history, found.stored) if found.stored else None
    try:
        folders = watching.history_folders(store, found.job, frozenset([found.scope]))
        launches = list(islice(stored_launches(store, folders), _LAUNCHES_READ))
    except StoreError as error:
        history.warnings.append(f"Earlier runs are not listed. {error}")
        launches = []
    latest = _attempt(digests, past, found.stored, ended)
    others = [one for one in launches if not _is_same(one, found, latest)]
    history.earlier_runs = list(map(_earlier_run, others[:_EARLIER_RUNS]))
    if latest and not any(part.serves for part in found.parts.values()):
        history.goodput = goodput_of([*_leading_to(latest, others), latest])
    _name_roles(history.findings, found)
    return history


def _name_roles(findings: list[Finding], found: FoundRun) -> None:
    others = {found.parts[rank].role for rank in found.followers}
    for finding in findings if others else ():
        if finding.ranks and finding.ranks[0] in found.parts:
            finding.role = found.parts[finding.ranks[0]].role
        elif finding.cause == "role_wait" and len(others) == 1:
            finding.role = min(others)
            finding.title = finding.title.replace("another role", f"the role {finding.role}")


def _stored(launch: StoredLaunch) -> FoundRun | None:
    if not (nodes := nodes_of(launch.files)):
        return None
    histories = {rank: _reduced(one) for rank, one in ranks_of(launch.files).items()}
    parts = {rank: one.part for rank, one in ranks_of(launch.files).items() if one.part}
    run, last = launch.name.rpartition("-")[2], launch.files[-1]
    return FoundRun(last.job, last.scope, run, nodes, last.world_size, histories, launch, parts)


def _add_ending(history: JobHistory, launch: StoredLaunch) -> Outcome | None:
    saved = moment(launch.files[-1].saved_ns)
    history.is_running = False
    history.ending = f"It was last seen at {saved:%Y-%m-%d %H:%M:%S} UTC."
    history.steps = max(history.steps, _steps(ranks_of(launch.files).values()))
    if not (endings := endings_of(launch.files)):
        return None
    ended = outcome(endings, nodes_of(launch.files))
    history.findings[:0] = ended.findings
    if any(one.was_seen for one in endings.values()):
        history.ending = ended.sentence
    return ended


def _is_same(launch: StoredLaunch, found: FoundRun, latest: Attempt | None) -> bool:
    if found.stored:
        return launch.name == found.stored.name
    return launch.alive_ns >= latest.started_ns if latest else launch.is_named(found.id)


def _attempt(
    digests: list[HistoryDigest],
    past: Past | None,
    launch: StoredLaunch | None,
    ended: Outcome | None,
) -> Attempt | None:
    starts_ns = [one.startup.started_ns for one in digests if one.startup]
    if not (launch or starts_ns):
        return None
    return Attempt(
        started_ns=launch.started_ns if launch else min(starts_ns),
        ended_ns=launch.ended_ns if launch else max(one.time_ns for one in digests),
        has_failed=ended is not None and ended.kind != "finished",
        past=past,
        resumed=next((one.resumed for one in digests if one.resumed), None),
    )


def _leading_to(latest: Attempt | None, launches: list[StoredLaunch]) -> list[Attempt]:
    """Return the launches that the latest carries on from, the oldest first.

    A job's name is often used again. So they go back to one that finished, or to a long gap.
    """
    attempts = [latest] if latest else []
    for launch in launches:
        gap_s = (attempts[-1].started_ns - launch.alive_ns) / 1e9
        if gap_s < 0:
            continue
        endings, nodes = endings_of(launch.firsts), nodes_of(launch.firsts)
        ended = outcome(endings, nodes) if endings else Outcome("unknown", "")
        if ended.kind == "finished" or gap_s > _LONGEST_GAP_S:
            break
        reduced = {rank: _reduced(one) for rank, one in ranks_of(launch.firsts[:1]).items()}
        digests = [one for one in reduced.values() if not isinstance(one, str)]
        past = FoundRun("", "", "", nodes, None, reduced).past()
        attempts += filter(None, [_attempt(digests, past, launch, ended)])
    return attempts[:0:-1]


def _reduced(rank: KeptRank) -> HistoryDigest | str:
    try:
        return reduce_history(rank.history) if rank.history else "its agent never answered"
    except InputError as error:
        return str(error)


def _earlier_run(launch: StoredLaunch) -> EarlierRun:
    return EarlierRun(
        run=launch.name,
        steps=_steps(ranks_of(launch.firsts).values()),
        started=moment(launch.started_ns),
        ended=moment(launch.ended_ns),
    )


def _steps(ranks: Iterable[KeptRank]) -> int:
    def steps(rank: KeptRank) -> int:
        pulse = end.pulse if (end := rank.ending or rank.last_seen) else None
        segments = rank.history.segments[-1:] if rank.history else []
        return max([pulse.step if pulse else 0, *(s.first_step + s.steps for s in segments)])

    return max(map(steps, ranks), default=0)


def _warnings(rank_count: int, found: FoundRun) -> list[str]:
    reasons: dict[str, list[int]] = defaultdict(list)
    for rank in (one for one in range(rank_count) if one not in found.followers):
        history = found.histories.get(rank, "it is on no node that answered")
        if isinstance(history, str):
            reasons[f"No history, because {history}."].append(rank)
        elif not history.segments:
            reasons["No step has been made yet."].append(rank)
        elif history.is_recent_only:
            reasons["ORCH_HISTORY is 0, so only recent step times are known."].append(rank)
    return [f"{capitalised(name_ranks(ranks))}: {text}" for text, ranks in reasons.items()]
