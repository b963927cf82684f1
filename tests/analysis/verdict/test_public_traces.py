from pathlib import Path

import pytest

from orch_analysis.session import merge, reduce_trace
from orch_analysis.trace import read_trace

DATA = Path(__file__).parents[3].parent / "shared" / "data"
pytestmark = pytest.mark.skipif(not DATA.exists(), reason="the public traces are not in ../shared")


def summary_of(folder):
    traces = map(read_trace, sorted((DATA / folder).iterdir()))
    return merge([reduce_trace(trace, trace.metadata.rank or 0) for trace in traces])


def test_a_loader_without_workers_is_input_bound():
    (finding,) = summary_of("traces/resnet50-loader-workers-0").findings
    assert (finding.cause, finding.ranks) == ("data_loading", [0])
    assert "num_workers" in finding.advice
    # The same job with four workers is the measured fix.
    fixed = summary_of("traces/resnet50-loader-workers-4").ranks[0]
    assert finding.predicted_step_ms == pytest.approx(sorted(fixed.step_times_ms)[3], rel=0.1)


@pytest.mark.parametrize(
    "folder",
    ["resnet50-loader-workers-4", "dlrm-8rank-v100", "sampled-2-of-128", "mi300-rocm", "cpu-only"],
)
def test_nothing_is_blamed_without_evidence(folder):
    assert summary_of(f"traces/{folder}").findings == []


def test_a_skewed_clock_does_not_move_the_blame():
    summary = summary_of("awkward/skewed-clock")
    assert [(f.cause, f.ranks, f.cost_ms) for f in summary.findings] == [("data_loading", [2], 5)]
    assert [rank.clock.offset_us for rank in summary.ranks] == [0, -90_000, -90_000, -90_000]
