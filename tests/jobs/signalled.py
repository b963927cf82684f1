"""Prints each signal that it gets, and exits with the status that it reads from its input."""

import os
import signal
import sys

for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP):
    signal.signal(number, lambda got, _: os.write(1, f"{signal.Signals(got).name}\n".encode()))
print(os.getpid(), flush=True)
sys.exit(int(sys.stdin.readline()))
