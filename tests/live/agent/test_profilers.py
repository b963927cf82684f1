"""What a capture can record, each read back from a real rank."""

import json
import pstats
import signal

import pytest

from orch_workers.agent_link import AgentLink
from tests.support.captures import arm, named, per_step, take, wait_until_idle
from tests.support.live import LiveJob
from tests.support.processes import orch_json, wait_for


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    out = tmp_path_factory.mktemp("marked")
    run = ("--signal-dir", str(out / "signalled"))
    with LiveJob(out, script="marked.py", ranks=None, run=run) as running:
        yield running
        running.assert_unharmed()


def argument(events, operator, name):
    return {json.dumps(event["args"].get(name)) for event in named(events, operator)} - {"null"}


def functions(path):
    return {key[2]: row[1] for key, row in pstats.Stats(str(path)).stats.items()}


EVIDENCE = {
    "shapes": lambda events: (
        "[[8, 32], [64, 32], [64]]" in argument(events, "aten::linear", "Input Dims")
    ),
    "stacks": lambda events: any(
        event.get("cat") == "python_function" and event["name"].endswith(": augment")
        for event in events
    ),
    "memory": lambda events: str(8 * 64 * 4) in argument(events, "[memory]", "Bytes"),
    "flops": lambda events: argument(events, "aten::addmm", "flops") == {str(2 * 8 * 32 * 64)},
    "modules": lambda events: per_step(events, "nn.Module: 2 (Linear)") == [1, 1, 1],
}


@pytest.mark.parametrize("switch", EVIDENCE)
def test_a_switch_puts_its_data_in_the_trace(job, tmp_path, switch):
    assert EVIDENCE[switch](take(job.pid, tmp_path, **{switch: True}).events)


def test_a_plain_trace_has_none_of_that(job, tmp_path):
    events = take(job.pid, tmp_path).events

    assert per_step(events, "aten::linear") == [2, 2, 2]
    assert [switch for switch, shows in EVIDENCE.items() if shows(events)] == []


def test_warm_up_steps_come_before_the_window_and_are_dropped(job, tmp_path):
    captured = take(job.pid, tmp_path, steps=2, warmup_steps=5)

    first = captured.record.first_step
    assert first - captured.record.lead_in_step == 1 + 5
    assert {event["name"] for event in named(captured.events, "ProfilerStep#")} == {
        f"ProfilerStep#{first}",
        f"ProfilerStep#{first + 1}",
    }
    assert len(named(captured.events, "aten::linear")) == 4


def test_named_ranges_are_traced_and_timed(job, tmp_path):
    captured = take(job.pid, tmp_path)

    assert per_step(captured.events, "prepare") == [1, 1, 1]
    outer, inner = sorted(captured.record.ranges, key=lambda timing: -timing.total_ns)
    assert (outer.name, outer.count, inner.name, inner.count) == ("prepare", 3, "../augment it", 3)


def test_cprofile_covers_exactly_the_window(job, tmp_path):
    take(job.pid, tmp_path, steps=4, profilers=("cprofile",))

    assert [path.name for path in tmp_path.iterdir()] == ["rank-0.prof"]
    calls = functions(tmp_path / "rank-0.prof")
    assert calls["augment"] == 4
    # From Python 3.12 cProfile mixes threads, and miscounts a function that lets go of the GIL.
    assert calls["decode"] == 4 or job.execute("import sys; result = sys.version_info >= (3, 12)")


def test_each_range_gets_a_cprofile_that_includes_those_inside_it(job, tmp_path):
    take(job.pid, tmp_path, profilers=("torch", "cprofile"), per_range=True)

    whole, outer = (functions(tmp_path / name) for name in ("rank-0.prof", "rank-0.prepare.prof"))
    inner = functions(next(tmp_path.glob("rank-0.*augment_it.prof")))
    assert [calls["augment"] for calls in (whole, outer, inner)] == [3, 3, 3]
    assert ["decode" in calls for calls in (whole, outer, inner)] == [True, False, False]
    assert ["copied" in calls for calls in (outer, inner)] == [True, False]


def test_nvtx_is_refused_without_a_gpu(job, tmp_path):
    captured = take(job.pid, tmp_path, profilers=("nvtx", "cprofile"))

    assert captured.failures == {"nvtx": "NVTX needs a rank that uses a GPU"}
    assert (tmp_path / "rank-0.prof").exists()


def test_nvtx_is_on_for_the_window_only(job, tmp_path):
    job.trigger("gpu", 0)
    try:
        captured = take(job.pid, tmp_path, steps=2, profilers=("nvtx",), shapes=True)
    finally:
        job.trigger("gpu", 0)

    first = captured.record.first_step
    lines = (job.out / "gpu-calls").read_text().splitlines()
    lines = lines[lines.index("enable NVTX shapes=True") : lines.index("cudaProfilerStop")]
    assert captured.failures == {}
    assert [
        line for line in lines if "Step#" in line or "prepare" in line or "range" not in line
    ] == [
        *("enable NVTX shapes=True", "cudaProfilerStart"),
        *(f"range ProfilerStep#{first}", "range prepare"),
        *(f"range ProfilerStep#{first + 1}", "range prepare"),
        "disable",
    ]


def test_sigusr2_starts_and_stops_a_trace_with_no_controller(job):
    folder = job.out / "signalled"
    for count in (1, 2):
        job.process.send_signal(signal.SIGUSR2)
        job.wait_for_steps(10)
        job.process.send_signal(signal.SIGUSR2)
        wait_for(lambda n=count: job.log.read_text().count("orch: wrote") == n, "the trace")

    assert len(list(folder.iterdir())) == 2
    (rank,) = orch_json("analyze", folder)["ranks"]
    assert rank["rank"] == 0
    assert len(rank["steps"]) >= 4


def test_sigusr2_leaves_a_session_alone(job):
    with AgentLink(job.pid) as link:
        arm(link)
        job.process.send_signal(signal.SIGUSR2)
        wait_for(lambda: "SIGUSR2 is ignored" in job.log.read_text(), "the note")
        job.wait_for_steps(12)
        wait_for(lambda: link.progress(0, 30).state == "recording", "the session", 20)
    wait_until_idle(job.pid)
