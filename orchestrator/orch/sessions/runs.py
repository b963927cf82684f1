"""Groups the processes that workers found into runs, and picks those that a session asks for."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count

from orch.errors import InputError
from orch.sessions.roles import leading_group, parts_of, roles_of
from orch_analysis.schema.roles import JobRole
from orch_analysis.schema.service import Job
from orch_analysis.wording import format_ranks, name_ranks
from orch_workers.discovery import RankProcess
from orch_workers.options import parse_ranks
from orch_workers.spec import SessionSpec

_MOST_NAMED = 20
_MOST_PROCESSES = 256


class NoSuchRun(InputError):
    """No running job has that name or that id."""


@dataclass
class Run:
    """One launch of a job: a scope, a name and a rendezvous, since its last restart."""

    id: str
    scope: str
    names: list[str]
    ranks: dict[int, RankProcess]
    world_size: int | None
    warnings: list[str] = field(default_factory=list)
    roles: list[JobRole] = field(default_factory=list)

    @cached_property
    def leaders(self) -> dict[int, RankProcess]:
        """Return the ranks of the role whose steps are the job's."""
        return {rank: one for rank, one in self.ranks.items() if not one.part or one.part.leads}

    @cached_property
    def serves(self) -> bool:
        """Return whether it updates no weights, and so may have no work to do."""
        return any(one.part and one.part.serves for one in self.ranks.values())

    @property
    def lead(self) -> RankProcess | None:
        """Return the first rank whose agent answers. Its step times stand for the run's."""
        return next((process for process in self.leaders.values() if process.agent), None)

    @property
    def awaits_agent(self) -> bool:
        return all(process.awaits_agent for process in self.ranks.values())

    @property
    def mismatch(self) -> str | None:
        """Return a sentence on the ranks whose agent is from another release, if there are any."""
        reasons = {r: one.agent_mismatch for r, one in self.ranks.items() if one.agent_mismatch}
        if not reasons:
            return None
        return (
            f"On {name_ranks(reasons)}, orch takes only stacks and metrics, because "
            f"{reasons[min(reasons)]}."
        )

    def describe(self, lost_pct: float | None = None) -> Job:
        agents = [process.agent for process in self.leaders.values() if process.agent]
        ahead = max((a for a in agents if a.boundaries), key=lambda a: a.step, default=None)
        # A server's mean step would hold its idle spells.
        step_s = ahead and (ahead.median_step_s if self.serves else ahead.step_s)
        return Job(
            name=self.names[0],
            run=self.id,
            scope=self.scope,
            aliases=self.names[1:],
            ranks=sorted(self.ranks),
            world_size=self.world_size,
            nodes=sorted({process.node for process in self.ranks.values()}),
            has_agent=any(process.has_agent for process in self.ranks.values()),
            step=ahead.step if ahead else None,
            step_ms=round(step_s * 1000, 3) if step_s else None,
            seconds_since_step=round(ahead.since_step_s or 0, 3) if ahead else None,
            lost_pct=lost_pct,
            pods=list(dict.fromkeys(process.pod for process in self.ranks.values() if process.pod)),
            roles=self.roles,
            awaits_agent=self.awaits_agent,
        )


@dataclass
class Selection:
    """The ranks of a run that a session asks for."""

    job: str
    run: Run
    ranks: dict[int, RankProcess]
    missing: list[int]
    """Asked for and part of the run, but on no node that answered."""


def by_node(ranks: dict[int, RankProcess]) -> dict[str, dict[int, RankProcess]]:
    nodes: dict[str, dict[int, RankProcess]] = {}
    for rank, process in ranks.items():
        nodes.setdefault(process.node, {})[rank] = process
    return nodes


def run_key(process: RankProcess) -> tuple[object, ...]:
    """Return what a run's processes have in common, and also share with its restarts."""
    # The actors of one Ray job may each be named after their class.
    name = "" if process.rendezvous.startswith("ray ") else process.names[0]
    return process.scope, name, process.rendezvous


def group_runs(processes: Iterable[RankProcess]) -> list[Run]:
    groups: dict[tuple[object, ...], list[RankProcess]] = defaultdict(list)
    restarts: dict[tuple[object, ...], set[int]] = defaultdict(set)
    for process in (processes := list(processes)):
        restarts[run_key(process), process.node].add(process.restart)
    for process in processes:
        # Each node counts restarts by itself, so only their order on one node means anything.
        later = sum(count > process.restart for count in restarts[run_key(process), process.node])
        groups[run_key(process), later].append(process)
    firsts = ((min(some, key=lambda p: (p.rank or 0, p.node)), some) for some in groups.values())
    keyed = (((*run_key(first), first.restart), members) for first, members in firsts)
    runs = [_run(*part) for key, members in keyed for part in _split(key, members)]
    return sorted(runs, key=lambda run: (run.names[0], run.scope, run.id))


