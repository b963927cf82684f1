"""A job with habits that an agent could harm. Usage: touchy.py OUT HABIT...

It trains until OUT/finish exists, checks that each habit had its usual effect, and exits with 5.
"""

import os
import sys

HABITS = set(sys.argv[2:])
if "gevent" in HABITS:
    __import__("gevent.monkey").monkey.patch_all()

import _thread  # noqa: E402
import builtins  # noqa: E402
import gc  # noqa: E402
import json  # noqa: E402
import signal  # noqa: E402
import socket  # noqa: E402
import threading  # noqa: E402
import time  # noqa: E402
import types  # noqa: E402
from pathlib import Path  # noqa: E402

import torch  # noqa: E402

OUT = Path(sys.argv[1])
model = torch.nn.Linear(8, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
signals, foreign_calls = [], []


def replace_everything():
    """Replace the standard library's functions, and note each call from another thread."""
    native_id = _thread.get_native_id
    own = native_id()

    def spy(name, function):
        def call(*args, **kwargs):
            if native_id() != own and "orch_agent" in (
                caller := sys._getframe(1).f_code.co_filename
            ):
                foreign_calls.append((name, caller))
            return function(*args, **kwargs)

        return call

    kinds = types.FunctionType, types.BuiltinFunctionType
    for module in (time, os, os.path, json, socket, threading, _thread):
        for name, value in list(vars(module).items()):
            if isinstance(value, kinds) and not name.startswith("_") and name != "fork":
                setattr(module, name, spy(name, value))
    builtins.open = spy("open", builtins.open)


def each_step(number):
    if "signals" in HABITS:
        signals.append("sent")
        os.kill(os.getpid(), signal.SIGTERM)
        gc.collect(0)
    if "fork" in HABITS and number % 20 == 0:
        if not (child := os.fork()):
            sys.exit(0)
        assert os.waitpid(child, 0)[1] == 0
    if "export" in HABITS and number % 5 == 0:
        assert "profiler" not in str(torch.jit.trace(model, torch.ones(8)).inlined_graph)


signal.signal(signal.SIGTERM, lambda *_: signals.pop())
if "coverage" in HABITS:
    measure = __import__("coverage").Coverage(data_file=None, omit=["*/site-packages/*"])
    measure.start()
if "mocks" in HABITS:
    replace_everything()

with (OUT / "losses-0").open("w", buffering=1) as losses:
    number = 0
    while not (OUT / "finish").exists():
        model(torch.randn(4, 8)).sum().backward()
        optimizer.step()
        each_step(number := number + 1)
        time.sleep(0.02)
        print(0, file=losses)

assert not foreign_calls, set(foreign_calls)
assert not signals
assert not signal.pthread_sigmask(signal.SIG_BLOCK, [])
if "threads" in HABITS:
    assert threading.enumerate() == [threading.current_thread()]
if "coverage" in HABITS:
    measure.stop()
    measure.report(file=sys.stderr)
sys.exit(5)
