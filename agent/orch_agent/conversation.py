"""The requests that a worker can make of the agent, and the replies to them."""

from __future__ import annotations

import sys
from binascii import b2a_base64
from os import environ

from orch_agent import (
    cuda,
    dynamo,
    files,
    raised,
    role,
    stacks,
    threads,
    timing,
    torch_compat,
    torch_state,
)
from orch_agent.agent import Agent
from orch_agent.capture import Capture
from orch_agent.errors import Refused, describe
from orch_agent.history.keeper import Keeper
from orch_agent.link import protocol
from orch_agent.link.protocol import CapturePlan, Message
from orch_agent.native import Socket, posix, time
from orch_agent.probes.base import Row
from orch_agent.timing import Clock

# A worker asks for progress several times a second, so this much silence means that it is gone.
_SILENCE_TIMEOUT_S = 60
# A rank that issues no collective for this long is taken to be running none.
_QUIET_S = 0.25
# /proc shows the environment at launch, but mp.spawn, Lightning and Ray Train set these later.
_VARIABLES = (
    "ORCH_JOB",
    "ORCH_ROLE",
    protocol.LAUNCH_VARIABLE,
    "RANK",
    "LOCAL_RANK",
    "NODE_RANK",
    "WORLD_SIZE",
    "MASTER_ADDR",
    "MASTER_PORT",
)
_RECENT_BOUNDARIES, _CYCLE_BOUNDARIES = 32, 256
_LONGEST_WAIT_S, _MAX_MARKS = 30, 8
_STALLED_NS = 1_000_000_000
_PULSE_BOUNDARIES, _PULSE_FRAMES, _LONGEST_PULSE_S = 8, 128, 5


def serve(agent: Agent, connection: Socket) -> None:
    """Answer a worker's requests until the connection closes or falls silent."""
    Conversation(agent, connection).run()


