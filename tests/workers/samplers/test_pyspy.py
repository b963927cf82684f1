import time

import pytest

from orch_workers.samplers.pyspy import PySpySampler, default_rate_hz


@pytest.mark.parametrize(
    ("ranks", "cores", "rate_hz"),
    [(8, 96, 100), (1, 2, 100), (2, 2, 50), (4, 2, 25), (64, 2, 20), (1, None, 50)],
)
def test_the_default_rate_falls_as_ranks_fill_the_node(ranks, cores, rate_hz):
    assert default_rate_hz(ranks, cores) == rate_hz


@pytest.mark.parametrize(("asked_hz", "used_hz"), [(None, 25), (200, 200)])
def test_a_rate_that_was_asked_for_is_kept_on_a_full_node(site, asked_hz, used_hz):
    site.record.cpu_count = 1
    site.spec = site.spec.model_copy(update={"rate_hz": asked_hz})
    sampler = PySpySampler(site)

    sampler.start()
    time.sleep(0.5)
    sampler.stop()

    assert [target.record.stacks[0].rate_hz for target in site.targets.values()] == [used_hz] * 2
