"""Telling the job's exceptions from the agent's."""

import sys

from orch_agent import errors


def test_it_runs_no_library_code_that_could_swallow_a_signal_handlers_exception():
    files = set()
    sys.setprofile(lambda frame, event, _: event == "call" and files.add(frame.f_code.co_filename))
    try:
        errors.is_jobs(OSError("the agent's own"))
    finally:
        sys.setprofile(None)

    assert files == {errors.__file__}
