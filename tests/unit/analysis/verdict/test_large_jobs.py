import pytest

from benchmarks.traces.large_job import large_job
from orch_analysis.merge import merge
from orch_analysis.reduce.digest import decode_digest, encode_digest

RANKS, CULPRIT = 160, 93


@pytest.fixture(scope="module")
def stored():
    digests, _ = large_job(RANKS, CULPRIT)
    return [decode_digest(encode_digest(digest)) for digest in digests]


@pytest.fixture(scope="module")
def in_full(stored):
    return merge(stored)


def test_one_slow_gpu_is_found_among_tensor_pipeline_and_data_parallel_groups(in_full):
    first = in_full.findings[0]
    assert (first.cause, first.ranks) == ("slow_gpu", [CULPRIT])
    assert [rank.stage for rank in in_full.ranks] == [rank // 32 for rank in range(RANKS)]


def test_some_replicas_and_a_sample_of_ranks_give_the_verdict_of_all(stored, in_full, monkeypatch):
    monkeypatch.setattr("orch_analysis.replay.replicas.MAX_RANKS", 80)
    monkeypatch.setattr("orch_analysis.pooling.MAX_POOLED", 16)

    sampled = merge(stored)

    for ours, full in zip(sampled.findings, in_full.findings, strict=True):
        assert (ours.cause, ours.ranks, ours.operator) == (full.cause, full.ranks, full.operator)
        assert ours.cost_ms == pytest.approx(full.cost_ms, rel=0.02)
        assert ours.predicted_step_ms == pytest.approx(full.predicted_step_ms, rel=0.005)
