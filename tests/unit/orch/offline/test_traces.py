"""Which files become which ranks."""

import os
import subprocess
import sys

import pytest

from orch import analyze
from orch_analysis.errors import InputError
from tests.support import kineto
from tests.support.kineto import START_US, write

HOUR_US = 3600 * 10**6


def steps_by_rank(summary):
    return {rank.rank: rank.steps for rank in summary.ranks}


def warned(summary, *parts):
    return any(all(part in warning for part in parts) for warning in summary.warnings)


def test_the_gpu_figures_of_a_known_trace(tmp_path):
    gpu = analyze(write(tmp_path / "a.json")).ranks[0].gpu
    assert (gpu.span_us, gpu.idle_us, gpu.compute_us, gpu.non_compute_us) == (1800, 200, 800, 800)


def test_metadata_beats_the_name_and_the_option_beats_both(tmp_path):
    write(tmp_path / "deep/er/rank-7.txt", rank=1)
    write(tmp_path / "rank-4.json.gz", rank=None)
    (tmp_path / "config.json").write_text("{}")
    assert list(steps_by_rank(analyze(tmp_path))) == [1, 4]
    assert list(steps_by_rank(analyze(tmp_path, rank_from=r"rank-(\d)"))) == [4, 7]
    assert list(steps_by_rank(analyze(tmp_path, rank_from="order"))) == [0, 1]


@pytest.mark.parametrize(("rank", "claim"), [(0, "are both rank 0"), (None, "give no rank")])
def test_two_files_never_become_one_rank(tmp_path, rank, claim):
    write(tmp_path / "a.json", rank=rank)
    write(tmp_path / "b.json", kineto.steps(compute_us=300), rank=rank)
    with pytest.raises(InputError, match=rf"a.json and .*b.json {claim}.*--rank-from"):
        analyze(tmp_path)


def test_copies_links_and_hidden_folders_count_once(tmp_path):
    original = write(tmp_path / "a.json")
    write(tmp_path / "a.json.gz")
    write(tmp_path / ".ipynb_checkpoints/a.json", kineto.steps(compute_us=300))
    (tmp_path / "link.json").symlink_to(original)
    (tmp_path / "circle").symlink_to(tmp_path)
    os.mkfifo(tmp_path / "pipe")
    summary = analyze(tmp_path, original)
    assert len(summary.ranks) == 1 and warned(summary, "a.json.gz", "same events")


@pytest.mark.parametrize("skew_us", [0, HOUR_US])
def test_the_newest_window_is_taken_and_the_others_are_named(tmp_path, skew_us):
    for rank in (0, 1):
        for name, first in (("z", 5), ("y", 7), ("x", 9)):
            events = kineto.steps([first, first + 1], START_US + first * 1000 + rank * skew_us)
            write(tmp_path / f"{name}{rank}.json", events, rank=rank)
    summary = analyze(tmp_path)
    assert steps_by_rank(summary) == {0: [9, 10], 1: [9, 10]}
    assert warned(summary, "window 3 of 3", "1 (steps 5-6", "z1.json")
    assert steps_by_rank(analyze(tmp_path, window=1)) == {0: [5, 6], 1: [5, 6]}
    assert steps_by_rank(analyze(tmp_path, window=-2)) == {0: [7, 8], 1: [7, 8]}
    for wrong in (0, 4, -4):
        with pytest.raises(InputError, match="hold 3 windows"):
            analyze(tmp_path, window=wrong)


@pytest.mark.parametrize("newer_steps", [(5, 6), (15, 16)], ids=["a restart", "later steps"])
def test_a_rank_that_missed_the_newest_window_is_not_filled_from_an_older(tmp_path, newer_steps):
    write(tmp_path / "old0.json", rank=0)
    write(tmp_path / "old1.json", rank=1)
    write(tmp_path / "new1.json", kineto.steps(newer_steps, START_US + HOUR_US), rank=1)
    summary = analyze(tmp_path)
    assert [(r.status, r.steps) for r in summary.ranks] == [("missing", []), ("ok", [*newer_steps])]


def test_damaged_files_cost_only_their_own_ranks(tmp_path):
    write(tmp_path / "rank-0.json")
    (tmp_path / "rank-1.json").write_bytes(kineto.document(kineto.steps(), rank=1)[:-900])
    (tmp_path / "rank-2.json").touch()
    (tmp_path / "rank-3.log").touch()
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    summary = analyze(tmp_path)
    assert [rank.status for rank in summary.ranks] == ["ok", "partial", "failed"]
    assert "empty" in summary.ranks[2].reason
    assert warned(summary, "1 file that is not a trace", "rank-3.log")
    assert before == {path: path.read_bytes() for path in tmp_path.iterdir()}


def test_paths_that_hold_nothing(tmp_path):
    with pytest.raises(InputError, match="There is no file in"):
        analyze(tmp_path)
    with pytest.raises(InputError, match="nope' does not exist"):
        analyze(tmp_path / "nope")
    (tmp_path / "notes.txt").write_text("hello")
    with pytest.raises(InputError, match=r"notes\.txt: it is not a JSON trace"):
        analyze(tmp_path)


def test_py_spy_files_are_summarised_but_traces_come_first(tmp_path):
    (tmp_path / "rank-0.txt").write_text("main (train.py:3);decode (data.py:52) 40\n")
    assert analyze(tmp_path).python_functions[0].function == "decode"
    write(tmp_path / "trace.json")
    summary = analyze(tmp_path)
    assert summary.ranks[0].gpu and warned(summary, "rank-0.txt", "py-spy")


UNGUARDED = """
import os, resource, sys, threading, orch
print("started", flush=True)
if sys.argv[2] == "threads":
    threading.Thread(target=threading.Event().wait, daemon=True).start()
print([rank.rank for rank in orch.analyze(sys.argv[1]).ranks])
had_children = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss > 0
print(had_children or len(os.sched_getaffinity(0)) == 1)
print(sorted({"ray", "torch", "pydantic", "pyarrow", "fsspec"} & set(sys.modules)))
"""


@pytest.mark.parametrize("caller", ["threads", "plain"])
def test_a_script_with_no_main_guard_runs_once_on_all_cores(tmp_path, caller):
    for rank in range(3):
        write(tmp_path / f"traces/{rank}.json", kineto.steps(range(400)), rank=rank)
    (tmp_path / "script.py").write_text(UNGUARDED)
    command = [sys.executable, tmp_path / "script.py", tmp_path / "traces", caller]
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, check=True)
    assert (done.stdout.splitlines(), done.stderr) == (["started", "[0, 1, 2]", "True", "[]"], "")
