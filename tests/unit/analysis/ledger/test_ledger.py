import numpy as np
import pytest

from orch_analysis.ledger.ledger import _core_wait_by_part
from orch_analysis.reduce.digest import Part


@pytest.mark.parametrize(("idle_ms", "expected_ms"), [(53, 2), (3, 1)])
def test_a_gpu_loses_no_more_to_a_wait_for_a_core_than_that_wait_took(idle_ms, expected_ms):
    time = np.zeros((1, 1, len(Part)))
    time[..., Part.PYTHON], time[..., Part.FORWARD_KERNELS] = idle_ms, 30

    lost = _core_wait_by_part(time, cpu=np.array([[4.0]]), core_wait=np.array([[2.0]]))

    assert lost.sum() == pytest.approx(expected_ms)
