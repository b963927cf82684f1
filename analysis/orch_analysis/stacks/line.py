"""Names the line on which slow ranks spend more time than their healthy peers."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from math import sqrt
from statistics import fmean, median
from typing import NamedTuple

from msgspec import Struct

from orch_analysis.schema.stacks import (
    MAX_STEPS_KEPT_APART,
    Frame,
    Role,
    Stack,
    StackDigest,
    Weights,
)
from orch_analysis.stacks.code import UserCode, activity_of, loader_is_idle
from orch_analysis.stacks.functions import added, stack_of, weights_of

# Fewer samples than this can land on any line by chance.
MIN_SAMPLES = 3
MIN_STANDARD_ERRORS = 2
LIBRARY_CODE = Frame("", "")


class Line(Struct, frozen=True, kw_only=True):
    """The line of the user's own code on which a rank spends more time than it should."""

    location: str
    role: Role
    share: float
    """This function's share of all the excess time that was sampled, from 0 to 1."""
    excess_ms: float | None
    """The excess per step, added over loader workers. None where steps are not known."""
    samples: int
    """How many samples the excess rests on."""
    leaf: str
    """The innermost frame under that line, which may be a library's."""


class Pick(NamedTuple):
    """A rank's samples in some of its steps, or in all of them."""

    digest: StackDigest
    steps: Collection[int] | None = None


class _Selected(NamedTuple):
    weights: Weights
    length: float
    """What the weights are divided by to compare ranks: steps, or else sampled seconds."""


def name_line(
    culprits: Sequence[Pick],
    peers: Sequence[Pick] = (),
    *,
    labels: Collection[str] | None = None,
    activity_name: str | None = None,
    loading: bool = False,
    waited_ms: float = 0,
    lost_ms: float = 0,
) -> Line | None:
    """Return the user's line with the most excess over the peers, or with no peers the most time.

    `labels` chooses samples by when they fell, which is uncertain by a sampling period at each
    edge. `activity_name` chooses them by their frames, which is exact. `loading` searches the
    loader workers, and then the training thread's calls to its loader. `waited_ms` is how much
    longer than their peers the culprits wait for collectives in a step, and `lost_ms` how much
    longer the trace says that the activity takes.
    """
    if loading:
        return (
            _compare(culprits, peers, "loader", None, None)
            or _compare(culprits, peers, "rank", None, "data_loading", lost_ms=lost_ms)
            or _compare(culprits, peers, "rank", labels, "python")
        )
    return _compare(culprits, peers, "rank", labels, activity_name, waited_ms, lost_ms)


def _compare(
    culprits: Sequence[Pick],
    peers: Sequence[Pick],
    role: Role,
    labels: Collection[str] | None,
    activity_name: str | None,
    waited_ms: float = 0,
    lost_ms: float = 0,
) -> Line | None:
    digests = [pick.digest for pick in (*culprits, *peers)]
    by_step = all(digest.steps for digest in digests)
    slow, healthy = (
        [s for pick in picks if (s := _select(pick, role, labels, activity_name, by_step)).length]
        for picks in (culprits, peers)
    )
    code = UserCode(stack_of(digest, frames) for digest in digests for frames in digest.stacks)
    excess = _excess(slow, healthy, code)
    if by_step and waited_ms > 0 and (call := _backward_call(slow, code)):
        excess[call] -= waited_ms * 1e6
    by_function: dict[Frame, float] = defaultdict(float)
    for line, time_ns in excess.items():
        by_function[line._replace(line=None)] += time_ns
    if not by_function:
        return None
    rate_per_ns = culprits[0].digest.rate_hz / 1e9
    errors = _sampling_errors(slow, healthy, code, rate_per_ns)
    # Rank by standard errors, not by time: noise on a busy line can exceed a short line's excess.
    clear = [
        f for f, time_ns in by_function.items() if time_ns >= MIN_STANDARD_ERRORS * errors[f] > 0
    ]
    samples_per_ns = sum(s.length for s in slow) * rate_per_ns
    if clear:
        function = max(clear, key=lambda f: by_function[f] / errors[f])
        excess_ns = by_function[function]
    elif by_step and (only := _by_elimination(slow, code, lost_ms * 1e6, samples_per_ns)):
        function, excess_ns = only
        by_function = {function: excess_ns, LIBRARY_CODE: lost_ms * 1e6 - excess_ns}
    else:
        return None
    samples = excess_ns * samples_per_ns
    if function == LIBRARY_CODE or samples < MIN_SAMPLES:
        return None
    lines = [line for line in excess if line._replace(line=None) == function]
    line = max(lines, key=excess.__getitem__)
    return Line(
        location=line.location.replace(line.file_name, line.file, 1),
        role=role,
        share=excess_ns / sum(time_ns for time_ns in by_function.values() if time_ns > 0),
        excess_ms=excess_ns / 1e6 if by_step else None,
        samples=round(samples),
        leaf=_busiest_leaf(slow, line, code),
    )


