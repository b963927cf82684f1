"""Runs the samplers that work inside one rank, such as torch.profiler, through its agent."""

import contextlib
import functools
import gzip
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec

from orch_agent.link.protocol import CapturePlan
from orch_analysis.schema.history import RANK_HISTORY
from orch_analysis.stacks.waits import is_read
from orch_analysis.wording import counted
from orch_storage.files import write_whole
from orch_storage.manifest import SamplerResult
from orch_workers.agent_link import AgentError, AgentLink, AgentStatus, CaptureProgress
from orch_workers.capture.task import BusyError, StepWindow
from orch_workers.host import proc
from orch_workers.samplers import agent_files
from orch_workers.samplers.base import OK, SamplerKind, Target, failed, partial, skipped
from orch_workers.spec import SessionSpec

NO_AGENT = "the job has no agent"
NO_STEPS = "the rank made no steps"

_POLL_S, _POLL_UNTIL_BEGUN_S = 0.25, 0.03
_EXIT_GRACE_S = 2
# The verdict waits for these, so they are few.
_STEPS_AFTER = 4
_LONGEST_WAIT_AFTER_S = 5
_ENOUGH_STEPS = 3
_STATES, _MAX_LOOKS = (("asleep", "nanosleep"), ("locked", "futex")), 5000


