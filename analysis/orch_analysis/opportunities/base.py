"""A rank's work with the rates that its GPU reaches, and what an opportunity declares."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from msgspec import structs

from orch_analysis.ledger.ledger import Ledger
from orch_analysis.peaks import Peaks, Precision, peaks_of
from orch_analysis.reduce.digest import Operation, RankDigest
from orch_analysis.reduce.work import FIGURES
from orch_analysis.schema.records import DynamoNote
from orch_analysis.schema.stacks import Frame
from orch_analysis.stacks.code import Framework, framework_of, origin
from orch_analysis.wording import number, shapes

# What large kernels are taken to reach of a peak, where the trace has none to show it.
_COMPUTE_SHARE, _MEMORY_SHARE = 0.7, 0.85
# A smaller call is served by the cache, or does not fill the GPU.
_LARGE_BYTES, _LARGE_NS = 64e6, 40_000
_LEAST_KERNEL_NS = 2_000
# Fused attention reaches this share of a product's rate.
ATTENTION_SHARE = 0.55


class Rate(NamedTuple):
    per_s: float
    is_seen: bool

    def described(self, unit: str) -> str:
        source = (
            "which this GPU reaches in this trace"
            if self.is_seen
            else "an assumed share of its peak"
        )
        return f"{number(self.per_s / 1e12)} {unit}, {source}"


@dataclass(frozen=True, kw_only=True)
class Work:
    """A mean step's operations on one rank. Rates stay those of the trace, whatever is fixed."""

    operations: Sequence[Operation]
    peaks: Peaks
    memory: Rate | None
    compute: dict[Precision, Rate]
    digest: RankDigest
    framework: Framework | None
    packages: set[str]
    """The installed packages that its stacks were seen in."""
    free_bytes: float | None
    dynamo: Sequence[DynamoNote]

    @classmethod
    def of(cls, ledger: Ledger, position: int) -> Self:
        digest, gpu = ledger.digests[position], ledger.gpus[position]
        operations, peaks = (
            digest.work,
            peaks_of(digest.setup.get("GPU") or (gpu.name if gpu else None)),
        )
        large = [one for one in operations if one.shapes and one.time_ns >= _LARGE_NS * one.calls]
        moving = [o for o in large if o.sort == "pointwise" and o.bytes >= _LARGE_BYTES * o.calls]
        products = [one for one in large if one.sort == "product" and not odd_sizes(one)]
        rates = {
            precision: _rate(
                [(one.flops, one.time_ns) for one in products if one.precision == precision],
                peaks.flops_per_s.get(precision),
                _COMPUTE_SHARE,
            )
            for precision in {*peaks.flops_per_s, *filter(None, (o.precision for o in products))}
        }
        free = gpu.metrics.get("memory_free_bytes") if gpu else None
        window, stacks = ledger.job.outlines[digest.rank].window, digest.stacks
        frames = stacks.frames if stacks else []
        return cls(
            operations=operations,
            peaks=peaks,
            memory=_rate([(o.bytes, o.time_ns) for o in moving], peaks.bytes_per_s, _MEMORY_SHARE),
            compute={precision: rate for precision, rate in rates.items() if rate},
            digest=digest,
            framework=framework_of(frames),
            packages={origin(frame.file).package for frame in frames},
            free_bytes=free.min / len(gpu.ranks) if gpu and free else None,
            dynamo=window.dynamo if window else (),
        )

    def least_ns(self, one: Operation, precision: Precision, share: float = 1) -> float | None:
        """Return an operation's time in that precision, at that share of a product's rate."""
        if not (one.flops and (rate := self.compute.get(precision))):
            return None
        return max(one.flops / (rate.per_s * share) * 1e9, self.moving_ns(one, one.bytes) or 0)

    def moving_ns(self, one: Operation, moved_bytes: float) -> float | None:
        """Return what an operation's calls would take to move that much in all."""
        if not (moved_bytes and self.memory):
            return None
        return max(moved_bytes / self.memory.per_s * 1e9, _LEAST_KERNEL_NS * one.fused_launches)

    def changed(self, change: Callable[[Operation], Operation]) -> Self:
        """Return the work with each operation changed, unless that would make it slower."""
        pairs = ((one, change(one)) for one in self.operations)
        return replace(
            self, operations=[new if new.time_ns < old.time_ns - 1 else old for old, new in pairs]
        )


@dataclass(frozen=True, kw_only=True)
class Proposal:
    """A change, and the work that it would leave. Operations keep their places in the list."""

    left: Work
    title: str
    advice: str
    evidence: Sequence[str] = ()
    frame: Frame | None = None
    ends_waits: bool = False
    """The host would no longer wait for the GPU in mid-step."""


class Opportunity(NamedTuple):
    cause: str
    propose: Callable[[Work], Proposal | None]


def taking(one: Operation, time_ns: float | None, **changes: object) -> Operation:
    """Return the operation with that time, or as it is if that is not known."""
    return one if time_ns is None else structs.replace(one, time_ns=time_ns, **changes)


def scaled(one: Operation, share: float) -> Operation:
    """Return the operation with that share of its calls."""
    return structs.replace(one, **{name: getattr(one, name) * share for name in FIGURES})


def odd_sizes(one: Operation) -> set[int]:
    """Return a product's sizes that are no multiple of 16 bytes, which fast kernels need."""
    multiple = {"fp8": 16, "16-bit": 8, "tf32": 4}.get(one.precision or "", 1)
    return {size for shape in one.shapes for size in shape[-2:] if size % multiple}


def time_ms(operations: Iterable[Operation]) -> str:
    return f"{number(sum(one.time_ns for one in operations) / 1e6)} ms"


def described(one: Operation) -> str:
    """Return text such as `aten::mm on [8, 4] x [4, 2] in head (Linear)`."""
    return (
        one.name
        + f" on {shapes(one.shapes)}" * bool(one.shapes)
        + f" in {one.module}" * bool(one.module)
    )


def _rate(calls: list[tuple[float, float]], peak: float | None, share: float) -> Rate | None:
    """Return the rate of these amounts and times, from among the quicker, or a share of the peak.

    Calls that reach under half of that share are themselves slow, and show nothing of the GPU.
    """
    if calls:
        amounts, times_ns = np.array(calls).T
        seen = np.quantile(amounts / times_ns * 1e9, 0.75, weights=times_ns, method="inverted_cdf")
        if seen > (peak or 0) * share / 2:
            return Rate(min(float(seen), peak or np.inf), is_seen=True)
    return Rate(peak * share, is_seen=False) if peak else None
