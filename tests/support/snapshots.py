"""Builds snapshots in the form of torch's CUDA allocator's."""

import itertools

TORCH = "/env/lib/python3.11/site-packages/torch"
GB, MB = 1 << 30, 1 << 20
_FRAMES = {}


def stack(*texts):
    """Frames from `file:line:function`, outermost first. As in torch, equal ones are one object."""
    for text in texts:
        file, line, name = text.replace("torch/", f"{TORCH}/").split(":")
        _FRAMES.setdefault(text, {"filename": file, "name": name, "line": int(line)})
    return [_FRAMES[text] for text in reversed(texts)]


CALL = "torch/nn/modules/module.py:1:_call_impl"
WEIGHT = stack("/job/train.py:3:<module>", "torch/nn/modules/module.py:9:_apply")
STATE = stack("/job/train.py:12:train", "torch/optim/adam.py:178:_init_group")


def in_model(line, *inner, caller="/job/train.py:10:train"):
    return stack(caller, CALL, f"/job/model.py:{line}:forward", *inner)


def one_pass(size, layers=12, **options):
    """An embedding's output, and what the lines of each layer keep."""
    outside = [(size, in_model(line, **options)) for line in (20, 21, 29)]
    inside = [(size, in_model(25, CALL, f"/job/model.py:{n}:forward", **options)) for n in range(5)]
    return outside + inside * layers


def model(size, layers=12):
    return [(size, WEIGHT)] * layers + [(size, STATE)] * 2 * layers


def snapshot(blocks, holes=(), events=(), device=0, **more):
    """Each block, a size and its frames, gets a segment. `holes` are added to the last ones."""
    addresses = itertools.count(1 << 46, -(1 << 36) // 64)
    spare = [0] * (len(blocks) - len(holes)) + list(holes)
    segments = [
        {
            "device": device,
            "address": next(addresses),
            "total_size": size + hole,
            "segment_pool_id": (0, 0),
            "blocks": [{"size": size, "state": "active_allocated", "frames": frames}]
            + [{"size": hole, "state": "inactive", "frames": []}] * bool(hole),
        }
        for (size, frames), hole in zip(blocks, spare, strict=True)
    ]
    return {"segments": segments, "device_traces": [[]] * device + [list(events)], **more}


def error(asked=GB):
    return {"action": "oom", "size": asked, "device_free": 0, "frames": []}


def steps(count, blocks, address=1 << 20):
    """The events of steps that allocate these blocks and free them again."""
    for _ in range(count):
        for action in "alloc", "free_completed":
            for at, (size, frames) in enumerate(blocks):
                yield {"action": action, "addr": address + at, "size": size, "frames": list(frames)}
