"""`orch analyze`, `timeline`, `stacks` and `hang` on files, as users run them."""

import gzip
import json
import os
import subprocess
import sys

import pytest

from orch import Client, analyze
from tests.support import kineto


@pytest.fixture
def traces(tmp_path):
    kineto.write(tmp_path / "run/rank-0.json")
    kineto.write(tmp_path / "run/rank-1.json.gz", kineto.steps(compute_us=600), rank=None)
    return tmp_path / "run"


@pytest.fixture
def run(tmp_path):
    def run(*arguments, status=0, **options):
        done = subprocess.run(
            [sys.executable, "-m", "orch", *map(str, arguments)],
            capture_output=True,
            text=True,
            cwd=tmp_path,
            env=os.environ | {"ORCH_STORE": str(tmp_path / "store")},
            **options,
        )
        assert done.returncode == status, done.stderr
        assert "Traceback" not in done.stderr
        return done

    return run


def test_the_exit_status_tells_complete_from_partial_from_refused(traces, run):
    assert "2 ranks, steps 5-6" in run("analyze", traces).stdout
    (traces / "rank-2.json").touch()
    partial = json.loads(run("analyze", traces, "--json", status=3).stdout)
    assert [rank["status"] for rank in partial["ranks"]] == ["ok", "ok", "failed"]
    assert (
        "rank-2.json: the file is empty" in run("analyze", traces / "rank-2.json", status=2).stderr
    )


def test_a_trace_can_come_through_a_pipe(traces, run):
    text = (traces / "rank-0.json").read_text()
    summary = json.loads(run("analyze", "/dev/stdin", "--json", input=text).stdout)
    assert summary["ranks"][0]["gpu"]["span_us"] == 1800


def test_a_saved_analysis_opens_downloads_and_analyzes_alike(traces, run, tmp_path):
    saved = json.loads(run("analyze", traces, "--save", "--json").stdout)
    assert (saved["session"]["job"], saved["session"]["status"]) == ("run", "complete")
    assert json.loads(run("show", "latest", "--json").stdout) == saved

    session = Client(store=tmp_path / "store").session()
    assert "timeline.json.gz" in session.files
    stored = gzip.decompress(session.read("rank-00000/rank-0.pt.trace.json.gz"))
    assert stored == (traces / "rank-0.json").read_bytes()
    again = analyze(session.download(tmp_path / "copy"))
    assert (again.session.id, again.ranks) == (session.id, session.summary.ranks)
    assert json.loads(run("timeline", "latest", "--ranks", 1, "--json").stdout)["ranks"] == [1]


def test_a_timeline_beside_its_traces_is_replaced_and_never_read_as_one(traces, run):
    output = traces / "rank-0-merged.json"
    for steps in ("all", "6"):
        run("timeline", traces, "-o", output, "--steps", steps)
    names = [event["name"] for event in json.loads(output.read_text())["traceEvents"]]
    assert [name for name in names if "Step" in name] == ["ProfilerStep#6"] * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["-o", "run/rank-0.json"], "is not a timeline"),
        (["-o", "nowhere/t.json"], "Cannot write nowhere/t.json"),
        (["--ranks", "7-999999999"], "There are ranks 0-1"),
        (["--steps", "1"], "These traces have steps 5-6"),
        (["--steps", "last"], "--steps takes"),
        (["--max-size", "10"], "nothing to put in a timeline"),
    ],
)
def test_a_timeline_that_is_refused_changes_no_file(traces, run, tmp_path, options, message):
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    assert message in run("timeline", traces, *options, status=2).stderr
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}


def test_stacks_of_a_raw_file(run, tmp_path):
    (tmp_path / "raw.txt").write_text("main (a.py:1);[bold]\x1b[2J (lib/b.py:2) 3\n")
    done = run("stacks", "raw.txt", "--library", "lib", "-o", "out.json")
    text = done.stdout + done.stderr
    assert "b.py:2 in [bold]" in text
    assert "\x1b" not in text
    assert json.loads((tmp_path / "out.json").read_text())["profiles"][0]["weights"] == [3]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["hang"], "--job NAME"),
        (["hang", "notes.txt"], "no log of a failure, in notes.txt"),
        (["hang", "--job", "any", "--patience", "0s"], "patience must be over 0"),
        (["stacks", "notes.txt"], "notes.txt is not py-spy's"),
        (["stacks", "notes.txt", "--rows", "0"], "--rows takes"),
    ],
)
def test_bad_input_is_explained(run, tmp_path, arguments, message):
    (tmp_path / "notes.txt").write_text("hello")
    assert message in run(*arguments, status=2).stderr
