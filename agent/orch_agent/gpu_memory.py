"""Takes snapshots of torch's CUDA allocator: when it runs out of memory, and on request."""

from __future__ import annotations

from collections.abc import Iterator
from pickle import dumps
from typing import Any, Callable

from orch_agent import stacks, threads, torch_compat, torch_state
from orch_agent.errors import Refused, suppress_own
from orch_agent.native import thread, time
from orch_agent.patches import observed

_MAX_BYTES = 32 << 20
# A job may catch errors without end, so snapshots get this share of its time, after a first burst.
_TIME_SHARE, _BURST_S = 0.01, 2.0


class GpuMemory:
    """`progress` returns the step and the training thread, and `on_error` wakes the followers."""

    def __init__(
        self, progress: Callable[[], tuple[int, int | None]], on_error: Callable[[], None]
    ) -> None:
        self.errors = 0
        self.at_error = b""
        """The latest error's snapshot, pickled. It is empty if there was no time for one."""
        self.grown_bytes: int | None = None
        self.frames_until_s = 0.0
        self.is_wanted = False
        self._on_request = b""
        self._progress, self._on_error = progress, on_error
        self._is_attached = self._has_frames = self._is_switching = False
        self._job_records = False
        self._paid_until_s = 0.0

    def watch(self) -> None:
        def job_records(_: object) -> None:
            self._job_records |= not self._is_switching

        for owner, name in torch_compat.memory_recorders():
            setattr(owner, name, observed(getattr(owner, name), before=job_records))
        if torch_state.uses_cuda():
            is_recording = torch_compat.find("records_memory")
            self._job_records = is_recording is None or is_recording()
        elif when_cuda_starts := torch_compat.find("when_cuda_starts"):
            when_cuda_starts(self.attach)

    def attach(self) -> None:
        """Have torch tell of errors. Call it on a thread of the job's, once CUDA has started."""
        if not self._is_attached:
            self._is_attached = True
            with suppress_own(Exception):
                observer = torch_compat.untraced(lambda *figures: self._observe(*figures))
                torch_compat.find("attach_memory_observer")(observer)

    def set_frames(self, are_wanted: bool) -> None:
        """Start or stop recording each block's frames, unless the job has a say in that itself."""
        if are_wanted == self._has_frames or self._job_records:
            return
        self._has_frames, self._is_switching = are_wanted, True
        try:
            record = torch_compat.find("record_memory")
            record("state", context="state", stacks="python") if are_wanted else record(None)
        finally:
            self._is_switching = False

    def request(self, timeout_s: float) -> bytes:
        """Return a snapshot from between two steps, or from mid-step if none ends in time."""
        if not torch_state.uses_cuda():
            raise Refused("it uses no GPU")
        self._on_request, (step, _) = b"", self._progress()
        self.frames_until_s = max(self.frames_until_s, time.monotonic() + timeout_s)
        self.is_wanted = True
        threads.wait_until(lambda: bool(self._on_request), timeout_s if step else 0, 0.05)
        taken, self._on_request, self.is_wanted = self._on_request, b"", False
        return taken or self._snapshot({})

    def answer_request(self, device: int, peak_bytes: int | None) -> None:
        """Take the snapshot that was asked for. Call it on the training thread, between steps."""
        self.is_wanted = False
        free_bytes, total_bytes = torch_state.loaded().cuda.mem_get_info(device)
        notes = {"device": device, "free_bytes": free_bytes, "total_bytes": total_bytes}
        self._on_request = self._snapshot(
            {**notes, "is_between_steps": True, "peak_bytes": peak_bytes}
        )

    def _observe(self, device: int, asked_bytes: int, limit_bytes: int, free_bytes: int) -> None:
        """Called by torch before it raises. An exception from here would replace the job's."""
        with suppress_own(Exception):
            self.at_error, began_s = b"", time.monotonic()
            if self._paid_until_s - began_s > _BURST_S / _TIME_SHARE:
                self.errors += 1
                return
            total_bytes = torch_state.loaded().cuda.get_device_properties(device).total_memory
            self.at_error = self._snapshot(
                {
                    "device": device,
                    "asked_bytes": asked_bytes,
                    "free_bytes": free_bytes,
                    "total_bytes": total_bytes,
                    "allowed_bytes": limit_bytes if limit_bytes < total_bytes else None,
                    "frames": self._failing_frames(),
                }
            )
            cost_s = time.monotonic() - began_s
            self._paid_until_s = max(self._paid_until_s, began_s) + cost_s / _TIME_SHARE
            self.errors += 1
            self._on_error()

    def _failing_frames(self) -> list[dict[str, Any]]:
        """Return the stack in torch's form. Autograd's threads are called by the training one."""
        own, training = thread.get_ident(), self._progress()[1] or next(iter(threads.of_job()))
        frames = stacks.stack_of(own)
        if own != training and not any(name == "_bootstrap" for _, name, _ in frames[:1]):
            frames = stacks.stack_of(training) + frames
        return [{"filename": file, "name": name, "line": line} for file, name, line in frames[::-1]]

    def _snapshot(self, notes: dict[str, Any]) -> bytes:
        snapshot = torch_compat.find("memory_snapshot")()
        notes = {**notes, "step": self._progress()[0], "grown_bytes": self.grown_bytes}
        with suppress_own(Exception):
            notes["addresses"] = _addresses()
        snapshot["orch"] = notes
        if len(data := dumps(snapshot, 4)) > _MAX_BYTES:
            data = dumps({**snapshot, "device_traces": []}, 4)
        return data if len(data) <= _MAX_BYTES else b""


def _addresses() -> dict[str, list[int]]:
    """Return where the weights, their gradients and the optimizers' state lie on the GPU."""
    torch = torch_state.loaded()
    found = torch_state.instances(torch.nn.Parameter, torch.optim.Optimizer)
    optimizers = [vars(one) for one in found if issubclass(type(one), torch.optim.Optimizer)]
    weights = [one for one in found if issubclass(type(one), torch.nn.Parameter)]
    weights += [p for own in optimizers for g in own.get("param_groups", ()) for p in g["params"]]
    states = [state for own in optimizers for state in list(own.get("state", {}).values())]

    def on_gpu(values: list[Any]) -> Iterator[int]:
        for value in values:
            # A sharded tensor keeps its data in another, and a compiler's fake one has none.
            tensor = getattr(value, "_local_tensor", value)
            is_real = isinstance(tensor, torch.Tensor) and not hasattr(tensor, "fake_mode")
            if is_real and tensor.device.type == "cuda" and tensor.layout == torch.strided:
                yield tensor.data_ptr()

    with torch_compat.find("no_overrides")():
        return {
            "weights": list(on_gpu(weights)),
            "gradients": list(on_gpu([weight.grad for weight in weights if weight.is_leaf])),
            "optimizer_state": list(
                on_gpu([v for state in states if isinstance(state, dict) for v in state.values()])
            ),
        }