class RankCapture:
    """One rank's capture. It follows steps, so it is armed beforehand and ends by itself."""

    def __init__(self, spec: SessionSpec, target: Target) -> None:
        self._spec, self._target = spec, target
        self._profilers = [kind for kind in spec.active_samplers if kind.runs_in_rank]
        self._link: AgentLink | None = None
        self._window: StepWindow | None = None
        self._end_asked = False
        self._collected_at: AgentStatus | None = None
        self.progress: CaptureProgress | None = None
        self.problem: str | None = None
        self.ended = threading.Event()

    @property
    def is_armed(self) -> bool:
        return self._window is not None

    @property
    def has_begun(self) -> bool:
        """Return whether its window has opened."""
        return self.progress is not None and self.progress.state in ("recording", "ended")

    def connect(self) -> None:
        if self._target.process.has_agent:
            with self._noting_failure():
                self._link = AgentLink(self._target.process.pid)
        status = self.status()
        if status and status.busy and self._profilers:
            raise BusyError(f"rank {self._target.record.rank} is in another capture")

    def save_history(self) -> None:
        """Store the run's history as it now stands."""
        with self._noting_failure():
            if self._link:
                data = gzip.compress(msgspec.json.encode(self._link.history()))
                write_whole(self._target.folder / RANK_HISTORY, data)

    def status(self, *, count_forwards: bool = False) -> AgentStatus | None:
        with self._noting_failure():
            part = self._target.process.part
            if self._link and count_forwards and self._profilers and (not part or part.leads):
                self._link.count_forwards()
            return self._link.status() if self._link else None
        return None

    def arm(self, window: StepWindow) -> bool:
        """Return False if the window is too near. A rank that fails is left out instead."""
        offset = window.offsets.get(self._target.record.rank)
        if self._link is not None and offset is not None:
            with self._noting_failure():
                if not self._link.arm(self._plan(window, offset)):
                    return False
                self._window = window
        return True

    def follow(self) -> None:
        threading.Thread(target=self._follow, daemon=True).start()

    def ask_to_end(self) -> None:
        self._end_asked = True

    def collect(self) -> None:
        """Fetch the files, once the window has closed, and the record of the steps around it."""
        link, record = self._link, self._target.record
        if link is None:
            return
        with self._noting_failure():
            if self._window and self.progress and self.progress.state == "ended":
                save = functools.partial(agent_files.save, self._target.folder, record.rank)
                self.progress = link.collect(save, self._spec.max_disk_bytes, self._patience_s)
                self._collected_at = link.status()
            record.agent = link.record()

    def record_later_steps(self) -> None:
        """Wait for a few steps after `collect`, which show whether the rank has recovered."""
        link, status = self._link, self._collected_at
        if not (link and status and status.step_s and 2 * status.step_s <= _LONGEST_WAIT_AFTER_S):
            return
        deadline_s = time.monotonic() + min(_LONGEST_WAIT_AFTER_S, 2 * _STEPS_AFTER * status.step_s)
        with self._noting_failure():
            goal = status.step + _STEPS_AFTER
            while link.status().finished_step < goal and time.monotonic() < deadline_s:
                time.sleep(min(max(status.step_s / 4, 0.01), _POLL_S))
            self._target.record.agent = link.record()

    def look(self) -> None:
        """Note what the kernel has a role's main thread doing. A stack cannot show a bare wait."""
        record, states = self._target.record, self._target.record.thread_states
        if record.part and sum(map(len, states.values())) < _MAX_LOOKS:
            where = proc.kernel_wait(Path(f"/proc/{record.pid}")) or ""
            state = next((name for name, word in _STATES if word in where), "running")
            states.setdefault("reading" if is_read(where) else state, []).append(time.time_ns())

    def keep_alive(self) -> None:
        """Speak to an agent that is not capturing, since it drops a link that stays silent."""
        if not self.is_armed:
            self.status()

    def close(self) -> None:
        if self._link:
            self._link.close()

    def results(self) -> dict[str, SamplerResult]:
        return {kind.name: self._result(kind) for kind in self._profilers}

    @property
    def _patience_s(self) -> float:
        """Return how long to wait for the agent, which is silent while a trace is written."""
        return 15 + 5 * self._spec.max_pause_s

    def _plan(self, window: StepWindow, offset: int) -> CapturePlan:
        """Return the plan, with every option of the spec that it has a field for."""
        options = self._spec.model_dump(include=set(CapturePlan._fields))
        return CapturePlan(first_step=window.first_step - offset, **options)._replace(
            step_offset=offset,
            steps=window.steps,
            duration_s=window.duration_s,
            deadline_s=window.deadline_s,
            profilers=tuple(self._spec.in_process_samplers),
            max_bytes=self._spec.max_disk_bytes,
        )

    def _follow(self) -> None:
        assert self._link
        assert self._window
        step, stepped_s = None, time.monotonic()
        with self._noting_failure():
            while self.progress is None or self.progress.state != "ended":
                if self._end_asked:
                    self._link.end(self._patience_s)
                poll_s = _POLL_S if self.has_begun else _POLL_UNTIL_BEGUN_S
                self.progress = self._link.progress(poll_s, self._patience_s)
                self._target.record.gpu_uuids = self.progress.gpu_uuids
                if self.progress.step != step:
                    step, stepped_s = self.progress.step, time.monotonic()
                elif time.monotonic() - stepped_s > self._window.stall_s:
                    raise AgentError(
                        f"{NO_STEPS} for {self._window.stall_s:.0f} s: `orch hang` says why"
                    )
        self.ended.set()

    def _result(self, kind: SamplerKind) -> SamplerResult:
        agent, process = self._target.record.agent, self._target.process
        if process.agent_mismatch:
            return skipped(process.agent_mismatch)
        if process.part and not process.part.leads:
            return skipped("its role is only sampled")
        if not process.has_agent:
            return failed("the agent was not injected") if self._spec.inject else skipped(NO_AGENT)
        if kind.needs_torch and agent and agent.torch_version is None:
            return skipped("the job does not use torch")
        if process.part and process.part.serves and not (self.is_armed or self.problem):
            return skipped("it had no work that could be traced")
        if self.progress and kind.name in self.progress.failures:
            return failed(self.progress.failures[kind.name])
        if not self._has_output(kind):
            early = agent and agent.ended_early
            return failed(self.problem or (f"nothing was recorded: {early}" if early else NO_STEPS))
        if agent is None:
            return partial(self.problem or "the agent gave no record of its steps")
        steps = (agent.end_step or 0) - (agent.first_step or 0)
        chose_window = self._spec.steps or self._spec.duration_s
        # A GPU's steps are regular, so one is enough where no more fit the budget.
        is_enough = steps >= _ENOUGH_STEPS or (agent.on_gpu and agent.reached_a_limit)
        if agent.ended_early and (chose_window or not is_enough):
            return partial(f"it ended after {counted(steps, 'step')}: {agent.ended_early}")
        return OK

    def _has_output(self, kind: SamplerKind) -> bool:
        """Return whether it left a file or, for a sampler that writes none, ran to its end."""
        if kind.files:
            return any(any(self._target.folder.glob(pattern)) for pattern in kind.files)
        agent = self._target.record.agent
        return agent is not None and agent.end_step is not None

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except AgentError as error:
            if self.problem is None:
                self.problem = "the process exited" if self._has_exited(error) else str(error)

    def _has_exited(self, error: AgentError) -> bool:
        """Return whether the rank is gone, allowing for its sockets closing a moment earlier."""
        is_closed = isinstance(error.__cause__, ConnectionError)
        deadline_s = time.monotonic() + (_EXIT_GRACE_S if is_closed else 0)
        while self._target.process.is_running():
            if time.monotonic() >= deadline_s:
                return False
            time.sleep(0.05)
        return True