class Conversation:
    """One worker's connection. The method `op_NAME` answers the request whose `op` is NAME.

    A capture lasts only as long as the connection that armed it.
    """

    def __init__(self, agent: Agent, connection: Socket) -> None:
        self._agent = agent
        self._connection = connection
        self._capture: Capture | None = None
        self._clock = Clock()
        self._counts_forwards = False
        self._allows_tracer = False

    def run(self) -> None:
        self._connection.settimeout(_SILENCE_TIMEOUT_S)
        try:
            while True:
                self._send(self._answer(protocol.receive(self._connection)))
        finally:
            self._agent.farewell.followers.pop(self, None)
            if self._allows_tracer:
                stacks.allow_tracer(0)
            if self._capture is not None:
                self._agent.release(self._capture)
            if self._counts_forwards:
                self._agent.stop_counting_forwards()

    def _send(self, message: Message) -> None:
        protocol.send(self._connection, {**message, "protocol": protocol.VERSION})

    def _answer(self, raw: bytes) -> Message:
        try:
            request = protocol.decode(raw)
            if request.get("protocol") != protocol.VERSION:
                raise Refused("the job's agent is from another release of orch")
            reply: Message = getattr(self, f"op_{request['op']}")(request)
        except Exception as error:
            return {"error": describe(error)}
        return reply

    def op_status(self, request: Message) -> Message:
        return _status(self._agent, self._clock)

    def op_count_forwards(self, request: Message) -> Message:
        self._counts_forwards = True
        self._agent.count_forwards()
        return {}

    def op_renumber(self, request: Message) -> Message:
        """Raise the step count to that of the ranks whose agents were injected earlier."""
        self._agent.renumber_by = max(int(request["by"]), 0)
        return {}

    def op_arm(self, request: Message) -> Message:
        self._capture = self._agent.arm(CapturePlan(**request["plan"]), self._clock)
        return {"late": self._capture is None}

    def op_progress(self, request: Message) -> Message:
        capture = self._armed()
        capture.wait_for_end(min(float(request.get("wait_s", 0)), 1))
        return _progress(self._agent, capture)

    def op_end(self, request: Message) -> Message:
        self._armed().ask_to_end(None)
        return {}

    def op_collect(self, request: Message) -> Message:
        """Send the files' kinds and sizes, then their bytes, and reply with the progress."""
        capture = self._armed()
        paths = self._agent.export(capture)
        self._send({"files": {kind: posix.stat(path).st_size for kind, path in paths.items()}})
        for path in paths.values():
            for block in files.blocks(path):
                self._connection.sendall(block)
        self._agent.free(capture)
        return _progress(self._agent, capture)

    def op_record(self, request: Message) -> Message:
        return _record(self._agent, self._capture, self._clock)

    def op_history(self, request: Message) -> Message:
        """Reply with the run's history, or where none is kept, with one of the recent steps."""
        history = self._agent.history or Keeper(self._agent.probes, self._agent.gc)
        record = history.to_json(Clock(), with_stacks=request.get("stacks", True))
        found = self._agent.resumption
        return {
            **record,
            "is_recent_only": history is not self._agent.history,
            "startup": self._agent.startup,
            "does": self._agent.role.does(self._agent.step_source),
            "resumed": None if found.step is None else [found.step, found.is_by_optimizer],
        }

    def op_keep_startup(self, request: Message) -> Message:
        """Keep a follower's account of the start-up, unless another saw more of it."""
        given = [request["startup"], *filter(None, [self._agent.startup])]
        self._agent.startup = max(given, key=lambda one: sum(one["seconds"].values()))
        return {}

    def op_pulse(self, request: Message) -> Message:
        """Reply after `wait_s`, or as soon as Python begins to exit."""
        self._agent.farewell.follow(self, request["store_mark"])
        self._agent.farewell.wait(min(float(request["wait_s"]), _LONGEST_PULSE_S))
        return _pulse(self._agent, Clock())

    def op_memory(self, request: Message) -> Message:
        """Reply with a snapshot of GPU memory: a new one, or with no `wait_s`, the last error's."""
        memory, wait_s = self._agent.memory, min(float(request["wait_s"]), _LONGEST_WAIT_S)
        errors, data = memory.errors, memory.request(wait_s) if wait_s else memory.at_error
        return {"dumps": [b2a_base64(data, newline=False).decode()], "errors": errors}

    def op_stacks(self, request: Message) -> Message:
        return stacks.snapshot()

    def op_sample_stacks(self, request: Message) -> Message:
        return stacks.sample(float(request["duration_s"]), float(request["rate_hz"]), self._clock)

    def op_allow_tracer(self, request: Message) -> Message:
        """Let the worker's py-spy read this process, for as long as the connection lasts."""
        pid, _ = protocol.peer(self._connection)
        if pid:
            self._allows_tracer = True
            stacks.allow_tracer(pid)
        return {}

    def op_flight_recorder(self, request: Message) -> Message:
        """Dump the flight recorders, unless collectives run or a CUDA graph is being captured.

        Beside collectives a dump reads freed memory. It also queries CUDA events from this thread.
        """

        def dump() -> list[bytes]:
            with cuda.selected(self._agent.gpu()):
                return torch_compat.flight_recorders()

        if torch_state.has_parents_groups():
            return {"dumps": []}
        sequences = self._agent.probes.sequences
        before = sequences.read_all()
        time.sleep(0 if self._agent.farewell.has_begun else _QUIET_S)
        dumps = self._agent.graphs.outside_capture(dump) if sequences.read_all() == before else []
        return {"dumps": [b2a_base64(raw, newline=False).decode() for raw in dumps or ()]}

    def _armed(self) -> Capture:
        if self._capture is None:
            raise Refused("no capture is armed")
        return self._capture


def _status(agent: Agent, clock: Clock) -> Message:
    recent = agent.probes.latest(_RECENT_BOUNDARIES)
    return {
        "environment": {name: environ[name] for name in _VARIABLES if name in environ},
        "time_ns": clock.now_ns(),
        "step": agent.step,
        "step_source": agent.step_source,
        "thread_id": agent.thread_id,
        "native_thread_id": agent.native_thread_id,
        "boundaries": [agent.probes.to_json(boundary, clock) for boundary in recent],
        "busy": agent.capture is not None and not agent.is_abandoned,
        "winding_down": agent.capture is not None and agent.is_abandoned,
        "torch_version": torch_state.version(),
        "torch_problems": agent.torch_problems,
        "on_gpu": agent.probes.subject.gpu is not None,
        "allocations_per_step": agent.probes.per_step("gpu_allocations"),
        "skipped_updates": agent.probes.subject.skipped_updates,
        "handling": _handling(agent, recent),
        "does": agent.role.does(agent.step_source),
        "task": role.task(),
        "ray_job": role.ray_job(),
        "cycle_s": _cycle_s(agent.probes.latest(_CYCLE_BOUNDARIES)),
        **torch_state.distributed(),
    }


