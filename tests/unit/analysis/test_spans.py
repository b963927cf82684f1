import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from orch_analysis.spans import Spans

pairs = st.lists(st.tuples(st.integers(0, 40), st.integers(0, 40)), max_size=8)


def points(found):
    return {point for start, end in found for point in range(start, end)}


@settings(derandomize=True)
@given(pairs, pairs)
def test_spans_agree_with_sets_of_points(first, second):
    spans, inside, times = Spans.of(first), points(first), np.arange(-2, 44)
    assert spans.total_ns == len(inside)
    assert spans.covers(times).tolist() == [time in inside for time in times]
    assert spans.time_before(times).tolist() == [sum(p < time for p in inside) for time in times]
    assert spans.overlap_ns(Spans.of(second)) == len(inside & points(second))
    assert points(zip(*spans & Spans.of(second), strict=True)) == inside & points(second)


def test_neighbouring_segments_join_into_one_span():
    spans = Spans.of_segments(np.array([0, 2, 5, 6, 9]), np.array([True, True, False, True]))
    assert list(zip(*spans, strict=True)) == [(0, 5), (6, 9)]
