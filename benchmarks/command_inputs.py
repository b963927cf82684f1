"""Makes an input for every command, at a scale of 1 or 100. All of it is simulated."""

import math
import pickle
import random
from datetime import UTC, datetime, timedelta
from pathlib import Path

import orch
from benchmarks.traces.stored_job import store_job
from orch.sessions.publish import new_manifest
from orch_analysis.schema.watch import KeptHistories, KeptRank
from orch_storage import layout, watching
from orch_storage.archive import Archive
from orch_storage.store import Store
from tests.support import simulated_run as sim
from tests.support import snapshots
from tests.support.large_session import GPUS_PER_NODE, large_session
from tests.support.synthetic import SyntheticJob, slow

ENDED_JOB = "ended"
_SCOPE = "team"


class Inputs:
    """Files, and a store whose latest session is of the traces."""

    def __init__(self, folder: Path, scale: int) -> None:
        self.folder, self.store = folder, folder / "store"
        root = math.isqrt(scale)
        job = SyntheticJob(ranks=2 * root, steps=20 * root, host_ms={"data": slow(1, {1: 60})})
        self.traces = job.write(folder / "traces")
        self.stacks = _stacks(folder / "stacks.txt", 500 * scale)
        self.dumps = _dumps(folder / "dumps", 2 * scale)
        self.snapshots = _snapshots(folder / "snapshots", scale)
        archive = Archive(Store(str(self.store)))
        _older_sessions(archive, 10 * scale)
        self.capture = _capture(archive, 8 * scale)
        orch.Client(store=self.store).session(self.capture).merge()
        _incidents(archive.store, 10 * scale)
        _history(archive.store, 2 * scale)
        self.session = orch.analyze(self.traces, save=True, store=self.store).session.id


def _stacks(path: Path, count: int) -> Path:
    noise = random.Random(0)

    def stack() -> str:
        frames = (f"f{depth} (job/m{depth}.py:{noise.randrange(3)})" for depth in range(20))
        return f"{';'.join(frames)} {noise.randint(1, 9)}\n"

    path.write_text("".join(stack() for _ in range(count)))
    return path


def _dumps(folder: Path, ranks: int) -> Path:
    """Flight recorders of 500 collectives, the last of which rank 1 has not joined."""
    folder.mkdir()
    entries = [
        {
            "process_group": ("0", "default_pg"),
            "profiling_name": "nccl:all_reduce",
            "collective_seq_id": number,
            "is_p2p": False,
            "state": "completed" if number < 500 else "scheduled",
            "retired": number < 500,
            "time_created_ns": number,
            "input_sizes": [[1024]],
            "frames": [{"filename": "/job/train.py", "name": "step", "line": 7}],
        }
        for number in range(1, 501)
    ]
    groups = {"0": {"ranks": str(list(range(ranks)))}}
    for rank in range(ranks):
        dump = {"entries": entries[:-1] if rank == 1 else entries, "pg_config": groups}
        (folder / f"trace_{rank}").write_bytes(pickle.dumps(dump))
    return folder


def _snapshots(folder: Path, ranks: int) -> Path:
    folder.mkdir()
    kept = snapshots.one_pass(500 * snapshots.MB)
    events = [*snapshots.steps(10, kept), snapshots.error()]
    snapshot = snapshots.snapshot([*snapshots.model(snapshots.GB), *kept], events=events)
    for rank in range(ranks):
        (folder / f"rank{rank}.pickle").write_bytes(pickle.dumps(snapshot))
    return folder


def _older_sessions(archive: Archive, count: int) -> None:
    for number in range(count):
        manifest = new_manifest("analysis", None, f"job-{number % 10}")
        manifest.state = "complete"
        archive.save(manifest)


def _capture(archive: Archive, ranks: int) -> str:
    digests, nodes = large_session(ranks, culprit=1)
    by_node = (digests[first : first + GPUS_PER_NODE] for first in range(0, ranks, GPUS_PER_NODE))
    return store_job(archive, zip(by_node, nodes, strict=True)).id


def _incidents(store: Store, count: int) -> None:
    finding = orch.Finding(cause="python", cost_ms=10, ranks=[1], title="Rank 1 has slowed.")
    for number in range(count):
        opened = datetime.now(UTC) - timedelta(minutes=number + 1)
        incident = watching.StoredIncident(
            id=layout.new_session_id(opened),
            job=ENDED_JOB,
            kind="slowdown",
            since_step=300,
            findings=[finding],
            scope=_SCOPE,
            run="run",
            opened=opened,
            closed=opened,
            seen_step=400,
            first_finding=finding,
            is_announced=True,
        )
        watching.save_incident(store, incident)


def _history(store: Store, ranks: int) -> None:
    """A job that slowed on rank 1. Every other rank has the record of rank 0."""
    run = sim.SimulatedRun(extra=sim.between(1000, 2001, sim.UPLOAD, 40, [1])).advance(2000)
    records = [run.history(0), run.history(1)]
    started = datetime.fromtimestamp(sim.START_NS / 1e9, UTC)
    folder = layout.history_folder(_SCOPE, ENDED_JOB, layout.launch_name(started, "run"))
    for first in range(0, ranks, 8):
        kept = KeptHistories(
            job=ENDED_JOB,
            scope=_SCOPE,
            node=f"node-{first // 8}",
            world_size=ranks,
            started_ns=sim.START_NS,
            saved_ns=run.now_ns,
            ranks=[
                KeptRank(rank=rank, history=records[rank == 1], ending=None)
                for rank in range(first, min(first + 8, ranks))
            ],
        )
        watching.save_histories(store, layout.history_key(folder, kept.node, "worker"), kept)
