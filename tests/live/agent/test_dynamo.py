"""What the agent reads of torch.compile's own record."""

import pytest

from orch_workers.agent_link import AgentLink
from tests.support.live import LiveJob, job_torch

CODE = """
import torch

def branches(x):
    if x.sum() > 0:
        x = x + 1
    return x * 2

def varies(x, name):
    return x * len(name + "!")

def settles(x, name):
    return x + len(name + "!")
"""


@pytest.mark.skipif(job_torch() < (2, 6), reason="the record is another in older releases")
def test_graph_breaks_and_limits_have_their_lines_and_reasons(tmp_path):
    (tmp_path / "layers.py").write_text(CODE)
    with LiveJob(tmp_path, ranks=None) as job:
        job.execute(f"""
            import sys; sys.path.append({str(tmp_path)!r}); import layers
            torch._dynamo.config.recompile_limit = 3
            torch.compile(layers.branches, backend="eager")(torch.ones(2))
            for function, count in (layers.varies, 6), (layers.settles, 3):
                for n in range(count):
                    torch.compile(function, backend="eager")(torch.ones(2), f"step {{n}}")
        """)
        with AgentLink(job.pid) as link:
            limit, broken = link.record().dynamo

    assert (limit.kind, limit.frame.location) == ("limit", "layers.py:9 in varies")
    assert (broken.kind, broken.frame.location) == ("break", "layers.py:5 in branches")
    assert "name == " in limit.reason and "jump" in broken.reason.lower()
