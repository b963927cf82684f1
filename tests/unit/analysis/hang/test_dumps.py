import gzip
import json
import os
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orch_analysis.errors import InputError
from orch_analysis.hang.files import diagnose_files
from orch_analysis.read.pickles import load_plain
from orch_analysis.read.recorder import read_recorder

GROUPS = {"0": [0, 1, 2, 3], "1": [0, 1], "2": [2, 3]}
STEP = ["1 all_gather", "0 all_reduce"]


def dump(*operations, backend="nccl"):
    """A dump from operations written as `GROUP NAME`, with `?` after an unfinished one."""
    entries, counts = [], dict.fromkeys(GROUPS, 0)
    for position, text in enumerate(operations):
        group, name = text.rstrip("?").split(" ", 1)
        done, p2p = not text.endswith("?"), name.startswith(("send", "recv"))
        counts[group] += not p2p
        entries.append(
            {
                "process_group": (group, "default_pg" if group == "0" else "undefined"),
                "profiling_name": f"{backend}:{name}",
                "collective_seq_id": counts[group],
                "is_p2p": p2p,
                "state": "completed" if done and backend == "nccl" else "scheduled",
                "retired": done,
                "time_created_ns": position + 1,
                "input_sizes": [[8]],
                "frames": [{"filename": "/app/train.py", "name": name, "line": 7}],
            }
        )
    config = {name: {"ranks": str(ranks)} for name, ranks in GROUPS.items()}
    return {"entries": entries, "pg_config": config if backend == "nccl" else {}}


def read(folder):
    return diagnose_files(sorted(path for path in folder.rglob("*") if path.is_file()))


def diagnose(folder, dumps):
    for rank, document in enumerate(dumps):
        if document:
            (folder / f"trace_{rank}").write_bytes(pickle.dumps(document))
    return read(folder)


def culprits(summary):
    return [finding.ranks for finding in summary.findings]


@pytest.mark.parametrize("backend", ["nccl", "gloo"])
@pytest.mark.parametrize(
    ("ranks", "expected"),
    [
        pytest.param([STEP * 2] * 2 + [["0 all_reduce"] * 2] * 2, [], id="healthy"),
        pytest.param(
            [[*STEP, "1 all_gather?"], STEP] + [["0 all_reduce", "0 all_reduce?"]] * 2,
            [[1]],
            id="a chain through two groups",
        ),
        pytest.param(
            [[*STEP * 2, "1 all_gather?"], [*STEP * 2, "0 all_reduce?"]]
            + [["0 all_reduce"] * 2 + ["0 all_reduce?"]] * 2,
            [[1]],
            id="skipped, and waiting in a later one",
        ),
        pytest.param(
            [["0 all_reduce?"]] * 2 + [["0 barrier?"], ["0 all_reduce?"]], [[2]], id="mismatched"
        ),
        pytest.param([["0 all_reduce?"]] * 4, [[0, 1, 2, 3]], id="all have arrived"),
        pytest.param([["0 barrier?"], None, ["0 barrier?"], ["0 barrier?"]], [[1]], id="no dump"),
        pytest.param(
            [["0 all_reduce"] * 9] + [["0 all_reduce"] * 4] * 3, [], id="dumped at different steps"
        ),
    ],
)
def test_culprits(tmp_path, backend, ranks, expected):
    dumps = [operations and dump(*operations, backend=backend) for operations in ranks]
    assert culprits(diagnose(tmp_path, dumps)) == expected


def test_a_gloo_collective_that_timed_out(tmp_path):
    ranks = [["0 all_reduce"] * count for count in (5, 5, 4, 5)]
    (finding,) = diagnose(tmp_path, [dump(*ops, backend="gloo") for ops in ranks]).findings
    assert finding.ranks == [2]
    assert "all_reduce #5" in finding.title


def test_a_pipeline_leads_to_the_stage_that_does_not_send(tmp_path):
    ranks = [["0 recv 0<-1?"], ["0 recv 1<-2?"], ["2 recv 0<-1?"], ["2 send 1->0"]]
    assert culprits(diagnose(tmp_path, [dump(*ops) for ops in ranks])) == [[3]]


def test_the_parts_of_a_finished_batch_are_finished():
    batch = dump("0 send 0->1?", "0 recv 0<-1?", "0 coalesced")
    assert read_recorder([pickle.dumps(batch)], "dump").pending == []


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_and_gzip_beside_other_files(tmp_path, encoding):
    for rank in range(4):
        text = json.dumps(dump("0 barrier", *["0 all_reduce?"] * (rank != 2)), indent=1)
        (tmp_path / f"node{rank // 2}").mkdir(exist_ok=True)
        path = tmp_path / f"node{rank // 2}/job7_rank{rank}.json.gz"
        path.write_bytes(gzip.compress(text.encode(encoding)))
    (tmp_path / "log_1").write_text("dumping pg_config")
    (tmp_path / "empty_2").touch()
    summary = read(tmp_path)
    assert culprits(summary) == [[2]]
    assert "train.py:7 in all_reduce" in summary.findings[0].evidence[1]
    assert len(summary.warnings) == 1


def test_a_pickle_that_would_run_code_is_refused(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(InputError, match=r"trace_0 .* more than plain data"):
        diagnose(tmp_path, [{"entries": [Payload()]}])
    assert not (tmp_path / "ran").exists()


def test_a_folder_with_no_dump_is_refused(tmp_path):
    with pytest.raises(InputError, match="No flight-recorder dump"):
        read(tmp_path)


PLAIN = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(st.text(), inner),
    max_leaves=10,
)


@settings(derandomize=True, deadline=None)
@given(PLAIN, st.integers(2, pickle.HIGHEST_PROTOCOL))
def test_plain_data_loads_as_with_pickle(value, protocol):
    assert load_plain(pickle.dumps([value, value], protocol)) == json.loads(
        json.dumps([value, value])
    )


WHOLE = pickle.dumps(dump("0 barrier", "1 send 0->1?"), 2)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.integers(0, len(WHOLE) - 1), st.binary(max_size=5))
def test_damage_is_refused_or_harmless(offset, patch):
    try:
        recorder = read_recorder([WHOLE[:offset] + patch + WHOLE[offset + 1 :]], "dump")
    except InputError:
        return
    assert len(recorder.pending) <= 2


def test_the_two_backends_of_one_group_count_for_themselves():
    nccl, gloo = dump(*["0 all_reduce"] * 5), dump("0 barrier?", backend="gloo")

    recorder = read_recorder([pickle.dumps(nccl), pickle.dumps(gloo)], "dumps")

    assert (recorder.groups["0"].issued, recorder.groups["0 on gloo"].issued) == (5, 1)
    assert [(one.group, one.name) for one in recorder.pending] == [("0 on gloo", "barrier")]
