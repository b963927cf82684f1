"""Verdicts on real out-of-memory errors, and on the logs and hangs of real NCCL jobs."""

import gzip
import json
import pickle
from pathlib import Path

import pytest

import orch

DATA = Path(__file__).parents[3] / "shared/data"
pytestmark = pytest.mark.skipif(not DATA.is_dir(), reason="../shared/data is not there")
EXPECTED = json.loads((DATA / "gpu-memory/expected.json").read_text()) if DATA.is_dir() else {}


@pytest.mark.parametrize("name", EXPECTED)
def test_out_of_memory(name):
    first, expected = orch.analyze_memory(DATA / "gpu-memory" / name).findings[0], EXPECTED[name]

    assert first.cause in expected["cause"]
    assert all(line in first.location for line in expected.get("line", []))
    assert ("expandable_segments" in first.advice) == (first.cause == "fragmentation")


@pytest.mark.parametrize("name", EXPECTED)
def test_the_same_with_no_frames_and_no_history(name, tmp_path):
    folder = DATA / "gpu-memory" / name
    segments = pickle.loads(gzip.decompress((folder / "snapshot.pickle.gz").read_bytes()))[
        "segments"
    ]
    for block in (block for segment in segments for block in segment["blocks"]):
        block["frames"] = []
    (tmp_path / "bare").write_bytes(pickle.dumps(segments))

    found = orch.analyze_memory(tmp_path / "bare", folder / "error.txt")

    assert found.findings[0].cause in EXPECTED[name]["cause"]


@pytest.mark.parametrize(
    ("path", "cause", "rank", "function"),
    [
        ("nccl-endings/timeout", "hang", 1, ""),
        ("nccl-endings/timeout/job.log", "hang", 1, ""),
        ("nccl-endings/device-assert", "crash", 1, "<module>"),
        ("nccl-endings/out-of-memory", "crash", 1, "build_attention_mask"),
        ("gpu/ddp-then-stuck-rank/hang", "hang", 2, "wait_for_upload"),
        ("gpu/fsdp-then-extra-collective/hang", "hang", 0, "log_on_rank_zero"),
    ],
)
def test_hangs_and_logs(path, cause, rank, function):
    first = orch.analyze_hang(DATA / path).findings[0]

    assert (first.cause, first.ranks) == (cause, [rank])
    assert (first.location or "").rpartition(" ")[2] == function
