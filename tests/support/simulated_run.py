"""A run of ranks that train together, fed to the agent's own record on a simulated clock."""

import random
from collections import deque

import msgspec

from orch_agent.history.keeper import FROZEN, IN_NATIVE_CODE
from orch_agent.history.record import SAMPLE_GAP_NS, Record, is_long
from orch_analysis.history.past import Past
from orch_analysis.history.run import RunHistory
from orch_analysis.reduce.history import reduce_history
from orch_analysis.schema.history import RankHistory
from orch_analysis.verdict.account import Account

TORCH = "/env/lib/python3.11/site-packages/torch"
TICK_NS = 2 * 10**9
START_NS = 1_700_000_000 * 10**9


def at(line, *frames):
    """A stack under that line of the training loop."""
    return (("/job/train.py", "<module>", 99), ("/job/train.py", "main", line), *frames)


def own(function, line):
    return "/job/train.py", function, line


MODULE = (f"{TORCH}/nn/modules/module.py", "_call_impl", 1750)
LOADER = (f"{TORCH}/utils/data/dataloader.py", "__next__", 700)
LOAD = at(10, LOADER, own("decode", 5))
FORWARD = at(11, MODULE, own("forward", 20))
BACKWARD = at(12, (f"{TORCH}/autograd/graph.py", "_engine_run_backward", 800))
UPDATE = at(13, (f"{TORCH}/optim/sgd.py", "step", 100))
SAVE = at(15, own("dump", 30), (f"{TORCH}/serialization.py", "save", 900))
EVALUATE = at(16, own("evaluate", 40), MODULE, own("forward", 20))
EVALUATE_INLINE = at(17, MODULE, own("forward", 20))
COMPILE = at(11, own("gate", 25), (f"{TORCH}/_dynamo/convert_frame.py", "_compile", 1000))
UPLOAD = at(18, own("upload", 50))
SLOW_LAYER = at(11, MODULE, own("forward", 21), own("gate", 26))
NEW_EPOCH = at(9, (f"{TORCH}/utils/data/dataloader.py", "__iter__", 490))
ITEM = at(14, IN_NATIVE_CODE)
STOPPED = (FROZEN,)
_USUAL = ((LOAD, 0.1), (FORWARD, 0.3), (BACKWARD, 0.5), (UPDATE, 0.1))