def _by_elimination(
    slow: list[_Selected], code: UserCode, lost_ns: float, samples_per_ns: float
) -> tuple[Frame, float] | None:
    """Return the function that must hold most of a loss that the trace has proven, and how much.

    Few samples cannot prove an excess again. They can show that all other functions together take
    too little time to hold it.
    """
    times: Counter[Frame] = Counter()
    for stack, time_ns in added(selected.weights for selected in slow).items():
        times[_line_of(stack, code)._replace(line=None)] += time_ns
    if not times:
        return None
    [(function, own_ns)] = times.most_common(1)
    others_ns = (times.total() - own_ns) / sum(selected.length for selected in slow)
    # One sample is added, since none at all does not show that the time is zero.
    error_ns = sqrt(others_ns * samples_per_ns + 1) / samples_per_ns
    is_sure = others_ns + MIN_STANDARD_ERRORS * error_ns < lost_ns / 2
    return (function, lost_ns - others_ns) if is_sure else None


def _sampling_errors(
    slow: list[_Selected], healthy: list[_Selected], code: UserCode, rate_per_ns: float
) -> dict[Frame, float]:
    """Return the standard error of each function's excess.

    py-spy samples at random moments and each sample lasts until the next, which doubles the
    variance that counting them would have.
    """
    variances: dict[Frame, float] = defaultdict(float)
    for side in (slow, healthy):
        length = sum(selected.length for selected in side)
        for selected in side:
            for stack, time_ns in selected.weights.items():
                function = _line_of(stack, code)._replace(line=None)
                variances[function] += 2 * time_ns / rate_per_ns / length**2
    return defaultdict(float, {function: sqrt(value) for function, value in variances.items()})


def _backward_call(slow: list[_Selected], code: UserCode) -> Frame | None:
    """Return the line that calls backward, where samples cannot tell DDP's waiting from work."""
    calls: Counter[Frame] = Counter()
    for stack, time_ns in added(selected.weights for selected in slow).items():
        if stack[-1].location.endswith(" in _engine_run_backward"):
            calls[_line_of(stack, code)] += time_ns
    return max(calls, key=calls.__getitem__, default=None)


def _select(
    pick: Pick, role: Role, labels: Collection[str] | None, activity_name: str | None, by_step: bool
) -> _Selected:
    digest, steps = pick
    if not by_step:
        steps, length = None, weights_of(digest).total() / 1e9
    elif steps is None:
        length = len(digest.steps)
    else:
        length = len(set(steps).intersection(digest.steps[-MAX_STEPS_KEPT_APART:]))
    weights = weights_of(digest, role, steps, labels)
    work = {stack: ns for stack, ns in weights.items() if _is_work(stack, role, activity_name)}
    return _Selected(Counter(work), length)


def _is_work(stack: Stack, role: Role, activity_name: str | None) -> bool:
    if role == "loader":
        return not loader_is_idle(stack)
    doing = activity_of(stack)
    return doing == activity_name if activity_name else doing != "communication"


def _line_of(stack: Stack, code: UserCode) -> Frame:
    return code.reported_frame(stack) or LIBRARY_CODE


def _excess(slow: list[_Selected], healthy: list[_Selected], code: UserCode) -> dict[Frame, float]:
    """Return each line's mean time on the slow ranks less its median time on the healthy ones."""

    def by_line(selected: _Selected) -> dict[Frame, float]:
        times: dict[Frame, float] = defaultdict(float)
        for stack, time_ns in selected.weights.items():
            times[_line_of(stack, code)] += time_ns / selected.length
        return times

    if not slow:
        return {}
    ours, theirs = list(map(by_line, slow)), list(map(by_line, healthy))
    lengths = [selected.length for selected in slow]
    return {
        line: fmean([times.get(line, 0) for times in ours], lengths)
        - median([times.get(line, 0) for times in theirs] or [0])
        for line in dict.fromkeys(line for times in ours + theirs for line in times)
    }


def _busiest_leaf(slow: list[_Selected], line: Frame, code: UserCode) -> str:
    leaves: Counter[str] = Counter()
    for stack, time_ns in added(selected.weights for selected in slow).items():
        if _line_of(stack, code) == line:
            leaves[stack[-1].location] += time_ns
    return leaves.most_common(1)[0][0]
