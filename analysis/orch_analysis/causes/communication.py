"""Ranks stand still while data moves between them."""

from collections.abc import Iterator

import numpy as np

from orch_analysis.align.operations import UNMATCHED, grouped
from orch_analysis.causes.base import Cause, everywhere
from orch_analysis.ledger import limits
from orch_analysis.ledger.cells import Cells
from orch_analysis.ledger.ledger import Ledger
from orch_analysis.ledger.loss import Loss
from orch_analysis.reduce.digest import Part
from orch_analysis.schema.findings import Finding
from orch_analysis.stacks.line import Line
from orch_analysis.window.lines import contrast_of
from orch_analysis.wording import ms

# NCCL's own factors: a ring moves this many times (n - 1) / n of a message over each link.
_BUS_FACTORS = {"all_reduce": 2, "all_gather": 1, "reduce_scatter": 1, "all_to_all": 1}


def _exposed(ledger: Ledger) -> Cells | None:
    none = 0 * ledger.time
    cells = everywhere(ledger, [Part.COMMUNICATION], none, none, "no_transfers")
    return cells if ledger.sees_transfers else None


def _repeated(ledger: Ledger) -> Cells | None:
    """Find gradients that are reduced after each micro-batch, where once would do."""
    if not any(channel.is_repeated for channel in ledger.job.operations.channels):
        return None
    excess, removed = ledger.pattern("repeated_buckets") or (0 * ledger.time,) * 2
    cells = everywhere(ledger, [Part.COMMUNICATION, Part.BACKWARD], excess, removed, "no_repeats")
    cells.floor, cells.pattern = limits.FLOOR, "repeated_buckets"
    return cells


def _sees_any_loss(ledger: Ledger) -> bool:
    has_latency = any(channel.latency_ns for channel in ledger.job.operations.channels)
    return len(ledger.digests) > 1 and ledger.sees_transfers and not has_latency


def _advice(loss: Loss, ledger: Ledger | None) -> str | None:
    if loss.cells and loss.cells.pattern:
        return "Run every micro-batch but a step's last under DDP's `no_sync()`."
    return None


def _lines(ledger: Ledger, cells: Cells) -> list[Line]:
    return contrast_of(ledger, cells).in_activity("backward") if cells.pattern else []


def _transfers(ledger: Ledger, cells: Cells) -> Iterator[str]:
    """Describe the two kinds of operation that spend longest moving data."""
    table = ledger.job.operations
    if cells.pattern:
        reduces = table.where([channel.kind == "all_reduce" for channel in table.channels])
        repeats = table.where([channel.is_repeated for channel in table.channels])
        each = len(
            set(zip(table.rank[reduces].tolist(), table.step[reduces].tolist(), strict=True))
        )
        yield (
            f"Of a step's {reduces.sum() / each:.0f} all-reduces, {repeats.sum() / each:.0f} are "
            "of gradients that are reduced again before the update."
        )
    transfer_ns = table.end_ns - table.start_ns[ledger.job.last_arrival]
    kinds = grouped(
        np.flatnonzero((table.match != UNMATCHED) & (table.blocked_ns > 0)), table.channel
    )
    described: dict[str, str] = {}
    for rows in sorted(kinds, key=lambda rows: -transfer_ns[rows].sum()):
        kind, mean_ns = table.channels[table.channel[rows[0]]].kind, transfer_ns[rows].mean()
        members = np.count_nonzero(table.match == table.match[rows[0]])
        text = f"Once all {members} ranks have arrived, an exposed {kind} takes {ms(mean_ns / 1e6)}"
        if (sizes := table.size_bytes[rows]).min() > 0 and mean_ns > 0:
            factor = _BUS_FACTORS[kind] * (members - 1) / members if kind in _BUS_FACTORS else 1
            text += (
                f" for {sizes.mean() / 1e6:,.3g} MB (at most {sizes.max() / 1e6:,.3g} MB): "
                f"a bus bandwidth of {factor * sizes.mean() / mean_ns:,.3g} GB/s"
            )
        described.setdefault(kind, f"{text}.")
        if len(described) == 2:
            break
    yield from described.values()


COMMUNICATION = Cause(
    name="communication",
    activity="moving data",
    advice="Check that the collectives use the fast interconnect (`NCCL_DEBUG=INFO`). Then overlap "
    "them with compute or send less: {accumulate}, or reduce in a 16-bit type.",
    advice_from=_advice,
    finders=[_repeated, _exposed],
    is_measurable=_sees_any_loss,
    evidence=_transfers,
    lines=_lines,
    resource="network",
)


def standing_still(ledger: Ledger, unexplained_ms: float) -> Finding | None:
    """Return a finding that blames no rank and predicts nothing, since no replay can price it.

    Such time is transfer or a wait for a slower rank, and the traces cannot say which.
    `unexplained_ms` is what the other findings leave of a step, besides useful work.
    """
    if not ledger.on_gpu or ledger.sees_transfers or not len(ledger.job.operations.rank):
        return None
    still_ms = float(ledger.time[:, :, Part.COMMUNICATION].mean(axis=1).min())
    cost_ms = min(still_ms, unexplained_ms)
    if cost_ms < limits.LARGE * ledger.step_ms:
        return None
    whole = "each step" if ledger.has_steps else "the time"
    return Finding(
        cause="communication",
        cost_ms=round(cost_ms, 2),
        ranks=[],
        title=f"Every GPU on record stands still in collectives for {still_ms / ledger.step_ms:.0%}"
        f" of {whole} or more: it is moving data, or waiting for another rank.",
        evidence=[_longest_kind(ledger)],
        advice="Look at all ranks over the same steps, which tells the two apart. If no rank is "
        f"late, the time is transfer. {COMMUNICATION.advice_for(None)}",
        confidence="low",
    )


def _longest_kind(ledger: Ledger) -> str:
    """Describe the kind of operation for which the GPUs stand still longest."""
    table = ledger.job.operations
    kinds = grouped(np.arange(len(table.rank)), table.channel)
    rows = max(kinds, key=lambda rows: table.blocked_ns[rows].clip(min=0).sum())
    mean_ms = (table.end_ns - table.start_ns)[rows].mean() / 1e6
    sizes = table.size_bytes[rows]
    size = f" for {sizes.mean() / 1e6:,.3g} MB" if sizes.min() > 0 else ""
    kind = table.channels[table.channel[rows[0]]].kind
    return f"The costliest is {kind}, which takes {ms(mean_ms)} a call{size}."
