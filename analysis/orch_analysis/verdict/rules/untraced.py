"""With no trace, stack samples alone can still show a rank that is busy while its peers wait."""

from collections.abc import Iterator, Mapping
from math import sqrt
from statistics import median

import numpy as np

from orch_analysis.across.job import Job
from orch_analysis.across.wording import capitalised, name_ranks
from orch_analysis.stacks.digest import weights_of
from orch_analysis.stacks.line import Pick, activity, name_line
from orch_analysis.stacks.model import StackDigest
from orch_analysis.summary import Finding
from orch_analysis.verdict.suspect import describe_line

# DDP's victims wait inside backward, so it cannot be judged. On a GPU, the host waits for the
# device at any line, and only time in the loader means what it seems to.
HOST_ACTIVITIES = {
    "data_loading": "data loading",
    "forward": "the forward pass",
    "optimizer": "the optimizer step",
    "python": "code outside the model",
}
MIN_SHARE = 0.15
MIN_STANDARD_ERRORS = 4
INPUT_BOUND_SHARE = 0.3
ADVICE = "Start the job with `orch run` and profile it with the torch sampler to price a fix."


def find(job: Job) -> list[Finding]:
    stacks = {rank: d.stacks for rank, d in job.digests.items() if d.stacks and d.stacks.slices}
    on_gpu = any(node.gpus for node in job.nodes.values())
    shares = {rank: activity(digest) for rank, digest in stacks.items()}
    # A process that never runs a backward pass may be no training loop at all.
    if not any("backward" in own for own in shares.values()):
        return []
    found = [
        pair
        for name in (["data_loading"] if on_gpu else HOST_ACTIVITIES)
        for pair in _compare(job, stacks, {r: own.get(name, 0) for r, own in shares.items()}, name)
    ]
    return [finding for _, finding in sorted(found, key=lambda pair: -pair[0])]


def _compare(
    job: Job, stacks: Mapping[int, StackDigest], shares: Mapping[int, float], name: str
) -> Iterator[tuple[float, Finding]]:
    usual = sorted(shares.values())[(len(shares) - 1) // 2]
    samples = median(weights_of(d).total() * d.rate_hz / 1e9 for d in stacks.values())
    least = max(MIN_SHARE, usual / 2, MIN_STANDARD_ERRORS * sqrt(2 * 0.25 / max(samples, 1)))
    culprits = [rank for rank, share in shares.items() if share - usual >= least]
    if not culprits and name == "data_loading" and min(shares.values()) >= INPUT_BOUND_SHARE:
        culprits, usual = list(shares), 0.0
    if not culprits:
        return
    slow = [Pick(stacks[rank]) for rank in culprits]
    peers = [Pick(digest) for rank, digest in stacks.items() if rank not in culprits]
    line = name_line(slow, peers, activity_name=name, loading=name == "data_loading")
    share = median(shares[rank] for rank in culprits)
    others = f", against {usual:.0%} on the others" if peers else ""
    steps = job.digests[culprits[0]].steps
    step_ms = float(np.mean(steps.end_ns - steps.start_ns)) / 1e6 if steps else None
    yield (
        share - usual,
        Finding(
            cause=name,
            cost_ms=None if step_ms is None else round((share - usual) * step_ms, 2),
            ranks=culprits,
            location=line.location if line else None,
            title=f"{capitalised(HOST_ACTIVITIES[name])} is slow on {name_ranks(culprits)}.",
            evidence=[f"It holds {share:.0%} of the stack samples{others}.", *describe_line(line)],
            advice=ADVICE,
        ),
    )
