"""The update is not fused, or updates all of an embedding of which a step uses a few rows."""

from math import prod

from orch_analysis.opportunities.base import Opportunity, Proposal, Work, scaled, taking, time_ms
from orch_analysis.reduce.digest import Operation, Phase

# A fused Adam reads four tensors and writes three. Its last operator alone moves four.
_FUSED_PASSES, _LAST_PASSES = 7, 4
# An update with no state reads the weight and its gradient, and writes the weight.
_PLAIN_PASSES = 3
_FUSED_LAUNCHES = 10
# A table is worth a sparse gradient once it has this many rows for each that a step uses.
_SPARSE_FROM = 20


def _fused(work: Work) -> Proposal | None:
    update = [one for one in work.operations if one.phase == Phase.OPTIMIZER]
    last = [one for one in update if "addcdiv" in one.name]
    if not last:
        return None
    fused_ns = sum(one.time_ns for one in last) * _FUSED_PASSES / _LAST_PASSES
    share = fused_ns / sum(one.time_ns for one in update)
    launches = sum(one.launches for one in update)

    def at_once(one: Operation) -> Operation:
        fewer = one.launches * min(_FUSED_LAUNCHES / launches, 1)
        return (
            taking(one, one.time_ns * share, launches=fewer)
            if one.phase == Phase.OPTIMIZER
            else one
        )

    name = work.digest.setup.get("optimizer", "The optimizer")
    how = f"Create `torch.optim.{name}` with `fused=True`"
    if work.framework == "trainer":
        how = 'Set `optim="adamw_torch_fused"` in `TrainingArguments`'
    elif name not in ("Adam", "AdamW"):
        how = "Wrap its `step` in `torch.compile`, which makes it one fused kernel"
    return Proposal(
        left=work.changed(at_once),
        title=f"{name}'s update is not fused.",
        evidence=[
            f"It takes {time_ms(update)} in {launches:,.0f} kernels. Fused, it would read and "
            "write each tensor once."
        ],
        advice=f"{how}. Results change only by rounding.",
    )


def _sparse(work: Work) -> Proposal | None:
    multiplied = {
        tuple(sorted(s)) for o in work.operations if o.sort == "product" for s in o.shapes
    }
    tables = {
        one.shapes[0]: one
        for one in work.operations
        if one.sort == "lookup" and len(one.shapes) > 1
        if one.shapes[0][0] >= _SPARSE_FROM * prod(one.shapes[1])
        and tuple(sorted(one.shapes[0])) not in multiplied
    }
    # A dense gradient begins as zeros of the table's whole size.
    fills = [
        o
        for o in work.operations
        if o.phase == Phase.BACKWARD and o.shapes[:1] and o.shapes[0] in tables and "fill" in o.name
    ]
    if not fills:
        return None
    name = work.digest.setup.get("optimizer", "")
    passes = _FUSED_PASSES if "Adam" in name else _PLAIN_PASSES
    # An update of many tensors at once shows no shapes, so its share is priced by what it moves.
    listed = [o for o in work.operations if o.phase == Phase.OPTIMIZER and not o.shapes]
    listed_ns = sum(one.time_ns for one in listed)
    dense_ns = passes * sum(one.time_ns for one in fills)

    def by_row(one: Operation) -> Operation:
        if one in listed:
            return taking(one, one.time_ns * max(1 - dense_ns / listed_ns, 0))
        is_whole_table = one.phase != Phase.FORWARD and one.shapes[:1] and one.shapes[0] in tables
        return scaled(one, 0) if is_whole_table and one.sort != "lookup" else one

    table = max(fills, key=lambda one: one.time_ns).shapes[0]
    used = prod(tables[table].shapes[1])
    return Proposal(
        left=work.changed(by_row),
        title="All of a large embedding is updated in each step.",
        evidence=[f"The table is {list(table)}, and a call uses at most {used:,} rows."],
        advice="Create it with `sparse=True`, and update it with `torch.optim.SparseAdam` or SGD. "
        "That changes results: the unused rows get no momentum and no weight decay.",
    )


SPARSE_UPDATE = Opportunity("optimizer", _sparse)
FUSED_UPDATE = Opportunity("optimizer", _fused)
