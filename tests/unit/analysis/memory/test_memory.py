"""`orch memory` on files: built snapshots, and one from an H100."""

import gzip
import pickle
from pathlib import Path

import pytest
from pytest import approx

import orch
from orch.offline import memory as files
from tests.support import snapshots as made
from tests.support.snapshots import GB, MB

REAL = Path(__file__).parents[3] / "recordings/out-of-memory"
HEALTHY = made.model(100 * MB) + made.one_pass(200 * MB)
OLD_ERROR = (
    "RuntimeError: CUDA out of memory. Tried to allocate 2.00 GiB (GPU 0; 15.78 GiB total "
    "capacity; 6.00 GiB already allocated; 0.50 GiB free; 14.50 GiB reserved in total by PyTorch)"
)


@pytest.fixture
def explain(tmp_path):
    def run(*snapshots, log=None):
        for rank, snapshot in enumerate(snapshots):
            (tmp_path / f"memory_rank{rank}.pickle").write_bytes(pickle.dumps(snapshot))
        if log:
            (tmp_path / "job.log").write_text(log)
        found = orch.analyze_memory(tmp_path)
        assert all(sum(p.bytes for p in one.parts) == one.total_bytes for one in found.ranks)
        return found

    return run


def parts(found, rank=0):
    return {part.name: part.bytes for part in found.ranks[rank].parts}


def verdict(found):
    return [(one.cause, one.ranks, one.location) for one in found.findings]


def test_a_real_leak():
    found = orch.analyze_memory(REAL)

    assert verdict(found) == [("memory_growth", [0], "run_out_of_memory.py:42 in train")]
    assert found.findings[0].bytes == approx(64 * 1000 * MB, rel=0.01)
    assert parts(found)["optimizer_state"] == approx(2 * parts(found)["weights"], rel=0.05)
    assert found.ranks[0].total_bytes == approx(79.18 * GB, rel=1e-3)
    assert "expandable_segments" not in found.findings[0].advice


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_users_save_them_give_the_same(tmp_path, encoding):
    (tmp_path / "a dump").write_bytes(gzip.decompress((REAL / "snapshot.pickle.gz").read_bytes()))
    text = f"epoch 1\r\n\x1b[31m{(REAL / 'error.txt').read_text()}\x1b[0m\r\n"
    (tmp_path / "slurm-7.out").write_bytes(gzip.compress(text.encode(encoding)))

    assert orch.analyze_memory(tmp_path) == orch.analyze_memory(REAL)


def test_a_snapshot_with_no_error_has_parts_and_no_finding(explain):
    found = explain(made.snapshot(HEALTHY + [(100 * MB, [])] * 12))

    assert found.findings == []
    assert parts(found) == {
        "weights": 1200 * MB,
        "gradients": 1200 * MB,
        "optimizer_state": 2400 * MB,
        "activations": 63 * 200 * MB,
    }


def test_a_history_is_taken_back_to_its_peak(explain):
    found = explain(made.snapshot(made.model(MB), events=made.steps(3, made.one_pass(GB))))

    assert (found.ranks[0].moment, parts(found)["activations"]) == ("peak", 63 * GB)


