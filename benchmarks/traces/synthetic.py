"""Writes the trace of a made-up data-parallel GPU job, in Kineto's own layout, at any size.

The mix follows real traces: operators nested three deep, a launch, a kernel and two flow events
for each, memory events, and some 250 bytes an event.
"""

import json
from pathlib import Path

import numpy as np
from isal import igzip

_START_US = 4_458_677_000_000
_HOST, _AUTOGRAD = '"pid": 4000, "tid": 4000', '"pid": 4000, "tid": 4001'
_LOADER = "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"
_OPERATOR_US = 60
_OPERATORS_PER_BUCKET = 40
_KERNEL_ARGS = (
    '"queued": 0, "device": 0, "context": 1, "registers per thread": 32, "shared memory": 0,\n'
    '      "blocks per SM": 2.5, "warps per SM": 10.0, "grid": [200, 1, 1], "block": [128, 1, 1],\n'
    '      "est. achieved occupancy %%": 16'
)


class _Step:
    """One step's text, with a hole for each time and id."""

    def __init__(self, world_size: int, layers: int) -> None:
        self._world_size = world_size
        self._events: list[str] = []
        self._holes: list[tuple[float, bool]] = []
        self._ids = 0
        self.length_us = self._fill(layers)
        self._hole_columns = np.array(self._holes).T

    def text(self, index: int, rng: np.random.Generator) -> bytes:
        values, is_time = self._hole_columns
        times = _START_US + index * self.length_us + values + rng.random(len(values)) / 2
        holes = np.where(is_time, times, values + index * self._ids)
        text = ",\n".join(self._events) % tuple(holes.tolist())
        return text.replace("#NUMBER", f"#{index}").encode()

    def _fill(self, layers: int) -> int:
        self._slice("user_annotation", _LOADER, _HOST, 5, 200)
        now = 300
        for layer in range(layers):
            now = self._operator(f"aten::forward_{layer % 40}", _HOST, now)
        for layer in range(layers):
            name = f"autograd::engine::evaluate_function: Op{layer % 40}Backward0"
            now = self._operator(name, _AUTOGRAD, now)
            if (layer + 1) % _OPERATORS_PER_BUCKET == 0 or layer == layers - 1:
                now = self._all_reduce(now)
        self._slice("user_annotation", "Optimizer.step#SGD.step", _HOST, now + 500, 100)
        now = self._operator("aten::_foreach_add_", _HOST, now + 510) + 100
        self._slice("user_annotation", "ProfilerStep#NUMBER", _HOST, 0, now - 1)
        return now

    def _operator(self, name: str, place: str, now: int) -> int:
        for depth, label in enumerate((name, "aten::addmm", "aten::as_strided")):
            args = f'"Sequence number": {now}, "Fwd thread id": 0, "Ev Idx": {len(self._events)}'
            self._slice("cpu_op", label, place, now + 3 * depth, 50 - 20 * depth, args)
        self._holes.append((now + 18, True))
        self._events.append(
            f'  {{\n    "ph": "i", "cat": "cpu_instant_event", "s": "t", "name": "[memory]",\n'
            f'    {place},\n    "ts": %.3f,\n    "args": {{\n      "Total Reserved": 9437184000, '
            f'"Total Allocated": {now * 512}, "Bytes": 512, "Addr": 140021331853312, '
            '"Device Id": 0, "Device Type": 1\n    }\n  }'
        )
        kernel = (
            f"void at::native::vectorized_elementwise_kernel<4, Functor{now % 50}<float> >(int)"
        )
        self._launch(kernel, place, now + 20, 7, 40)
        return now + _OPERATOR_US

    def _all_reduce(self, now: int) -> int:
        args = (
            '"Collective name": "allreduce", "In msg nelems": 6553600, "Out msg nelems": 6553600, '
            f'"Group size": {self._world_size}, "dtype": "Float", "Process Group Name": "0"'
        )
        self._slice("cpu_op", "record_param_comms", _AUTOGRAD, now, 30, args)
        name = "ncclDevKernel_AllReduce_Sum_f32_RING_LL(ncclDevKernelArgsStorage<4096ul>)"
        self._launch(name, _AUTOGRAD, now + 10, 20, 400, f"{args}, ")
        return now + 40

    def _launch(
        self, name: str, place: str, now: int, stream: int, length_us: int, args: str = ""
    ) -> None:
        self._ids += 1
        device = f'"pid": 0, "tid": {stream}'
        kernel_args = f'{args}{_KERNEL_ARGS}, "stream": {stream}'
        for phase, category, label, where, at, length, extra in (
            ("s", "cuda_runtime", "cudaLaunchKernel", place, now, 8, '"cbid": 211'),
            ("f", "kernel", name, device, now + 15, length_us, kernel_args),
        ):
            self._slice(category, label, where, at, length, f'{extra}, "correlation": %d')
            self._holes += [(self._ids, False), (self._ids, False), (at, True)]
            self._events.append(
                f'  {{\n    "ph": "{phase}", "id": %d, {where}, "ts": %.3f,\n'
                '    "cat": "ac2g", "name": "ac2g", "bp": "e"\n  }'
            )

    def _slice(
        self,
        category: str,
        name: str,
        place: str,
        at: int,
        length_us: int,
        args: str = '"Ev Idx": 0',
    ) -> None:
        self._holes += [(at, True), (self._ids, False)]
        self._events.append(
            f'  {{\n    "ph": "X", "cat": "{category}", "name": "{name}", {place},\n'
            f'    "ts": %.3f, "dur": {length_us}.125,\n'
            f'    "args": {{\n      "External id": %d, {args}\n    }}\n  }}'
        )


def write_trace(
    path: Path, rank: int, world_size: int, size_bytes: float, layers: int = 300
) -> int:
    """Whole steps, gzipped, until the text reaches `size_bytes`. Returns the size of the text."""
    step, rng = _Step(world_size, layers), np.random.default_rng(rank)
    info = json.dumps({"backend": "nccl", "rank": rank, "world_size": world_size})
    with igzip.open(path, "wb", compresslevel=1) as out:
        out.write(f'{{\n  "schemaVersion": 1,\n  "distributedInfo": {info},\n'.encode())
        written = out.write(b'  "traceEvents": [\n' + step.text(1, rng))
        index = 1
        while written < size_bytes:
            index += 1
            written += out.write(b",\n" + step.text(index, rng))
        out.write(b'\n  ],\n  "baseTimeNanoseconds": 1767189312000000000\n}')
    return written
