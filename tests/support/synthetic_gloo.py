"""Simulates gloo ranks that each follow a short program, for cases with one right answer.

A program is a function of rank and step. It returns a list of `(phase, ms)`, `("send", peer)`,
`("recv", peer)` and `("all_reduce", members)`. As in gloo, the trace names no peer or group.
"""

import gzip
from collections import defaultdict

import msgspec

from orch_analysis.reduce.rank import reduce_trace
from orch_analysis.schema import records
from tests.support import kineto
from tests.support.kineto import START_US, event

TRANSFER_US = 500
NAMES = {
    "data": ("enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__", "user_annotation"),
    "forward": ("orch::forward", "user_annotation"),
    "backward": ("autograd::engine::evaluate_function: MmBackward0", "cpu_op"),
    "optimizer": ("Optimizer.step#SGD.step", "user_annotation"),
    "gc": ("gc", "other"),
    "compile": ("_compile.compile_inner (dynamo_timed)", "cpu_op"),
    "save": ("save_checkpoint", "user_annotation"),
}


def _rank(rank, steps, program, events):
    """Yields each meeting, its arrival time and the step, and is sent when it ended."""
    now = START_US
    for step in range(steps):
        start = now
        for what, value in program(rank, step):
            if what in ("send", "recv", "all_reduce"):
                members = {"send": (rank, value), "recv": (value, rank)}.get(what, value)
                end = yield (what == "all_reduce", tuple(members)), now, step
                thread = 101 if what == "all_reduce" else 100
                events.append(event(f"c10d::{what}", now, 10))
                events.append(
                    event(f"gloo:{what}", now + 5, end - now - 5, "user_annotation", tid=thread)
                )
                now = end
            else:
                if what in NAMES and value:
                    events.append(event(NAMES[what][0], now, value * 1000, NAMES[what][1]))
                now += value * 1000
        events.append(event(f"ProfilerStep#{step}", start, now - start, "user_annotation"))


def simulate(ranks, program, steps=8, transfer_us=lambda step: TRANSFER_US):
    """Each rank's events."""
    events = [[] for _ in range(ranks)]
    running = [_rank(rank, steps, program, events[rank]) for rank in range(ranks)]
    waiting = defaultdict(dict)
    ready = [(rank, None) for rank in range(ranks)]
    while ready:
        rank, ended = ready.pop()
        try:
            meeting, arrival, step = running[rank].send(ended)
        except StopIteration:
            continue
        waiting[meeting][rank] = arrival
        if len(waiting[meeting]) == len(meeting[1]):
            arrivals = waiting.pop(meeting)
            ready += [(member, max(arrivals.values()) + transfer_us(step)) for member in arrivals]
    assert not waiting, "the program deadlocks"
    return events


def digests(ranks, program, steps=8, groups=(), skew_us=None):
    config = [{"pg_name": str(i), "ranks": list(group)} for i, group in enumerate(groups)]
    found = []
    for rank, events in enumerate(simulate(ranks, program, steps)):
        shifted = [e | {"ts": e["ts"] + (skew_us or {}).get(rank, 0)} for e in events]
        info = {"backend": "gloo", "rank": rank, "world_size": ranks, "pg_config": config}
        found.append(
            reduce_trace(kineto.read(kineto.document(shifted, distributedInfo=info)), rank)
        )
    return found


def write_session(root, ranks, program, steps=8, cpu_ms=41, core_wait_ms=lambda rank: 0, **options):
    """Ranks' folders as a live session's. `("gc", ms)` in a program is a full collection."""
    folders = []
    for rank, events in enumerate(simulate(ranks, program, steps, **options)):
        marks = [e for e in events if e["name"].startswith("ProfilerStep")]
        times_ns = [_unix_ns(e["ts"]) for e in marks] + [
            _unix_ns(marks[-1]["ts"] + marks[-1]["dur"])
        ]
        boundaries = [
            records.Boundary(
                n, time_ns, {"0": n}, n * cpu_ms * 10**6, n * core_wait_ms(rank) * 10**6
            )
            for n, time_ns in enumerate(times_ns)
        ]
        pauses = [e for e in events if e["name"] == "gc" and e["dur"]]
        agent = records.AgentRecord(
            python_version="3.11",
            torch_version="2",
            step_source="optimizer",
            thread_id=None,
            groups={"0": list(range(ranks))},
            boundaries=boundaries,
            lead_in_step=0,
            first_step=0,
            end_step=steps,
            gc_pauses=[
                records.Pause(_unix_ns(e["ts"]), round(e["dur"] * 1000), "gen2") for e in pauses
            ],
            own_pauses=[],
        )
        record = records.RankRecord(
            rank=rank,
            world_size=ranks,
            node="host",
            pid=100,
            script=None,
            cwd=None,
            start_ns=times_ns[0],
            end_ns=times_ns[-1],
            agent=agent,
        )
        folders.append(folder := root / f"rank-{rank:05d}")
        folder.mkdir()
        (folder / records.RANK_RECORD).write_bytes(msgspec.json.encode(record))
        trace = kineto.document([e for e in events if e["name"] != "gc"], rank, ranks)
        (folder / records.trace_name(rank)).write_bytes(gzip.compress(trace))
    return folders


def _unix_ns(time_us):
    return kineto.BASE_NS + round(time_us * 1000)


def data_parallel(ranks, extra=lambda rank, step: {}):
    """A 41.5 ms step, with `extra` milliseconds by phase."""

    def program(rank, step):
        usual = dict.fromkeys(("gc", "compile", "save"), 0)
        usual |= {"python": 1, "data": 2, "forward": 10, "backward": 20, "optimizer": 8}
        work = [(phase, ms + extra(rank, step).get(phase, 0)) for phase, ms in usual.items()]
        return [*work[:-1], ("all_reduce", range(ranks)), work[-1]]

    return program


def pipeline(stages, weight=lambda rank: 1, replicas=1, microbatches=4):
    """All forward passes, then all backward passes. A stage's replicas are neighbouring ranks."""

    def program(rank, step):
        stage, before, after = rank // replicas, rank - replicas, rank + replicas
        first, last = stage == 0, stage == stages - 1
        forward = [("recv", before)] * (not first) + [("forward", 3 * weight(rank))]
        backward = [("recv", after)] * (not last) + [("backward", 6 * weight(rank))]
        forward += [("send", after)] * (not last)
        backward += [("send", before)] * (not first)
        reduce = [("all_reduce", range(stage * replicas, (stage + 1) * replicas))] * (replicas > 1)
        return [*forward * microbatches, *backward * microbatches, *reduce, ("optimizer", 1)]

    return program
