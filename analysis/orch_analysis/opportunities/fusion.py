"""Pointwise operators each read and write their tensors, which one compiled kernel would do once.

That is so where nothing is compiled, and where torch.compile has broken its graph or given up.
"""

from collections.abc import Iterator

from orch_analysis.opportunities.base import Opportunity, Proposal, Work, taking, time_ms
from orch_analysis.reduce.digest import Compiling, Operation, Phase
from orch_analysis.schema.records import DynamoNote
from orch_analysis.stacks.code import origin

_MAX_NOTES = 3


def _fusable(work: Work, state: Compiling) -> list[Operation]:
    return [
        one
        for one in work.operations
        if one.sort in ("pointwise", "batch_norm") and one.compiling == state
        if one.phase in (Phase.FORWARD, Phase.BACKWARD) and one.time_ns
    ]


def _fused(work: Work, operations: list[Operation]) -> Work:
    chosen = set(map(id, operations))

    def fused(one: Operation) -> Operation:
        moving_ns = work.moving_ns(one, one.fused_bytes) if one.fused_bytes else 0
        if id(one) not in chosen or moving_ns is None:
            return one
        return taking(
            one, moving_ns + one.fused_ns, launches=one.fused_launches, compiling="compiled"
        )

    return work.changed(fused)


def _evidence(work: Work, operations: list[Operation]) -> Iterator[str]:
    now, fused = (
        sum(getattr(o, key) for o in operations) for key in ("launches", "fused_launches")
    )
    taken = time_ms(operations)
    yield f"{now:,.0f} pointwise kernels take {taken}, and about {fused:,.0f} would do."
    if work.memory and any(one.fused_bytes for one in operations):
        yield f"Those are taken to move their tensors once, at {work.memory.described('TB/s')}."


def _compiled(work: Work) -> Proposal | None:
    if not (operations := _fusable(work, "eager")):
        return None
    how = "Wrap the model, or each of its layers, and the loss in `torch.compile`"
    if work.framework == "trainer":
        how = "Set `torch_compile=True` in `TrainingArguments`"
    return Proposal(
        left=_fused(work, operations),
        title="Pointwise operators run one by one, which compiling would fuse.",
        evidence=list(_evidence(work, operations)),
        advice=f"{how}. The first steps then take long, and results change only by rounding.",
    )


def _mended(work: Work, state: Compiling, kind: str, title: str, advice: str) -> Proposal | None:
    if not (operations := _fusable(work, state)):
        return None
    notes = sorted((note for note in work.dynamo if note.kind == kind), key=_is_a_librarys)
    frame = notes[0].frame if notes else None
    return Proposal(
        left=_fused(work, operations),
        title=title,
        evidence=[
            *(f"At {note.frame.location}: {note.reason}" for note in notes[:_MAX_NOTES]),
            *_evidence(work, operations),
        ],
        advice=advice,
        frame=frame and frame._replace(file=frame.file_name),
        ends_waits=state == "broken",
    )


def _is_a_librarys(note: DynamoNote) -> bool:
    return origin(note.frame.file).kind != "project"


def _given_up(work: Work) -> Proposal | None:
    title = "torch.compile has given up on a function, which now runs eagerly."
    advice = (
        "`TORCH_LOGS=recompiles` shows what keeps changing. Pass that as a tensor, keep it out of "
        "the function, or raise `torch._dynamo.config.recompile_limit` if it takes few values."
    )
    return _mended(work, "given up", "limit", title, advice)


def _broken(work: Work) -> Proposal | None:
    title = "Graph breaks keep torch.compile from fusing its kernels."
    advice = (
        "Take `.item()`, printing and branches on a tensor's value out of the compiled code. "
        "`TORCH_LOGS=graph_breaks` lists them, and `fullgraph=True` makes each an error."
    )
    return _mended(work, "broken", "break", title, advice)


FUSION = Opportunity("fusion", _compiled)
GIVEN_UP = Opportunity("graph_break", _given_up)
GRAPH_BREAKS = Opportunity("graph_break", _broken)
