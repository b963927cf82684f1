"""`orch compare` on files and on a session of the first release."""

import runpy
import shutil
from pathlib import Path

import pytest

import orch
from tests.support.processes import orch as run_orch
from tests.support.synthetic import SyntheticJob, slow

FIXTURE = Path(__file__).parents[2] / "fixtures" / "session-v1"


def test_a_session_of_format_1_is_judged_by_the_steps_before_its_capture(tmp_path):
    found = orch.compare(FIXTURE, shutil.copytree(FIXTURE, tmp_path / "copy"))

    assert (found.change_pct, found.base.is_profiled, found.changes) == (0, False, [])
    assert found.base.steps > 50 and found.counts


def test_the_gate_exits_with_4_and_markdown_keeps_names_as_text(tmp_path):
    base = SyntheticJob().write(tmp_path / "<b>base")
    candidate = SyntheticJob(host_ms={"data": slow(0.5, {1: 80})}).write(tmp_path / "new@1-2")

    done = run_orch("compare", base, candidate, "--max-regression", "5%", "--markdown", status=4)

    assert done.stdout.startswith("### Slower by")
    assert r"\<b\>base" in done.stdout and "`data loading`" in done.stdout


def test_a_gate_that_cannot_tell_exits_with_5(tmp_path):
    base = SyntheticJob(steps=4, noise=0.3).write(tmp_path / "base")
    candidate = SyntheticJob(steps=4, noise=0.3, seed=1).write(tmp_path / "candidate")

    done = run_orch("compare", base, candidate, "--max-regression", "5%", status=5)

    assert "may be over the limit" in done.stdout and "would settle it" in done.stdout
    assert orch.compare(base, candidate, max_regression_pct=5).gate == "undecided"


def test_comparing_files_loads_neither_the_client_nor_the_report(tmp_path):
    sides = (SyntheticJob(seed=seed).write(tmp_path / str(seed)) for seed in range(2))

    done = run_orch("compare", *sides, env={"PYTHONPROFILEIMPORTTIME": "1"})

    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "numpy" in loaded and not loaded & {"httpx", "jinja2", "pydantic_settings", "fsspec"}


def test_the_example_takes_more_runs_until_it_can_tell(tmp_path, monkeypatch, capsys):
    main = runpy.run_path(str(Path(__file__).parents[3] / "examples/ci/gate.py"))["main"]
    runs = []

    def record(client, side, command):
        job = SyntheticJob(ranks=1, noise=0.002, device_ms={"forward": float(side)}, seed=len(runs))
        runs.append(job.write(tmp_path / str(len(runs))))
        return str(runs[-1])

    monkeypatch.setitem(main.__globals__, "profile", record)
    monkeypatch.chdir(tmp_path)

    assert main("12", "13.4") == 0
    assert len(runs) == 12 and capsys.readouterr().out.count("within the limit") == 1


@pytest.mark.parametrize(
    ("base", "message"),
    [
        ([], "from 1 to 50"),
        ([FIXTURE, FIXTURE], "names one run twice"),
        (f"{FIXTURE}@1-50", "no history"),
        ("no-such-job@1-50", "No job 'no-such-job'"),
        ("no/such/folder", "no/such/folder"),
    ],
)
def test_a_side_that_cannot_be_used_is_explained(base, message):
    with pytest.raises(orch.InputError, match=message):
        orch.compare(base, FIXTURE)
