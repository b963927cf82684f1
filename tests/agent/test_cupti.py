"""What TEARDOWN_CUPTI holds while a trace stops. CUDA is a stand-in here."""

import os
from types import SimpleNamespace

import pytest

from orch_agent import torch_state
from orch_agent.profilers.torch_trace import _cupti_teardown


@pytest.mark.parametrize(
    ("cuda", "theirs", "is_last_stop", "expected"),
    [
        ("12.8", None, True, "1"),
        ("13.0", None, True, "1"),
        ("12.4", None, True, "0"),
        ("12.8", "0", True, "0"),
        ("12.4", "1", True, "1"),
        ("12.8", "1", False, "0"),
    ],
)
def test_teardown(monkeypatch, cuda, theirs, is_last_stop, expected):
    monkeypatch.setattr(torch_state, "uses_cuda", lambda: True)
    monkeypatch.delenv("TEARDOWN_CUPTI", raising=False)
    if theirs:
        monkeypatch.setenv("TEARDOWN_CUPTI", theirs)

    with _cupti_teardown(SimpleNamespace(version=SimpleNamespace(cuda=cuda)), is_last_stop):
        assert os.environ["TEARDOWN_CUPTI"] == expected

    assert os.environ.get("TEARDOWN_CUPTI") == theirs
