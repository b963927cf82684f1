"""A cause takes one new file, and one line in the registry."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import orch_analysis
from tests.support.synthetic import DEVICE_MS, SyntheticJob

ROOT = Path(__file__).parents[4]
NEW_FILE = """
from orch_analysis.reduce.digest import Part
from orch_analysis.causes.base import Cause, all_of

RECOMPUTATION = Cause(
    name="recomputation",
    activity="running the forward pass",
    advice="Use {compile}.",
    finders=[all_of(Part.FORWARD_KERNELS)],
    evidence=lambda ledger, loss: iter([f"It is on {len(ledger.ranks)} ranks."]),
)
"""
NEW_LINE = '    "recomputation:RECOMPUTATION",\n'
VERDICT = """
import msgspec
from tests.support.synthetic import SyntheticJob
print(msgspec.json.encode(SyntheticJob().summary()).decode())
"""


def test_a_new_cause_is_found_priced_and_explained(tmp_path):
    copy = shutil.copytree(Path(orch_analysis.__file__).parent, tmp_path / "orch_analysis")
    (copy / "causes/recomputation.py").write_text(NEW_FILE)
    registry = copy / "causes/registry.py"
    registry.write_text(registry.read_text().replace("\n)\n", f"\n{NEW_LINE})\n", 1))
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])

    output = subprocess.check_output(
        [sys.executable, "-c", VERDICT], cwd=ROOT, env=os.environ | {"PYTHONPATH": path}
    )

    summary = json.loads(output)
    (finding,) = summary["findings"]
    assert SyntheticJob().summary().findings == []
    assert (finding["cause"], finding["advice"]) == ("recomputation", "Use `torch.compile`.")
    assert finding["cost_ms"] == pytest.approx(DEVICE_MS["forward"], rel=0.1)
    assert "It is on 4 ranks." in finding["evidence"]
    assert "recomputation" in [share["name"] for share in summary["accounting"]]
