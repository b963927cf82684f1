"""Hardware errors, from the stand-in for NVML and a folder in the form of InfiniBand's."""

import json
import os
import subprocess
import sys

from tests.support.nvml import build_library

READ = """
import json, os, pathlib, sys
from orch_workers.host import hardware
hardware.INFINIBAND = root = pathlib.Path(sys.argv[1])
counter = root / "mlx5_0/ports/1/counters/link_downed"
counter.parent.mkdir(parents=True)
counter.write_text("41")
node = hardware.Hardware()
assert node.recent() == []
counter.write_text("43")
os.environ["FAKE_NVML_FAULT"] = "1"
print(json.dumps([[e.device, e.kind, e.count] for e in node.recent()]))
node.close()
"""


def test_only_what_changes_is_an_error(tmp_path):
    env = os.environ | {"LD_LIBRARY_PATH": str(build_library(tmp_path))}

    found = json.loads(subprocess.check_output([sys.executable, "-c", READ, tmp_path], env=env))

    assert sorted(found) == [
        ["GPU 0", "NVLink recoveries", 1],
        ["GPU 0", "Xid 79", 1],
        ["GPU 0", "uncorrected ECC errors", 2],
        ["InfiniBand mlx5_0 port 1", "link_downed", 2],
    ]
