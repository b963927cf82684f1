"""Opportunities in hand-written models, from operators whose kernels' names say nothing."""

import pytest
from pytest import approx

from orch.present.verdict import no_finding
from orch_analysis.peaks import peaks_of
from tests.support.operators import DOUBLE, FLOAT, H100, Op, summary_of

TOKENS, WIDTH = 16384, 2048
HIDDEN, SCORES = (TOKENS, WIDTH), (256, 1024, 1024)
# At 700 TFLOP/s, and at 3 TB/s.
LINEAR = Op("aten::mm", 0.196, (HIDDEN, (WIDTH, WIDTH)), inside="aten::linear")
ADD = Op("aten::add", 0.067, (HIDDEN, HIDDEN))
HEALTHY = [LINEAR, ADD] * 20
ATTENTION = [
    Op("aten::bmm", 0.25, ((256, 1024, 128), (256, 128, 1024))),
    Op("aten::mul", 0.36, ((16, 16, 1024, 1024),)),
    Op("aten::_softmax", 0.5, ((16, 16, 1024, 1024),)),
    Op("aten::bmm", 0.25, (SCORES, (256, 1024, 128))),
] * 4
ODD_HEAD = Op("aten::mm", 9, (HIDDEN, (WIDTH, 30522)))
WEIGHT = ((8192, 8192),)
UNFUSED_ADAM = [
    *[Op("aten::mul_", 0.18, WEIGHT, FLOAT)] * 8,
    Op("aten::addcdiv_", 0.36, WEIGHT * 3, FLOAT),
] * 2


def causes(summary):
    return [one.cause for one in summary.opportunities]


def test_a_model_with_nothing_to_gain():
    summary = summary_of(forward=HEALTHY)

    assert (summary.opportunities, no_finding(summary)) == ([], "Nothing stands out.")
    assert summary.best_step_ms == approx(summary.step_ms, abs=0.01)
    assert summary.flops.peak_pct == approx(100 * 700 / 989 * 0.196 / 0.263, rel=0.02)


@pytest.mark.parametrize("gpu", [H100, "AMD Instinct MI300X", "A GPU of tomorrow"])
def test_four_mistakes_at_once_are_each_priced_alone_and_then_together(gpu):
    recomputed = [LINEAR] * 20
    summary = summary_of(
        gpu,
        70e9,
        forward=[*HEALTHY, *ATTENTION, ODD_HEAD],
        backward=recomputed,
        optimizer=UNFUSED_ADAM,
    )

    by_cause = {one.cause: one for one in summary.opportunities}
    saved_ms = {cause: summary.step_ms - one.predicted_step_ms for cause, one in by_cause.items()}
    expected_ms = {"alignment": 6.1, "recomputation": 3.9, "attention": 3.8, "optimizer": 2.3}
    assert (summary.findings, saved_ms) == ([], approx(expected_ms, rel=0.1))
    assert list(saved_ms.values()) == sorted(saved_ms.values(), reverse=True)
    assert summary.best_step_ms == approx(summary.step_ms - sum(saved_ms.values()), rel=0.02)
    assert "30,528" in by_cause["alignment"].advice and "fused=True" in by_cause["optimizer"].advice
    assert "more work than it needs" in no_finding(summary)


def test_two_fixes_of_the_same_work_count_once():
    scaled = [op for one in ATTENTION for op in [one] * (4 if one.name == "aten::mul" else 1)]

    summary = summary_of(forward=[*HEALTHY, *scaled])

    assert causes(summary) == ["attention", "fusion"]
    assert summary.best_step_ms == approx(summary.opportunities[0].predicted_step_ms, rel=0.02)


@pytest.mark.parametrize(
    ("free_bytes", "advice"),
    [(None, None), (1e7, None), (7e8, "Stop checkpointing 49%"), (7e10, "Call")],
)
def test_checkpointing_stays_where_the_memory_is_needed_or_not_known(free_bytes, advice):
    summary = summary_of(free_bytes=free_bytes, forward=HEALTHY, backward=[LINEAR] * 20)

    assert [one.advice[: len(advice)] for one in summary.opportunities] == [advice] * bool(advice)
    assert summary.flops.per_step == 20 * 2 * TOKENS * WIDTH**2


def test_fp64():
    wide = [
        Op("aten::mm", 2.8, (HIDDEN, (WIDTH, WIDTH)), DOUBLE),
        Op("aten::add", 0.27, (HIDDEN,) * 2, DOUBLE),
    ]

    [found] = summary_of(
        "NVIDIA L40S", forward=[op._replace(ms=op.ms * 36) for op in wide]
    ).opportunities

    assert (found.cause, found.operator, "numerics" in found.advice) == (
        "precision",
        "aten::mm",
        True,
    )
    assert found.predicted_step_ms < 10


@pytest.mark.parametrize(("rows", "expected"), [(8_000_000, ["optimizer"]), (40_000, [])])
def test_a_dense_update_of_a_large_embedding(rows, expected):
    table = (rows, 64)
    summary = summary_of(
        forward=[Op("aten::embedding", 0.02, (table, (4096,)), FLOAT), *HEALTHY],
        backward=[Op("aten::fill_", 0.7, (table,), FLOAT)],
        optimizer=[Op("aten::_fused_adamw_", 5)],
    )

    assert causes(summary) == expected
    assert all("sparse=True" in one.advice for one in summary.opportunities)
    assert [one.predicted_step_ms for one in summary.opportunities] == approx(
        [5.4] * len(expected), rel=0.1
    )


@pytest.mark.parametrize(
    "harmless",
    [
        Op("aten::mm", 3.1, (HIDDEN, (WIDTH, 30522))),
        Op("aten::mm", 2, (HIDDEN, (WIDTH, 10))),
        Op("aten::_softmax", 3, ((16, 16, 1024, 1024),)),
    ],
    ids=["an odd size that runs fast", "a small head", "a softmax with no products"],
)
def test_what_only_looks_like_a_mistake(harmless):
    assert causes(summary_of(forward=[*HEALTHY, LINEAR, harmless])) == []


def test_with_no_shapes_it_gives_what_kernels_show_and_says_what_is_missing():
    summary = summary_of(with_shapes=False, forward=[*HEALTHY, *ATTENTION], optimizer=UNFUSED_ADAM)

    assert "optimizer" in causes(summary) and "attention" not in causes(summary)
    assert summary.flops is None
    assert any("`--shapes`" in warning for warning in summary.warnings)


@pytest.mark.parametrize("name", ["GH200 480GB", "GB200", "B300 SXM6 AC", "H800", "A10G", "L4"])
def test_peaks_are_known(name):
    peaks = peaks_of(f"NVIDIA {name}")

    assert peaks.flops_per_s["16-bit"] >= 2 * peaks.flops_per_s["fp32"] and peaks.bytes_per_s


def test_a_mig_slice_has_its_share_of_the_peaks():
    whole, part = (peaks_of(f"NVIDIA A100-SXM4-80GB{name}") for name in ("", " MIG 3g.40gb"))

    assert part.flops_per_s["16-bit"] == approx(whole.flops_per_s["16-bit"] * 3 / 7)
    assert part.bytes_per_s == whole.bytes_per_s / 2
