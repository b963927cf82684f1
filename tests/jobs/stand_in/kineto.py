"""Kineto's and CUPTI's part in a trace, with their faults and their costs."""

import json
import os
import threading
import time
from pathlib import Path

import torch

TEARDOWN_NS = 100_000_000
BUFFER_BYTES = 4 << 20
# For each event, on the H100's host, with shapes and without.
STOP_NS, SAVE_NS = {True: 11_500, False: 4_900}, {True: 4_300, False: 2_900}
EVENTS_PER_KERNEL = 8
_CPU, _CUDA = torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.CUDA


class Kineto:
    def __init__(self, cuda, ranks):
        self.cuda, self.ranks = cuda, ranks
        self.stops = self.teardowns = 0
        self.is_broken = False
        """CUPTI fails to start, as when another tool has it."""
        self._calls = self._kernels = None
        self._buffers = []
        self._is_teardown_due, self._torn_down_at_ns = False, 0
        self._has_gpu = self._has_shapes = False
        module = torch.autograd.profiler
        self._real = module._prepare_profiler, module._enable_profiler, module._disable_profiler
        vars(module).update(
            _prepare_profiler=self._prepare,
            _enable_profiler=self._enable,
            _disable_profiler=self._disable,
        )
        config = module.profile.config

        def noting_shapes(profile, *args, **kwargs):
            self._has_shapes = profile.record_shapes
            return config(profile, *args, **kwargs)

        module.profile.config = noting_shapes

    def on_call(self):
        """A teardown takes place in the next CUDA call, and breaks the graphs that exist."""
        if self._is_teardown_due:
            self._is_teardown_due, self._torn_down_at_ns = False, time.monotonic_ns() + TEARDOWN_NS
            self.teardowns += 1
            if self.cuda.has_graphs:
                self.cuda.error = "unspecified launch failure"

    def add(self, call, began_ns, correlation, kernels):
        if self._calls is not None:
            thread, now_ns = threading.get_native_id(), time.monotonic_ns()
            self._calls.append((call, thread, began_ns, now_ns, correlation))
            self._kernels += kernels
            if len(self._buffers) < 2:
                self._buffers.append(b"1" * BUFFER_BYTES)

    def _prepare(self, config, activities, **options):
        self.cuda.note("prepare")
        is_tearing_down = self._is_teardown_due or time.monotonic_ns() < self._torn_down_at_ns
        is_tearing_down |= os.environ.get("TEARDOWN_CUPTI") == "1"
        self._has_gpu = _CUDA in activities and not (is_tearing_down or self.is_broken)
        self._real[0](config, {_CPU})

    def _enable(self, config, activities):
        self.cuda.note("enable")
        self._real[1](config, {_CPU})
        if self._has_gpu and self._calls is None:
            # A trace holds the kernels that were already queued, without their launches.
            gpu = self.cuda.gpu
            self._calls, self._kernels = [], [w for w in gpu.pending if not gpu.is_done(w)]

    def _disable(self):
        self.cuda.note("disable")
        began_ns = time.monotonic_ns()
        ended = [work for work in self._kernels or () if work.name and self.cuda.gpu.is_done(work)]
        result = Result(self, self._real[2](), self._calls or [], ended, self._has_shapes)
        self._calls = self._kernels = None
        self._buffers = []
        self._is_teardown_due = os.environ.get("TEARDOWN_CUPTI") == "1"
        result.take_as_long_as(STOP_NS, began_ns)
        return result


class Result:
    def __init__(self, kineto, real, calls, kernels, has_shapes):
        self._kineto, self._real, self._calls, self._kernels = kineto, real, calls, kernels
        self._has_shapes = has_shapes
        self._number = kineto.stops = kineto.stops + 1

    def __getattr__(self, name):
        return getattr(self._real, name)

    def __del__(self):
        self._kineto.cuda.note("free")

    def take_as_long_as(self, costs_ns, began_ns):
        due_ns = began_ns + costs_ns[self._has_shapes] * EVENTS_PER_KERNEL * len(self._calls)
        self._kineto.cuda.gpu.spinner.hold(due_ns - time.monotonic_ns())

    def events(self):
        names = [*(call[0] for call in self._calls), *(work.name for work in self._kernels)]
        return [*self._real.events(), *map(_Named, names)]

    def save(self, path):
        self._kineto.cuda.note("save")
        began_ns = time.monotonic_ns()
        self._real.save(path)
        head, mark, rest = Path(path).read_text().partition('"traceEvents": [')
        base_ns = json.loads(f"{head}{mark}]}}")["baseTimeNanoseconds"]
        added = "".join(f"{json.dumps(event)}," for event in self._gpu_events(base_ns))
        Path(path).write_text(head + mark + added + rest)
        self.take_as_long_as(SAVE_NS, began_ns)

    def _gpu_events(self, base_ns):
        offset_ns = max(time.time_ns() - time.monotonic_ns() for _ in range(3)) - base_ns
        # Kineto converts CUPTI's times as it saves, with the clock of the latest trace.
        has_times = self._number == self._kineto.stops

        def event(category, name, track, start_ns, end_ns, **args):
            times = (
                ((start_ns + offset_ns) / 1e3, (end_ns - start_ns) / 1e3) if has_times else (0, 0)
            )
            keys = "ph", "cat", "name", "pid", "tid", "ts", "dur", "args"
            return dict(zip(keys, ("X", category, name, *track, *times, args), strict=True))

        for name, thread, start_ns, end_ns, number in self._calls:
            track = os.getpid(), thread
            yield event("cuda_runtime", name, track, start_ns, end_ns, correlation=number)
        group = {
            "Collective name": "allreduce",
            "Process Group Name": "0",
            "Process Group Ranks": str(list(range(self._kineto.ranks))),
        }
        for work in self._kernels:
            stream, args = (16, group) if work.collective else (7, {})
            args = {"stream": stream, "correlation": work.correlation, "grid": [64, 1, 1], **args}
            yield event("kernel", work.name, (3, stream), work.start_ns, work.end_ns, **args)


class _Named:
    def __init__(self, name):
        self.name, self.flops = lambda: name, int
