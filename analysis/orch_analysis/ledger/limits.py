"""What counts as healthy, for every cause alike."""

FLOOR = 0.03
"""The least share of a step that is reported, when ranks differ beyond doubt."""

LARGE = 0.1
"""The least share that is reported with no such proof: every job falls short of the ideal."""

FALSE_ALARM_RATE = 0.005
"""The chance that noise alone passes the test for any rank and part of a job."""

GPU_TOLERANCE = 0.03
CPU_TOLERANCE = 0.3
"""How much longer equal work can take on another GPU, and on another core."""

HOST_JITTER_MS = 2.0
"""A host's time that differs by less is the scheduler's doing."""

STALL_MS = 500.0
"""Steps that take twice as long count once they have lost this much in all."""

FREAK = 3
"""What takes this many times as long as its like is something else."""

WARM_UP_STEPS = 10
"""A run's first steps, which are never judged. Compilation has ten times as many."""

STALL_HORIZON_S = (60, 300)
"""A past stall is weighed against the time since it began, or against the run's length within
these bounds if that is more."""

LASTING_S = 15
"""A slowdown that has stood for this long is no passing disturbance."""

MIN_STEPS = 5
"""Fewer steps than this are no measure of a job's speed."""

LEAK_BYTES = 64e6
LEAK_HORIZON_S = 14 * 86_400
"""Memory must have grown steadily by this much, and be due to reach a limit within this time."""

SATURATED = 0.85
"""A loader whose workers are busy for this share of the time sets the job's pace."""

HEALTHY_BUBBLE = 0.2
"""The idle share of a pipeline that has four microbatches for each stage."""
