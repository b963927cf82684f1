"""torch's caching allocator, with one block to a segment. It runs out as an H100's was seen to."""

import itertools
import sys
import weakref

import torch

CONTEXT_BYTES = 700 << 20


class Allocator:
    def __init__(self, index, total_bytes, counters):
        self.index, self.total_bytes, self.counters = index, total_bytes, counters
        self.observers, self.recordings, self.snapshots = [], [], 0
        self._live = {}
        self._addresses = itertools.count(0x7F00 << 32, -total_bytes)

    @property
    def free_bytes(self):
        return self.total_bytes - CONTEXT_BYTES - self.counters["reserved"]

    def allocate(self, size):
        """Return a tensor that holds a block for as long as it lives."""
        counters = self.counters
        if size > self.free_bytes + counters["reserved"] - counters["allocated"]:
            counters["reserved"] = counters["allocated"]
            for observer in self.observers:
                observer(self.index, size, self.total_bytes, self.free_bytes)
            raise torch.OutOfMemoryError(self._message(size))
        tensor = torch.zeros(1).as_subclass(Allocated)
        tensor.address = next(self._addresses)
        is_recording = self.recordings and self.recordings[-1]
        self._live[tensor.address] = size, list(_frames()) if is_recording else []
        counters["allocated"] += size
        counters["allocations"] += 1
        for name in "peak", "reserved":
            counters[name] = max(counters[name], counters["allocated"])
        weakref.finalize(tensor, self._free, tensor.address)
        return tensor

    def record(self, enabled, *_):
        self.recordings.append(enabled)

    def snapshot(self):
        self.snapshots += 1
        live = list(self._live.items())
        blocks = [(at, size, "active_allocated", frames) for at, (size, frames) in live]
        if cached := self.counters["reserved"] - self.counters["allocated"]:
            blocks.append((0, cached, "inactive", []))
        segments = [
            {
                "device": self.index,
                "address": address,
                "total_size": size,
                "segment_pool_id": (0, 0),
                "blocks": [{"size": size, "state": state, "frames": frames}],
            }
            for address, size, state, frames in blocks
        ]
        return {"segments": segments, "device_traces": [[]] * 8}

    def _free(self, address):
        self.counters["allocated"] -= self._live.pop(address)[0]

    def _message(self, size):
        def text(count):
            return f"{count / 2**30:.2f} GiB"

        return (
            f"CUDA out of memory. Tried to allocate {text(size)}. GPU {self.index} has a total "
            f"capacity of {text(self.total_bytes)} of which {text(self.free_bytes)} is free. "
            f"Including non-PyTorch memory, this process has "
            f"{text(self.total_bytes - self.free_bytes)} memory in use. Of the allocated memory "
            f"{text(self.counters['allocated'])} is allocated by PyTorch, and 0 bytes is reserved "
            "by PyTorch but unallocated."
        )


class Allocated(torch.Tensor):
    device = torch.device("cuda")

    def data_ptr(self):
        return self.address


def _frames():
    frame = sys._getframe(2)
    while frame:
        code = frame.f_code
        yield {"filename": code.co_filename, "name": code.co_name, "line": frame.f_lineno}
        frame = frame.f_back
