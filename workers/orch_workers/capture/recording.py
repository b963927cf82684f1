"""What every capture on a node does, whether of a running job or from a job's launch."""

import contextlib
import logging
import os
import threading
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec

from orch_analysis.reduce.digest import decode_digest
from orch_analysis.reduce.metrics import Row
from orch_analysis.schema import records
from orch_analysis.schema.records import NodeRecord, RankRecord
from orch_analysis.schema.summary import RankStatus
from orch_storage import layout
from orch_storage.files import write_whole
from orch_storage.manifest import RankResult, SamplerResult
from orch_workers.capture.reducer import Reducers
from orch_workers.discovery import RankProcess
from orch_workers.samplers.agent_files import TORCH
from orch_workers.samplers.base import NotApplicable, Sampler, Site, Target, failed, skipped
from orch_workers.spec import SessionSpec

log = logging.getLogger(__name__)

_SHORTEST_UNTRACED_MS = 1000


def make_site(
    node: str,
    root: Path,
    spec: SessionSpec,
    ranks: dict[int, RankProcess],
    session_id: str | None = None,
) -> Site:
    """Return what the samplers work on, with a folder under `root` for the node and each rank."""
    site = Site(
        options=spec,
        samplers=spec.active_samplers,
        interval_s=spec.metrics_interval_s,
        folder=root / layout.node_folder(node),
        record=NodeRecord(node=node, cpu_count=os.cpu_count(), start_ns=0, end_ns=0),
        session_id=session_id,
    )
    site.folder.mkdir(exist_ok=True)
    add_ranks(site, ranks)
    return site


def add_ranks(site: Site, ranks: dict[int, RankProcess]) -> None:
    for rank, process in ranks.items():
        record = RankRecord(
            rank=rank,
            world_size=process.world_size,
            node=site.record.node,
            pid=process.pid,
            script=process.script,
            cwd=process.cwd,
            start_ns=0,
            end_ns=0,
            max_pause_s=site.options.max_pause_s,
            part=process.part,
        )
        site.targets[rank] = Target(process, site.folder.parent / layout.rank_folder(rank), record)
        site.targets[rank].folder.mkdir(exist_ok=True)


class OutsideSamplers:
    """Runs the samplers that need no agent. One that fails never stops another."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._makers = {kind.name: kind.make for kind in site.samplers if kind.make}
        self._lock = threading.Lock()
        self._stopped = False
        self._running: dict[str, Sampler] = {}
        self._results: dict[str, dict[int, SamplerResult]] = {}
        self._failures: dict[str, SamplerResult] = {}

    def start(self) -> None:
        with self._lock:
            for name in () if self._stopped else self._makers:
                with self._noting_failure(name):
                    sampler = self._makers[name](self._site)
                    sampler.start()
                    self._running[name] = sampler

    def stop(self) -> dict[int, dict[str, SamplerResult]]:
        """Stop them all, and return each rank's results. Calling it again returns the same."""
        with self._lock, ThreadPoolExecutor() as pool:
            self._stopped = True
            list(pool.map(self._stop, list(self._running)))
        started = [name for name in self._makers if name in (*self._results, *self._failures)]
        return {
            rank: {name: self._failures.get(name) or self._results[name][rank] for name in started}
            for rank in self._site.targets
        }

    def recent_points(self) -> dict[str, list[Row]]:
        running = list(self._running.items())
        return {name: rows for name, sampler in running if (rows := sampler.recent_points())}

    def _stop(self, name: str) -> None:
        with self._noting_failure(name):
            self._results[name] = self._running.pop(name).stop()

    @contextlib.contextmanager
    def _noting_failure(self, name: str) -> Iterator[None]:
        try:
            yield
        except NotApplicable as error:
            self._failures[name] = skipped(str(error) or repr(error))
        except Exception as error:
            self._failures[name] = failed(str(error) or repr(error))
            # A capture from launch has no session yet, and its stderr is the job's.
            if session_id := self._site.session_id:
                log.warning("session %s: the %s sampler failed", session_id, name, exc_info=error)


