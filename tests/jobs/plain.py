"""Plain Python that computes for a quarter of its time and sleeps for the rest."""

import time


def crunch(until_s):
    while time.monotonic() < until_s:
        sum(range(1000))


def rest():
    time.sleep(0.03)


if __name__ == "__main__":
    print("ready", flush=True)
    while True:
        crunch(time.monotonic() + 0.01)
        rest()
