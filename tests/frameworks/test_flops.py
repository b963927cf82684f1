"""orch's count of a step's operations, beside torch's own."""

import subprocess
from pathlib import Path

import pytest

import orch
from tests.support.live import JOB_PYTHON


@pytest.mark.parametrize("model", ["llama", "vit", "resnet"])
def test_the_count_is_torchs(tmp_path, model):
    script = Path(__file__).with_name("count_flops.py")
    counted = int(subprocess.check_output([JOB_PYTHON, script, model, tmp_path]).split()[-1])

    assert orch.analyze(tmp_path).flops.per_step == pytest.approx(counted, rel=0.001)
