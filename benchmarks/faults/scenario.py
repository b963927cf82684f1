"""The jobs that the benchmark runs. Every choice follows from a seed."""

import random
from collections.abc import Callable

from msgspec import Struct

MODELS = ("mlp", "cnn", "transformer")


class Fault(Struct, kw_only=True):
    kind: str
    ranks: list[int]
    size: float
    """The time that it adds, as a share of a healthy step."""
    style: str = "sleep"
    """How it takes that time: `sleep` or `spin`, or one of its kind's own ways."""
    period: int = 1
    """It strikes once in this many steps, that much harder."""


class Scenario(Struct, kw_only=True):
    label: str
    seed: int
    world_size: int
    model: str
    strategy: str
    """`ddp`, `fsdp`, `pipeline` (torch's 1F1B schedule) or `sendrecv` (written by hand)."""
    loader_workers: int = 0
    pinned: bool = False
    faults: list[Fault] = []


# For each kind of fault: the cause that should be found, and the function that holds it.
TRUTH = {
    "data": ("data_loading", "decode"),
    "forward": ("forward", "calibrate"),
    "backward": ("backward", "audit_gradient"),
    "optimizer": ("optimizer", "project_weights"),
    "python": ("python", "log_metrics"),
    "gc": ("gc", "refresh_cache"),
    "hog": ("cpu_contention", None),
    "lengths": ("work_imbalance", None),
    "stage": ("stage_imbalance", None),
}


def _job(rng: random.Random, *strategies: str) -> Scenario:
    return Scenario(
        label="healthy",
        seed=rng.randrange(10**6),
        world_size=rng.choice((2, 2, 3, 4)),
        model=rng.choice(MODELS),
        strategy=rng.choice(strategies or ("ddp", "ddp", "fsdp")),
    )


def _fault(rng: random.Random, job: Scenario, kind: str) -> Fault:
    fault = Fault(
        kind=kind,
        ranks=[rng.randrange(job.world_size)],
        size=round(0.2 * 7.5 ** rng.random(), 2),
        style=rng.choice(("sleep", "spin")),
    )
    job.faults.append(fault)
    return fault


def _single(kind: str) -> Callable[[random.Random], Scenario]:
    def make(rng: random.Random) -> Scenario:
        job = _job(rng)
        _fault(rng, job, kind)
        return job

    return make


def _dataset(*, everywhere: bool, workers: int) -> Callable[[random.Random], Scenario]:
    def make(rng: random.Random) -> Scenario:
        job = _job(rng)
        fault = _fault(rng, job, "data")
        job.loader_workers = workers
        if everywhere:
            fault.ranks = list(range(job.world_size))
        if workers:
            # Spinning workers would be a CPU hog as well.
            fault.style = "sleep"
        return job

    return make


def _python(rng: random.Random) -> Scenario:
    job = _job(rng, "ddp", "fsdp", "sendrecv")
    _fault(rng, job, "python").period = rng.choice((1, 1, 3))
    return job


def _gc(rng: random.Random) -> Scenario:
    job = _job(rng)
    fault = _fault(rng, job, "gc")
    fault.style, fault.period = rng.choice((("collect", 1), ("collect", 3), ("churn", 1)))
    return job


def _hog(rng: random.Random) -> Scenario:
    job = _job(rng)
    job.world_size, job.pinned = 2, True
    _fault(rng, job, "hog").size = rng.choice((1, 2))
    return job


def _lengths(rng: random.Random) -> Scenario:
    job = _job(rng)
    job.model = "transformer"
    fault = _fault(rng, job, "lengths")
    fault.style = rng.choice(("fixed", "rotating"))
    if fault.style == "rotating":
        fault.ranks = list(range(job.world_size))
    return job


def _stage(rng: random.Random) -> Scenario:
    job = _job(rng, "pipeline", "sendrecv")
    _fault(rng, job, "stage")
    return job


def _two(rng: random.Random) -> Scenario:
    job = _job(rng)
    kinds = rng.sample(("data", "forward", "backward", "optimizer", "python"), 2)
    major, minor = (_fault(rng, job, kind) for kind in kinds)
    major.ranks, minor.ranks = ([rank] for rank in rng.sample(range(job.world_size), 2))
    minor.size = round(rng.uniform(0.3, 0.6), 2)
    major.size = round(minor.size * rng.uniform(2, 3), 2)
    return job


FAULTY = {
    "dataset, one rank": _dataset(everywhere=False, workers=0),
    "dataset, one rank, workers": _dataset(everywhere=False, workers=2),
    "dataset, all ranks": _dataset(everywhere=True, workers=0),
    "dataset, all ranks, workers": _dataset(everywhere=True, workers=2),
    "forward": _single("forward"),
    "backward": _single("backward"),
    "optimizer": _single("optimizer"),
    "python": _python,
    "gc": _gc,
    "cpu hog": _hog,
    "sequence lengths": _lengths,
    "pipeline stage": _stage,
    "two faults": _two,
}


def faulty(seed: int, count: int) -> list[Scenario]:
    """Each kind in turn. In a run with two faults, the larger comes first."""
    labels = list(FAULTY)
    scenarios = []
    for index in range(count):
        label = labels[index % len(labels)]
        scenarios.append(FAULTY[label](random.Random(f"{seed} faulty {index}")))
        scenarios[-1].label = label
    return scenarios


def healthy(seed: int, count: int) -> list[Scenario]:
    scenarios = []
    for index in range(count):
        rng = random.Random(f"{seed} healthy {index}")
        scenarios.append(_job(rng, "ddp", "ddp", "ddp", "fsdp", "fsdp", "pipeline", "sendrecv"))
        scenarios[-1].loader_workers = rng.choice((0, 0, 2))
    return scenarios
