from types import SimpleNamespace

import pytest

from orch.triggers.watch import tick_s


@pytest.mark.parametrize(
    ("has_ranks", "answering", "silent", "expected_s"),
    [(True, 4, 0, 2), (False, 4, 0, 5), (False, 3, 1, 2), (True, 1000, 0, 4), (True, 9000, 0, 5)],
)
def test_nodes_are_called_less_often_with_no_job_or_many_nodes(
    has_ranks, answering, silent, expected_s
):
    launches = SimpleNamespace(
        has_ranks=has_ranks, answering=["node"] * answering, silent=["node"] * silent
    )

    assert tick_s(launches) == expected_s
