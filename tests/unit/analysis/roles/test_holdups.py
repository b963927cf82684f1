"""Who a job waits for, from timelines that are drawn as text: one letter is 100 ms."""

import numpy as np
import pytest

from orch_analysis.merge import merge
from orch_analysis.reduce.digest import TICK_NS, RankDigest, Turns
from orch_analysis.schema.roles import Part
from orch_analysis.schema.stacks import Frame, Place

# "U" is an update that no sample saw.
PLACES = {
    ".": Place("waiting", Frame("receive", "job.py", 1), True, "work"),
    ":": Place("waiting", Frame("gather", "job.py", 2), True, "peers"),
    "u": Place("backward", Frame("update", "job.py", 3), hint="model"),
    "U": Place("waiting", Frame("receive", "job.py", 1), True, "work"),
    "g": Place("forward", Frame("generate", "job.py", 4), hint="model"),
    "s": Place("python", Frame("score", "job.py", 5)),
}


def summary_of(**roles):
    digests = []
    for role, members in roles.items():
        for cycle in members:
            text, trains = cycle * 4, role == "trainer"
            digest = RankDigest(
                rank=len(digests), part=Part(role=role, trains=trains, leads=trains)
            )
            ends = [at + 1 for at, letter in enumerate(text) if letter in "uU"]
            digest.turns = Turns(
                start_ns=0,
                places=list(PLACES.values()),
                at=np.repeat([list(PLACES).index(letter) for letter in text], 10),
                rate_hz=100,
                step_ends_ns=[end * 10 * TICK_NS for end in [0, *ends] if ends],
                traced_ns=None,
            )
            digests.append(digest)
    return merge(digests)


def told(summary):
    return [
        (f.role, f.ranks, f.location[-5:], f.cost_ms, f.predicted_step_ms) for f in summary.findings
    ]


def test_a_chain_of_roles_is_followed_to_each_of_its_links():
    summary = summary_of(
        trainer=["........uu"], rollout=["ggggg.....", "g........."], reward=[".....sss.."]
    )

    assert summary.step_ms == 1000
    assert told(summary) == [
        ("rollout", [1], "erate", 500, 600),
        ("reward", [3], "score", 300, 700),
    ]
    assert [role.busy_pct for role in summary.roles] == [20, 30, 30]


@pytest.mark.parametrize("wait", ".:")
def test_a_role_is_priced_although_the_samples_missed_most_of_its_rests(wait):
    summary = summary_of(trainer=[(wait * 8 + "uu") * 3], rollout=["gggggggg.." + "g" * 20])

    assert told(summary) == [("rollout", [1], "erate", 800, 200)]


def test_an_update_that_the_samples_missed_still_parts_two_batches():
    summary = summary_of(trainer=[".........u.........U"], rollout=["ggggggggg." * 2])

    assert (summary.step_ms, summary.findings[0].cost_ms) == pytest.approx((1000, 900), rel=0.06)


def test_a_producer_that_never_waits_is_named_without_a_price():
    (finding,) = summary_of(trainer=["........uu"], rollout=["gggggggggg"]).findings

    assert (finding.role, finding.confidence, finding.predicted_step_ms) == ("rollout", "low", None)


@pytest.mark.parametrize(
    "roles",
    [
        {"trainer": ["uuuuuuuuuu"], "rollout": ["ggggg....."]},
        {"trainer": ["::::::::uu", "uuuuuuuuuu"], "rollout": ["gggggggggg"]},
        {"trainer": ["........uu"], "rollout": [".........."]},
    ],
    ids=["never waiting", "waiting for a trainer", "waiting for something else"],
)
def test_a_role_that_ends_no_wait_is_not_blamed(roles):
    assert [one for one in summary_of(**roles).findings if one.role == "rollout"] == []