def select(spec: SessionSpec, processes: list[RankProcess]) -> Selection:
    """Return the ranks that the spec names, or raise InputError with those that exist."""
    processes = [process for process in processes if spec.scope in (None, process.scope)]
    run = _named_processes(spec, processes) if spec.names_processes else _find(spec, processes)
    valid = range(max(run.world_size or 0, max(run.ranks) + 1))
    try:
        ranges = parse_ranks(spec.ranks) or [valid]
    except ValueError as error:
        raise InputError(f"--ranks {error}. The job has ranks {format_ranks(valid)}.") from None
    if beyond := [max(wanted.start, len(valid)) for wanted in ranges if wanted.stop > len(valid)]:
        raise InputError(f"The job has no rank {beyond[0]}: its ranks are {format_ranks(valid)}.")
    wanted = sorted({rank for some in ranges for rank in some})
    nodes = sorted({process.node for process in run.ranks.values()})
    if unknown := [node for node in spec.nodes if node not in nodes]:
        raise InputError(f"The job is not on node {unknown[0]!r}: it is on {_some(nodes)}.")
    found = {
        rank: run.ranks[rank]
        for rank in wanted
        if rank in run.ranks and (not spec.nodes or run.ranks[rank].node in spec.nodes)
    }
    if not found:
        raise InputError(
            f"None of those ranks was found. Ranks {format_ranks(run.ranks)} were, "
            f"on {_some(nodes)}."
        )
    missing = [] if spec.nodes else [rank for rank in wanted if rank not in run.ranks]
    return Selection(spec.job or run.names[0], run, found, missing)


def _split(
    key: tuple[object, ...], members: list[RankProcess]
) -> list[tuple[tuple[object, ...], list[RankProcess]]]:
    """Split a group by launcher if a rank appears twice in it, which means two similar runs."""
    counts = Counter(
        (process.group, process.rank) for process in members if process.rank is not None
    )
    if max(counts.values(), default=1) == 1:
        return [(key, members)]
    by_launcher: dict[str, list[RankProcess]] = defaultdict(list)
    for process in members:
        by_launcher[process.launcher].append(process)
    if len(by_launcher) == 1:
        return [((*key, process.node, process.pid), [process]) for process in members]
    return [part for name, some in by_launcher.items() for part in _split((*key, name), some)]


def _run(key: tuple[object, ...], members: list[RankProcess]) -> Run:
    """Number a run's processes. Those outside its leading group get labels after its ranks."""
    group = leading_group(members)
    ranks = {one.rank: one for one in members if one.rank is not None and one.group == group}
    size = max((one.world_size or 0 for one in ranks.values() or members), default=0)
    rest = [one for one in members if one.rank is None or one.group != group]
    rest.sort(
        key=lambda one: (
            one.does not in ("updates", "may_update"),
            one.node,
            one.start_ticks,
            one.pid,
        )
    )
    is_apart = bool(ranks) and any(one.group != group or one.does for one in rest)
    free = (number for number in count(size * is_apart) if number not in ranks)
    numbered = dict(zip(free, rest, strict=False))
    ordered = dict(sorted((ranks | numbered).items()))
    run = Run(
        id=hashlib.sha256(repr(key).encode()).hexdigest()[:8],
        scope=members[0].scope,
        names=list(dict.fromkeys(name for one in ordered.values() for name in one.names)),
        ranks=ordered,
        world_size=size or None,
    )
    _add_roles(run)
    run.warnings += filter(None, [run.mismatch])
    if numbered and len(members) > 1:
        legend = _some([f"{n} is pid {p.pid} on {p.node}" for n, p in numbered.items()])
        run.warnings.append(
            f"These processes show no rank, so their numbers here are only labels: {legend}."
        )
    return run


def _add_roles(run: Run) -> None:
    if not any(one.role or one.does not in (None, "other") for one in run.ranks.values()):
        return
    parts = parts_of(run.ranks)
    run.roles = roles_of(parts)
    is_plain = all(part.trains and part.leads for part in parts.values())
    for rank, process in run.ranks.items():
        process.part = None if is_plain else parts[rank]


def _find(spec: SessionSpec, processes: list[RankProcess]) -> Run:
    runs = group_runs(processes)
    named = [run for run in runs if spec.job is None or spec.job in run.names]
    if not named:
        known = sorted({run.names[0] for run in runs})
        hint = "No job is running where orch can see it."
        raise NoSuchRun(
            f"No job {spec.job or spec.run!r} was found. "
            + (f"Running jobs: {_some(known)}." if known else hint)
        )
    chosen = [run for run in named if spec.run in (None, run.id)]
    if len(chosen) == 1:
        return chosen[0]
    offer = _some([f"{r.id} ({r.scope}, ranks {format_ranks(r.ranks)})" for r in named])
    problem = f"{len(named)} runs are named {spec.job!r}" if chosen else f"No run {spec.run!r}"
    raise (InputError if chosen else NoSuchRun)(
        f"{problem}. Choose one with --scope or --run: {offer}."
    )


def _named_processes(spec: SessionSpec, processes: list[RankProcess]) -> Run:
    processes = [p for p in processes if not spec.nodes or p.node in spec.nodes]
    if absent := sorted(set(spec.pids) - {process.pid for process in processes}):
        raise InputError(f"No process {absent[0]} was found that orch may read. Check the pid.")
    if not processes:
        raise InputError(f"No command line matches {spec.match!r}. Try a shorter pattern.")
    if len(processes) > _MOST_PROCESSES or len({process.scope for process in processes}) > 1:
        raise InputError(
            f"That names {len(processes)} processes. A session takes at most {_MOST_PROCESSES}, "
            "all of one user or namespace: narrow it, or add --nodes."
        )
    return _run(tuple((p.node, p.pid, p.start_ticks) for p in processes), processes)


def _some(items: list[str]) -> str:
    more = f" and {len(items) - _MOST_NAMED} more" if len(items) > _MOST_NAMED else ""
    return ", ".join(items[:_MOST_NAMED]) + more
