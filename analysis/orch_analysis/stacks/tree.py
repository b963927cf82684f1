"""A call tree merged from stacks, optionally with the peers' shares beside it."""

from collections import Counter
from collections.abc import Sequence

from msgspec import Struct

from orch_analysis.stacks.code import UserCode, origin
from orch_analysis.stacks.digest import weights_of
from orch_analysis.stacks.model import Frame, Role, Stack, StackDigest, Weights

# Keeps the tree within what recursive encoders and drawing code can walk.
MAX_DEPTH = 200


class CallNode(Struct, kw_only=True, omit_defaults=True):
    function: str
    file: str = ""
    line: int | None = None
    own: bool = False
    share: float
    """Of all the samples, those in this frame or below it: 0 to 1."""
    peers_share: float | None = None
    """The same for the peers, in a comparison."""
    children: list["CallNode"] = []
    """Widest first."""


def digest_tree(
    digests: Sequence[StackDigest], peers: Sequence[StackDigest] = (), role: Role = "rank"
) -> CallNode:
    ours: Weights = Counter()
    theirs: Weights = Counter()
    for weights, sources in ((ours, digests), (theirs, peers)):
        for digest in sources:
            weights.update(weights_of(digest, role))
    return call_tree(ours, theirs)


def call_tree(weights: Weights, peers: Weights | None = None, min_share: float = 0.001) -> CallNode:
    """Frames narrower than `min_share` are left out; their time stays in their callers."""
    code = UserCode(weights)
    total, peers_total = weights.total(), peers.total() if peers else 0

    def node(frame: Frame, ours: "_Part", theirs: "_Part", depth: int) -> CallNode:
        below = _by_frame(ours, depth) if depth < MAX_DEPTH else {}
        peers_below = _by_frame(theirs, depth)
        children = [
            node(part[0][0][depth], part, peers_below.get(key, []), depth + 1)
            for key, part in below.items()
            if _sum(part) >= min_share * total
        ]
        return CallNode(
            function=frame.function,
            file=origin(frame.file).path,
            line=frame.line,
            own=code.owns(frame),
            share=_sum(ours) / total if total else 0,
            peers_share=_sum(theirs) / peers_total if peers_total else None,
            children=sorted(children, key=lambda child: -child.share),
        )

    return node(Frame("all", ""), list(weights.items()), list(peers.items()) if peers else [], 0)


_Part = list[tuple[Stack, int]]


def _sum(part: _Part) -> int:
    return sum(weight for _, weight in part)


def _by_frame(part: _Part, depth: int) -> dict[str, _Part]:
    """Keyed without folders, since nodes can keep the same code in different places."""
    groups: dict[str, _Part] = {}
    for stack, weight in part:
        if len(stack) > depth:
            groups.setdefault(stack[depth].location, []).append((stack, weight))
    return groups