def _cycle_s(boundaries: list[Row]) -> float | None:
    """Return the longest time from one of the longest recent steps to the next."""
    times_ns: list[int] = [row["time_ns"] for row in boundaries]
    steps = [(b - a, b) for a, b in zip(times_ns, times_ns[1:])]
    longest_ns = max(steps, default=(0, 0))[0]
    ends_ns = times_ns[:1] + [end for length, end in steps if 2 * length >= longest_ns]
    return max((b - a) / 1e9 for a, b in zip(ends_ns, ends_ns[1:])) if steps else None


def _working_stack(agent: Agent) -> list[stacks.Frame]:
    """Return the training thread's stack. A server may run its model on any thread."""
    is_server = agent.thread_id is None and agent.role.does(None) == "infers"
    return (is_server and stacks.model_stack()) or stacks.stack_of(_training_thread(agent))


def _training_thread(agent: Agent) -> int:
    return agent.thread_id or next(iter(threads.of_job()), 0)


def _handling(agent: Agent, recent: list[Row]) -> Message | None:
    """Return the exception that a rank which has stalled is in the midst of, if any."""
    if recent and time.monotonic_ns() - recent[-1]["time_ns"] < _STALLED_NS:
        return None
    return raised.being_handled(_training_thread(agent))


def _pulse(agent: Agent, clock: Clock) -> Message:
    recent = agent.probes.latest(_PULSE_BOUNDARIES)
    is_exiting = agent.farewell.has_begun
    return {
        "time_ns": clock.now_ns(),
        "step": agent.step,
        "boundaries": [agent.probes.to_json(boundary, clock) for boundary in recent],
        "frames": [] if is_exiting else _working_stack(agent)[-_PULSE_FRAMES:],
        **(agent.history.memory() if agent.history else {}),
        "is_exiting": is_exiting,
        "raised": agent.farewell.exception,
        "handling": None if is_exiting else _handling(agent, recent),
        "first_step_ns": agent.first_step_ns and clock.unix_ns(agent.first_step_ns),
        "step_descriptor": agent.farewell.step_descriptor,
        "store_marks": list(filter(None, list(agent.farewell.followers.values())))[:_MAX_MARKS],
        **torch_state.world(),
        "memory_errors": agent.memory.errors,
        "does": agent.role.does(agent.step_source),
    }


def _progress(agent: Agent, capture: Capture) -> Message:
    opened = capture.first_step
    return {
        "state": capture.state,
        "step": agent.step + capture.plan.step_offset,
        "steps_done": 0 if opened is None else (capture.end_step or agent.step) - opened,
        "failures": capture.failures,
        "gpu_uuids": capture.gpu_uuids,
    }


def _record(agent: Agent, capture: Capture | None, clock: Clock) -> Message:
    """Return the steps and pauses around a capture, or the recent ones where there was none."""
    offset = capture.plan.step_offset if capture else 0
    boundaries = list(capture.boundaries) if capture else timing.snapshot(agent.probes.boundaries)
    since_ns = boundaries[0]["time_ns"] if boundaries else 0
    gc_pauses = [pause for pause in agent.gc.pauses() if pause[0] >= since_ns]
    own_pauses = list(capture.pauses) if capture else []
    steps = {
        name: getattr(capture, name, None) for name in ("lead_in_step", "first_step", "end_step")
    }
    timings = dict(capture.range_timings) if capture else {}
    return {
        "python_version": sys.version.split()[0],
        "torch_version": torch_state.version(),
        "step_source": agent.step_source,
        "thread_id": agent.thread_id,
        "groups": torch_state.distributed().get("groups", {}),
        "boundaries": [agent.probes.to_json(boundary, clock, offset) for boundary in boundaries],
        **{name: None if step is None else step + offset for name, step in steps.items()},
        "gc_pauses": [timing.pause_json(pause, clock) for pause in gc_pauses],
        "own_pauses": [timing.pause_json(pause, clock) for pause in own_pauses],
        "ranges": [
            {"name": name, "count": count, "total_ns": total_ns}
            for name, (count, total_ns) in timings.items()
        ],
        "on_gpu": agent.probes.subject.gpu is not None,
        "setup": {**torch_state.setup(), **agent.probes.threads.setup},
        "dynamo": dynamo.notes(),
        "threads": agent.probes.threads.others() if capture else [],
        "ended_early": capture.ended_early if capture else None,
    }