class SimulatedRun:
    """`extra(step, rank)` returns the (stack, ms) of any work beyond the usual step.

    `memory(step, rank)` returns readings by name, and `speed(step)` stretches the usual step.
    With `queue`, steps are timed on a host that waits for its GPU once in that many.
    `on_tick`, if set, is called at each `tick_ns`, also in mid-step.
    """

    def __init__(
        self, *, ranks=2, step_ms=100, noise=0.03, seed=0, extra=None, memory=None, speed=None,
        captures=(), on_gpu=False, queue=0,
    ):  # fmt: skip
        self.step, self.now_ns = 1, START_NS
        self.step_ms, self._noise, self._random = step_ms, noise, random.Random(seed)
        self._extra, self._speed = extra or (lambda *_: []), speed or (lambda _: 1)
        self._memory, self._captures, self._on_gpu = memory or (lambda *_: {}), captures, on_gpu
        self._queue, self._queued_ms = queue, 0
        self.ends = deque(maxlen=8)
        self.records = [Record(lambda *_: 0) for _ in range(ranks)]
        self._due = [(START_NS, False)] * ranks
        self._read_ns = 0
        self.on_tick, self.tick_ns = None, START_NS

    def advance(self, steps):
        for _ in range(steps):
            self._make_step()
        return self

    def history(self, rank):
        raw = self.records[rank].to_json(int, with_stacks=True)
        limits = [
            {"kind": "node", "name": "", "limit_bytes": 10**11, "free_bytes": 5 * 10**10},
            {"kind": "gpu", "name": "", "limit_bytes": 8 * 10**10, "free_bytes": 10**10},
        ]
        data = msgspec.json.encode(
            {**raw, "time_ns": max(self.now_ns, self.tick_ns), "limits": limits}
        )
        return msgspec.json.decode(data, type=RankHistory)

    def memory(self, rank):
        values = {"host_bytes": 2e9, "gpu_bytes": 7e10 * self._on_gpu}
        values |= {"host_lead_ns": 1} if self._on_gpu and not self._queue else {}
        return {k: int(v) or None for k, v in (values | self._memory(self.step, rank)).items()}

    def digests(self):
        return {rank: reduce_history(self.history(rank)) for rank in range(len(self.records))}

    def past(self):
        return Past(RunHistory(self.digests(), {}, len(self.records)))

    def account(self):
        return Account(self.past())

    def _make_step(self):
        usual_ms = (
            self.step_ms * self._speed(self.step) * self._random.lognormvariate(0, self._noise)
        )
        extras = [self._extra(self.step, rank) for rank in range(len(self.records))]
        if self._queue:
            # The host takes a tenth of a step to queue it, and waits for them all in the last.
            self._queued_ms, usual_ms = self._queued_ms + 0.9 * usual_ms, 0.1 * usual_ms
            if self.step % self._queue == 0:
                extras = [[(ITEM, self._queued_ms), *own] for own in extras]
                self._queued_ms = 0
        longest_ms = max(sum(ms for _, ms in own) for own in extras)
        end_ns = self.now_ns + round((usual_ms + longest_ms) * 1e6)
        is_own = any(self.step in capture for capture in self._captures)
        while self.on_tick and self.tick_ns < end_ns:
            self._sample_all(extras, usual_ms, longest_ms, self.tick_ns)
            self.on_tick()
            self.tick_ns += TICK_NS
        self._sample_all(extras, usual_ms, longest_ms, end_ns)
        for record in self.records:
            record.add_step(self.step, self.now_ns, end_ns, is_own=is_own)
        self.step, self.now_ns = self.step + 1, end_ns
        self.ends.append((self.step, end_ns))
        if end_ns >= self._read_ns:
            self._read_ns = end_ns + 10**9
            for rank, record in enumerate(self.records):
                record.add_reading({"step": self.step, "time_ns": end_ns, **self.memory(rank)})

    def _sample_all(self, extras, usual_ms, longest_ms, end_ns):
        for rank, own in enumerate(extras):
            if self._due[rank][0] < end_ns:
                wait = ITEM if self._on_gpu else BACKWARD, longest_ms - sum(ms for _, ms in own)
                self._sample(rank, [*own, wait, *((s, usual_ms * f) for s, f in _USUAL)], end_ns)

    def _sample(self, rank, parts, end_ns):
        record = self.records[rank]
        while self._due[rank][0] < end_ns:
            due_ns, is_extra = self._due[rank]
            left_ms = elapsed_ms = (due_ns - self.now_ns) / 1e6
            stack = next((s for s, ms in parts if (left_ms := left_ms - ms) < 0), parts[-1][0])
            record.add_sample(due_ns, stack, is_extra=is_extra)
            is_overdue = is_long(elapsed_ms * 1e6, record.usual_ns or 10**18)
            gap_ns = (
                min(max(elapsed_ms / 16, 20) * 1e6, SAMPLE_GAP_NS) if is_overdue else SAMPLE_GAP_NS
            )
            next_ns = due_ns + round(gap_ns * self._random.uniform(0.5, 1.5))
            self._due[rank] = next_ns, gap_ns < SAMPLE_GAP_NS


def every(period, stack, ms, ranks=None):
    return lambda step, rank: [(stack, ms)] * (step % period == 0 and rank in (ranks or [rank]))


def between(first, end, stack, ms, ranks=None):
    return lambda step, rank: [(stack, ms)] * (first <= step < end and rank in (ranks or [rank]))


def together(*extras):
    return lambda step, rank: [part for extra in extras for part in extra(step, rank)]
