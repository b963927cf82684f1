"""What the agent tells a worker about its process."""

from __future__ import annotations

import contextlib
import os
import platform
import sys
import threading
import time
import traceback
from typing import TYPE_CHECKING, Any

from orch_agent import history, torch_state
from orch_agent.capture import Capture

if TYPE_CHECKING:
    from orch_agent.agent import Agent

# /proc shows the environment at launch, but mp.spawn, Lightning and Ray Train set these later.
_VARIABLES = (
    "ORCH_JOB",
    "RANK",
    "LOCAL_RANK",
    "NODE_RANK",
    "WORLD_SIZE",
    "MASTER_ADDR",
    "MASTER_PORT",
)
_RECENT_BOUNDARIES = 32


def status(agent: Agent) -> dict[str, Any]:
    report: dict[str, Any] = {
        "environment": {name: os.environ[name] for name in _VARIABLES if name in os.environ},
        "time_ns": time.time_ns(),
        "step": agent.step,
        "step_source": agent.step_source,
        "thread_id": agent.thread_id,
        "native_thread_id": agent.native_thread_id,
        "boundaries": [
            history.boundary_json(boundary)
            for boundary in history.snapshot(agent.boundaries)[-_RECENT_BOUNDARIES:]
        ],
        "busy": agent.capture is not None and not agent.is_abandoned,
        "winding_down": agent.capture is not None and agent.is_abandoned,
        "torch_version": torch_state.version(),
    }
    # The job may be making or destroying its groups right now.
    with contextlib.suppress(Exception):
        c10d = torch_state.c10d()
        if c10d is not None:
            report.update(rank=c10d.get_rank(), world_size=c10d.get_world_size())
            report.update(groups=torch_state.group_ranks(), store=torch_state.rendezvous_store())
    return report


def progress(agent: Agent, capture: Capture) -> dict[str, Any]:
    opened = capture.first_step
    return {
        "state": capture.state,
        "step": agent.step + capture.plan.step_offset,
        "steps_done": 0 if opened is None else (capture.end_step or agent.step) - opened,
        "failures": capture.failures,
        "gpu_uuids": capture.gpu_uuids,
    }


def record(agent: Agent, capture: Capture | None) -> dict[str, Any]:
    """Steps and pauses around a capture, or the recent ones where there was none."""
    offset = capture.plan.step_offset if capture else 0
    boundaries = list(capture.boundaries) if capture else history.snapshot(agent.boundaries)
    since_ns = boundaries[0][1] if boundaries else 0
    gc_pauses = [pause for pause in history.snapshot(agent.gc.pauses) if pause[0] >= since_ns]
    steps = {
        name: getattr(capture, name, None) for name in ("lead_in_step", "first_step", "end_step")
    }
    timings = dict(capture.range_timings) if capture else {}
    return {
        "python_version": platform.python_version(),
        "torch_version": torch_state.version(),
        "step_source": agent.step_source,
        "thread_id": agent.thread_id,
        "groups": status(agent).get("groups", {}),
        "boundaries": [history.boundary_json(boundary, offset) for boundary in boundaries],
        **{name: None if step is None else step + offset for name, step in steps.items()},
        "gc_pauses": [history.pause_json(pause) for pause in gc_pauses],
        "own_pauses": [history.pause_json(pause) for pause in capture.pauses] if capture else [],
        "ranges": [
            {"name": name, "count": count, "total_ns": total_ns}
            for name, (count, total_ns) in timings.items()
        ],
        "ended_early": capture.ended_early if capture else None,
    }


def stacks() -> dict[str, Any]:
    """Every thread of the job, outermost frame first, for when py-spy may not attach."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    threads = [
        {
            "thread_id": thread_id,
            "name": names.get(thread_id),
            "frames": [
                {"file": frame.f_code.co_filename, "function": frame.f_code.co_name, "line": line}
                for frame, line in reversed(list(traceback.walk_stack(innermost)))
            ],
        }
        for thread_id, innermost in sys._current_frames().items()
        if not names.get(thread_id, "").startswith("orch-agent")
    ]
    return {"threads": threads}
