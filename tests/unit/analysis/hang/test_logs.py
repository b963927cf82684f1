"""`orch hang` on logs: a real one of NCCL's, and short ones."""

import re
from pathlib import Path

import pytest

import orch

TIMEOUT = (Path(__file__).parents[3] / "recordings/nccl-timeout/job.log").read_text()
LOST = "RuntimeError: [gloo/transport/tcp/pair.cc:553] Connection closed by peer"
PREFIXES = [
    "",
    " 3: ",
    "[default0]:",
    "\x1b[36m(RayTrainWorker pid=88, ip=10.0.0.2)\x1b[0m ",
    "[pod/train-0/main] 2027-01-02T09:23:53.160489939Z ",
]


def traceback(rank, error, function="step"):
    lines = ["Traceback (most recent call last):", f'  File "/job/a.py", line 4, in {function}']
    return "".join(f"[rank{rank}]: {line}\n" for line in [*lines, "    work()", error])


def summary(*codes):
    """torchrun's, with the first rank as the root cause."""
    entries = [
        f"  rank      : {r} (local_rank: {r})\n  exitcode  : {c} (pid: 1)\n" for r, c in codes
    ]
    return "".join([*entries[1:], "Root Cause (first observed failure):\n", entries[0]])


@pytest.fixture
def blamed(tmp_path):
    def read(text, prefix=""):
        (tmp_path / "job.log").write_text(re.sub(r"(?m)^", lambda _: prefix, text))
        first = orch.analyze_hang(tmp_path / "job.log").findings[0]
        return first.cause, first.ranks, first.location

    return read


@pytest.mark.parametrize("prefix", PREFIXES)
def test_any_prefix(blamed, prefix):
    assert blamed(TIMEOUT, prefix) == ("hang", [1], None)
    crash = traceback(0, LOST) + traceback(2, "KeyError: 7", "decode")
    assert blamed(crash, prefix) == ("crash", [2], "a.py:4 in decode")


def test_one_file_for_each(tmp_path):
    for rank in range(3):
        own = re.findall(rf"(?m)^\[rank{rank}\]: ?(.*\n)", TIMEOUT)
        (tmp_path / f"{rank}.err").write_text("".join(own))

    assert orch.analyze_hang(tmp_path).findings[0].ranks == [1]


def test_a_culprit_that_wrote_nothing(blamed):
    assert blamed(re.sub(r"(?m)^\[rank1\].*\n", "", TIMEOUT)) == ("hang", [1], None)


@pytest.mark.parametrize("rank", [0, 1])
def test_an_exception_that_was_only_logged_is_not_the_cause_of_a_timeout(blamed, rank):
    assert blamed(traceback(rank, "OSError: upload failed") + TIMEOUT)[:2] == ("hang", [1])


def test_a_kill_that_only_the_summary_shows(blamed):
    assert blamed(traceback(0, LOST) + summary((0, 1), (1, -9), (2, -15))) == ("crash", [1], None)


def test_an_error_that_clean_up_replaced(blamed):
    between = "[rank1]: During handling of the above exception, another exception occurred:\n"
    text = traceback(1, "KeyError: 7", "decode") + between + traceback(1, LOST) + traceback(0, LOST)

    assert blamed(text) == ("crash", [1], "a.py:4 in decode")


def test_a_log_with_no_failure_is_refused(blamed):
    with pytest.raises(orch.InputError, match="no log of a failure"):
        blamed('{"loss": 2.1}\nstep 2\n')
