"""`torch.cuda`, for a job on GPU 3 that never calls `set_device`."""

import contextlib
import os
import pickle
import threading
from collections import Counter, defaultdict
from time import monotonic_ns
from types import SimpleNamespace

import torch

from .allocator import Allocator
from .gpu import Gpu
from .kineto import Kineto

INDEX, GPU_BYTES, UUID = 3, 80 * 10**9, "aaaa-1111"


class Cuda:
    """`calls` has each call that is not the job's own work: its name, GPU and TEARDOWN_CUPTI."""

    def __init__(self, folder, rank, ranks):
        self.gpu = Gpu(folder, rank, ranks)
        self.kineto = Kineto(self, ranks)
        self.calls, self.counts = [], Counter()
        self.memory = defaultdict(Counter)
        self.allocator = Allocator(INDEX, GPU_BYTES, self.memory[INDEX])
        self.is_initialized = self.has_graphs = False
        self.capture = None
        self.error = None
        self._local = threading.local()

    @property
    def current(self):
        return getattr(self._local, "device", 0)

    @contextlib.contextmanager
    def device(self, index):
        before, self._local.device = self.current, index
        try:
            yield
        finally:
            self._local.device = before

    def note(self, name, index=None):
        index = self.current if index is None else index
        self.calls.append([name, index, os.environ.get("TEARDOWN_CUPTI")])

    def enter(self, name, *, spoils_captures=False):
        """Begin a call into the runtime. An error of the GPU's stays for good."""
        self.counts[name] += 1
        if spoils_captures and self.capture is not None:
            self.capture.is_spoiled = True
        self.kineto.on_call()
        if self.error:
            raise RuntimeError(f"CUDA error: {self.error}")

    def launch(self, call, kernels, is_collective=False):
        """Queue kernels, each a name and a duration, or add them to the graph being captured."""
        began_ns = monotonic_ns()
        self.enter(call)
        if self.capture is not None and self.capture.thread == threading.get_ident():
            self.capture.kernels += kernels
            return
        number = self.counts.total()
        queued = [self.gpu.push(name, ns, number, is_collective) for name, ns in kernels]
        self.kineto.add(call, began_ns, number, queued)

    def operator(self, name, duration_ns):
        """Run an operator that allocates its result. Like a real one, it makes 8 events."""
        with torch._C._profiler._RecordFunctionFast(name):
            _SMALL + 1
            self.memory[INDEX]["allocations"] += 1
            self.launch(
                "cudaLaunchKernel", [(f"{name.removeprefix('aten::')}_kernel", duration_ns)]
            )

    def all_reduce(self, duration_ns):
        kernel = "ncclDevKernel_AllReduce_Sum_f32_RING_LL", duration_ns
        with torch._C._profiler._RecordFunctionFast("c10d::allreduce_"):
            self.launch("cuLaunchKernelEx", [kernel], is_collective=True)

    def item(self):
        with torch._C._profiler._RecordFunctionFast("aten::_local_scalar_dense"):
            began_ns = monotonic_ns()
            self.enter("cudaStreamSynchronize")
            self.gpu.wait_for(self.gpu.last)
            self.kineto.add("cudaStreamSynchronize", began_ns, self.counts.total(), [])

    def stats(self, index):
        own = self.memory[index]
        return {
            "allocation": {"all": {"allocated": own["allocations"]}},
            "allocated_bytes": {"all": {"current": own["allocated"], "peak": own["peak"]}},
            "reserved_bytes": {"all": {"current": own["reserved"]}},
            "num_alloc_retries": own["retries"],
        }


_SMALL = torch.ones(1)


class Parameter(torch.nn.Parameter):
    device = torch.device("cuda", INDEX)


def install(folder, rank=0, ranks=1):
    cuda = Cuda(folder, rank, ranks)
    gpu, allocator = cuda.gpu, cuda.allocator

    class Stream:
        def __init__(self, index):
            self.index = self.cuda_stream = index

        def query(self):
            cuda.note("query", self.index)
            cuda.enter("cudaStreamQuery", spoils_captures=True)
            return gpu.is_done(gpu.last)

    class Event:
        def __init__(self, enable_timing=False):
            cuda.counts["Event"] += 1
            self._work, self._is_timed = None, enable_timing

        def record(self, stream=None):
            if (index := stream.index if stream else cuda.current) != INDEX:
                cuda.note("record", index)
            cuda.enter("cudaEventRecord", spoils_captures=True)
            self._work = gpu.push(None)

        def query(self):
            cuda.enter("cudaEventQuery", spoils_captures=True)
            return gpu.is_done(self._work)

        def elapsed_time(self, later):
            cuda.enter("cudaEventElapsedTime", spoils_captures=True)
            if not all(e._is_timed and e._work and gpu.is_done(e._work) for e in (self, later)):
                raise RuntimeError("Both events must be completed before calculating elapsed time.")
            return (later._work.end_ns - self._work.end_ns) / 1e6

    class Graph:
        def capture_begin(self):
            self.thread, self.kernels, self.is_spoiled = threading.get_ident(), [], False
            cuda.capture, cuda.has_graphs = self, True

        def capture_end(self):
            cuda.capture = None
            if self.is_spoiled:
                raise RuntimeError("CUDA error: operation failed due to an error during capture")

        def replay(self):
            cuda.launch("cudaGraphLaunch", self.kernels)

    def synchronize(index=None):
        cuda.note("synchronize", index)
        gpu.wait_for(gpu.last)

    def dump_recorder(collectives, stacks):
        cuda.note("dump")
        cuda.enter("cudaEventQuery", spoils_captures=True)
        return pickle.dumps({"entries": []})

    vars(torch.cuda).update(
        CUDAGraph=Graph,
        Event=Event,
        current_device=lambda: cuda.current,
        current_stream=lambda index=None: Stream(cuda.current if index is None else index),
        device=cuda.device,
        device_count=lambda: 8,
        get_device_properties=lambda index: SimpleNamespace(
            uuid=UUID if index == INDEX else f"number-{index}", total_memory=GPU_BYTES
        ),
        is_current_stream_capturing=lambda: (
            cuda.capture is not None and cuda.capture.thread == threading.get_ident()
        ),
        is_initialized=lambda: cuda.is_initialized,
        memory_stats_as_nested_dict=cuda.stats,
        memory_reserved=lambda index: cuda.memory[index]["reserved"],
        mem_get_info=lambda index: (allocator.free_bytes, GPU_BYTES),
        synchronize=synchronize,
        _lazy_call=lambda action: action(),
    )
    vars(torch._C).update(
        _cuda_attach_out_of_memory_observer=allocator.observers.append,
        _cuda_record_memory_history=allocator.record,
        _cuda_isHistoryEnabled=lambda: any(allocator.recordings[-1:]),
    )
    torch.cuda.memory._snapshot = allocator.snapshot
    torch._C._cuda_getCurrentRawStream = int
    torch._C._distributed_c10d._dump_nccl_trace = dump_recorder
    torch.version.cuda = "13.0"
    return cuda