def test_a_snapshot_from_the_except_block_is_taken_back_to_the_error(explain):
    events = list(made.steps(1, made.one_pass(GB)))
    events.insert(len(events) // 2, made.error())

    [finding] = explain(made.snapshot(made.model(MB), events=events)).findings

    assert (finding.cause, finding.bytes) == ("activations", 63 * GB)
    assert finding.location.startswith("model.py")
    assert "Halve the batch" in finding.advice
    assert "Checkpoint" in finding.advice


def test_an_error_that_the_job_got_over_is_none(explain):
    events = [made.error(), *made.steps(2, made.one_pass(MB))]

    assert explain(made.snapshot(made.model(MB), events=events)).findings == []


def test_the_formats_of_torch_1_and_2_0(explain):
    new, old = made.snapshot(HEALTHY), made.snapshot(HEALTHY)
    for block in (block for segment in old["segments"] for block in segment["blocks"]):
        block["history"] = [{"addr": 0, "real_size": block["size"], "frames": block.pop("frames")}]

    found = explain(new, old["segments"])

    assert parts(found, 1) == parts(found, 0)


@pytest.mark.parametrize("layers", [4, 12, 96])
@pytest.mark.parametrize("kept", [8, 40])
def test_one_line_that_keeps_its_output_is_told_from_the_layers(explain, layers, kept):
    blocks = made.model(MB, layers) + made.one_pass(10 * MB, layers)

    found = explain(made.snapshot(blocks + [(GB, made.in_model(30))] * kept))

    assert verdict(found) == [("memory_growth", [0], "model.py:30 in forward")]
    assert parts(found)["piled_up"] == kept * GB


def test_a_deep_sequence_of_like_layers_has_not_piled_up(explain):
    inner = "torch/nn/modules/container.py:1:forward", made.CALL, "torch/nn/functional.py:1:relu"
    blocks = (
        made.model(MB, 60) + [(GB, made.stack("/job/train.py:1:train", made.CALL, *inner))] * 60
    )

    assert explain(made.snapshot(blocks, events=[made.error()])).findings[0].cause == "activations"


def test_the_graphs_of_many_passes_call_for_no_grad(explain):
    [finding] = explain(made.snapshot(made.model(MB) + made.one_pass(100 * MB) * 6)).findings

    assert (finding.cause, "no_grad" in finding.advice) == ("memory_growth", True)
    assert finding.bytes == approx(5 * 6300 * MB, rel=0.05)


@pytest.mark.parametrize("is_on", [False, True])
def test_expandable_segments_are_advised_only_where_they_are_off(explain, is_on):
    settings = {"allocator_settings": {"expandable_segments": is_on}}
    snapshot = made.snapshot(HEALTHY, [500 * MB] * 40, [made.error()], **settings)

    [finding] = explain(snapshot).findings

    assert (finding.cause, "expandable_segments" in finding.advice) == ("fragmentation", not is_on)


def test_a_fix_that_frees_too_little_says_so(explain):
    [finding, *_] = explain(made.snapshot(HEALTHY, events=[made.error(300 * GB)])).findings

    assert (finding.cause, "not enough" in finding.advice) == ("large_request", True)


def test_a_rank_that_holds_much_more_than_its_peers(explain):
    more = [*HEALTHY, (9 * GB, made.stack("/job/train.py:7:keep_average"))]

    found = explain(made.snapshot(HEALTHY), made.snapshot(more, device=1), made.snapshot(HEALTHY))

    assert verdict(found) == [("activations", [1], "train.py:7 in keep_average")]


def test_the_old_text_of_an_error_alone(explain):
    found = explain(log=f"[rank5]: {OLD_ERROR}\n")

    assert verdict(found) == [("fragmentation", [5], None)]
    assert parts(found)["holes"] == 8.5 * GB


class Runs:
    def __reduce__(self):
        return print, ("ran",)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (pickle.dumps({"segments": [], "device_traces": Runs()}), "could run code"),
        (pickle.dumps(made.snapshot(HEALTHY))[:900], "cut off"),
        (pickle.dumps({"segments": 3}), "not a usable memory snapshot"),
        (pickle.dumps({"segments": [], "device_traces": [[{}] * 9000] * 9000}), "repeats itself"),
        (b"\x80\x04" + b"total_size" * 2000, "over the limit"),
        (b"step 1\n", "No memory snapshot"),
    ],
    ids=range(6),
)
def test_bad_input_is_refused(tmp_path, capsys, monkeypatch, data, message):
    monkeypatch.setattr(files, "MAX_BYTES", 10_000 if "limit" in message else 10**6)
    (tmp_path / "dump").write_bytes(data)

    with pytest.raises(orch.InputError, match=message):
        orch.analyze_memory(tmp_path / "dump")
    assert capsys.readouterr().out == ""
