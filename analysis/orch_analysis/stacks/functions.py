"""The Python functions that take the most time."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from orch_analysis.stacks.code import UserCode, origin
from orch_analysis.stacks.digest import weights_of
from orch_analysis.stacks.model import ROLES, Frame, FunctionTime, Role, StackDigest, Weights

TOP_COUNT = 15


def top_functions(digests: Sequence[StackDigest], limit: int = TOP_COUNT) -> list[FunctionTime]:
    """Up to `limit` rows for the ranks' training threads, then as many for their loaders."""
    rows = []
    for role in ROLES:
        weights: Weights = Counter()
        for digest in digests:
            weights.update(weights_of(digest, role))
        rows += function_table(weights, role, limit, 1e-6 / max(len(digests), 1))
    return rows


def function_table(
    weights: Weights, role: Role, limit: int, ms_per_unit: float | None
) -> list[FunctionTime]:
    """Functions by their own time, which includes native code that they call."""
    lines: dict[Frame, Counter[int | None]] = defaultdict(Counter)
    total: Counter[Frame] = Counter()
    for stack, weight in weights.items():
        lines[stack[-1]._replace(line=None)][stack[-1].line] += weight
        # A set, so that recursion counts once.
        for function, file in {frame[:2] for frame in stack}:
            total[Frame(function, file)] += weight
    code = UserCode(weights)
    whole = weights.total()
    self_time = Counter({function: times.total() for function, times in lines.items()})
    return [
        FunctionTime(
            function=function.function,
            file=origin(function.file).path,
            line=lines[function].most_common(1)[0][0],
            role=role,
            self_pct=round(100 * weight / whole, 2),
            total_pct=round(100 * total[function] / whole, 2),
            self_ms=None if ms_per_unit is None else round(weight * ms_per_unit, 3),
            own=code.owns(function),
        )
        for function, weight in self_time.most_common(limit)
    ]
