"""What the idle agent and a default profile cost a job on the stand-in GPU. Exits 1 on a miss.

The stand-in takes as long as an H100's host did to stop and save a trace. Its other CUDA calls are
replaced here by ones that cost nothing, and the H100's figures for them are added.
"""

import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks.figures import Figure, report
from tests.support.live import LiveJob
from tests.support.processes import orch_json

# Recording an event, two queries, `elapsed_time`, and asking whether the stream is capturing.
CUDA_CALLS_US = 1.8 + 2 * 0.3 + 0.9 + 0.4
KERNELS, PROFILES = 1125, 3
"""These give a step the recorded job's events: 9,000, or 12,600 with flow arrows."""
TIME_STEPS = """
    each_step = lambda: ends_s.append(time.monotonic())
    ends_s = []
"""
TIME_HOOK = """
    import timeit
    from torch.optim.optimizer import _global_optimizer_post_hooks
    from orch_agent._runtime import agent
    class Event:
        def __init__(self, enable_timing): self.query, self.elapsed_time = (1).__bool__, callable
        record = staticmethod(id)
    torch.cuda.Event, torch.cuda.is_current_stream_capturing = Event, bool
    cuda.item(), agent.probes.clock.__init__(agent.probes.subject)
    (hook,) = _global_optimizer_post_hooks.values()
    def step():
        agent.graphs.replays += 1
        hook(trainer.optimizer, (), {})
    for _ in range(40):
        [dist.barrier(group) for group in groups[:3]], step(), time.sleep(0.1)
    result = min(timeit.repeat(step, number=200, repeat=50)) * 5000
"""


def lost_s(job: LiveJob) -> tuple[float, float]:
    """Return the time that one default profile costs the job, and its longest pause."""
    job.execute(TIME_STEPS)
    job.wait_for_steps(50)
    before = job.execute(
        "cuda.item(); result = time.monotonic(), len(ends_s), ends_s[9], ends_s[49]"
    )
    summary = orch_json("profile", "--job", job.name, "--store", job.out / "store")
    job.wait_for_steps(30)
    now_s, steps = job.execute("cuda.item(); result = time.monotonic(), len(ends_s)")
    step_s = (before[3] - before[2]) / 40
    pause_s = summary["ranks"][0]["overhead"]["longest_pause_ms"] / 1000
    return now_s - before[0] - (steps - before[1]) * step_s, pause_s


def figures(folder: Path) -> Iterator[Figure]:
    for groups in (1, 1000):
        with LiveJob(folder / f"groups-{groups}", script="on_gpu.py", ranks=None) as job:
            job.execute(f"""
                dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
                groups = [dist.group.WORLD, *(dist.new_group() for _ in range({groups} - 1))]
            """)
            cost_us = job.execute(TIME_HOOK) + CUDA_CALLS_US
        yield Figure(f"The idle agent with {groups:,} process groups, us a step", cost_us, 10)
    options = "--recording", "llm-plain", "--kernels", KERNELS
    with LiveJob(folder / "ours", *options, script="on_gpu.py", ranks=None) as job:
        costs_s, pauses_s = zip(*(lost_s(job) for _ in range(PROFILES)), strict=True)
    yield Figure("A default profile, s lost in all", median(costs_s), 1)
    yield Figure("Its longest pause, s", median(pauses_s), 0.3)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="orch-bench-") as scratch:
        sys.exit(report(figures(Path(scratch))))