def mark_window(site: Site, start_ns: int, end_ns: int, *, by_steps: bool) -> None:
    """Set the window in each record: a rank's own steps if it recorded any, else the node's."""
    for target in site.targets.values():
        target.record.sampled_ns = start_ns
    stepped = [target for target in site.targets.values() if _take_own_steps(target)]
    if stepped:
        start_ns = min(target.record.start_ns for target in stepped)
        end_ns = max(target.record.end_ns for target in stepped)
        agent = stepped[0].record.agent
        site.record.steps = (agent.end_step or 0) - (agent.first_step or 0) if agent else None
    site.record.start_ns, site.record.end_ns = start_ns, end_ns
    if stepped:
        _prefer_untraced_steps(site.record, stepped[0].record)
    for target in site.targets.values():
        if not target.record.end_ns:
            target.record.start_ns, target.record.end_ns = start_ns, end_ns
            if not by_steps:
                _find_steps(target)


def _prefer_untraced_steps(node: NodeRecord, rank: RankRecord) -> None:
    """Have the node's metrics cover the steps before the trace, if those were sampled for long."""
    spans = records.step_spans(rank.agent.boundaries if rank.agent else [])
    untraced = rank.untraced_steps
    spans = [span for span in spans if span.step in untraced]
    if sum(span.ms for span in spans) >= _SHORTEST_UNTRACED_MS:
        node.start_ns, node.end_ns, node.steps = spans[0].start_ns, spans[-1].end_ns, len(spans)


def _take_own_steps(target: Target) -> bool:
    agent = target.record.agent
    times_ns = {boundary.step: boundary.time_ns for boundary in agent.boundaries} if agent else {}
    if agent is None or agent.first_step not in times_ns or agent.end_step not in times_ns:
        return False
    target.record.start_ns = times_ns[agent.first_step]
    target.record.end_ns = times_ns[agent.end_step]
    return True


def _find_steps(target: Target) -> None:
    """Note the whole steps that fell inside a window of time, from the agent's history."""
    record = target.record
    if record.agent is None:
        return
    inside = [
        b.step for b in record.agent.boundaries if record.start_ns <= b.time_ns <= record.end_ns
    ]
    if len(inside) >= 2:
        record.agent.lead_in_step = record.agent.first_step = inside[0]
        record.agent.end_step = inside[-1]


def rank_result(
    spec: SessionSpec, rank: int, process: RankProcess, samplers: dict[str, SamplerResult]
) -> RankResult:
    """Return a rank's status and reason, from what each sampler did on it."""
    if spec.samplers is not None:
        # A sampler that was asked for by name is not excused.
        samplers = {
            name: failed(result.reason or "") if result.status == "skipped" else result
            for name, result in samplers.items()
        }
    problems: dict[str | None, list[str]] = defaultdict(list)
    for name, result in samplers.items():
        if result.status in ("partial", "failed"):
            problems[result.reason].append(name)
    has_data = any(result.status in ("ok", "partial") for result in samplers.values())
    status: RankStatus = "failed" if not has_data else "partial" if problems else "ok"
    reason = "; ".join(f"{', '.join(names)}: {why}" for why, names in problems.items())
    return RankResult(
        rank=rank,
        node=process.node,
        pid=process.pid,
        status=status,
        reason=reason or None,
        samplers=samplers,
    )


def begin_digests(site: Site, reducers: Reducers) -> None:
    """Write each folder's record, and have the folders reduced."""
    write_whole(site.folder / records.NODE_RECORD, msgspec.json.encode(site.record))
    _write_rank_records(site)
    reducers.begin(_folders(site))


def finish_digests(site: Site, reducers: Reducers) -> None:
    """Write the ranks' records as they are now, each digest, and all the digests in one file."""
    _write_rank_records(site)
    reducers.finish()
    paths = (folder / layout.DIGEST for folder in _folders(site))
    bundle = {path.parent.name: path.read_bytes() for path in paths if path.exists()}
    write_whole(site.folder / layout.DIGEST_BUNDLE, msgspec.msgpack.encode(bundle))


def with_digest(site: Site, spec: SessionSpec, result: RankResult) -> RankResult:
    """Return the result with its trace as failed, if the digest found no usable kernel in that."""
    target = site.targets[result.rank]
    path = target.folder / layout.DIGEST
    digest = decode_digest(path.read_bytes()) if path.exists() else None
    if digest is None or not digest.lacks_kernels:
        return result
    samplers = result.samplers | {TORCH.name: failed(digest.partial_reason or "")}
    return rank_result(spec, result.rank, target.process, samplers)


def _write_rank_records(site: Site) -> None:
    for target in site.targets.values():
        write_whole(target.folder / records.RANK_RECORD, msgspec.json.encode(target.record))


def _folders(site: Site) -> list[Path]:
    return [*(target.folder for target in site.targets.values()), site.folder]
