"""What counts as healthy. Every number that decides whether there is a finding is here."""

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

HOST_LOADING_MS = 2 * HOST_JITTER_MS
"""What a healthy job with no GPU may wait for data in each step."""

STALL_MS = 500.0
"""Steps that take twice as long count once they have lost this much in all."""

WARM_UP_STEPS = 10
"""A run's first steps, which are never judged. Compilation has ten times as many."""

STALL_HORIZON_S = (60, 300)
"""A past stall is weighed against the time since it began, or against the run's length within
these bounds if that is more."""

LASTING_S = 15
"""A slowdown that has stood for this long is no passing disturbance."""

LEAK_BYTES = 64e6
LEAK_HORIZON_S = 14 * 86_400
"""Memory must have grown steadily by this much, and be due to reach a limit within this time."""

LOOP_MS = 8.0
"""What a healthy training loop may spend on each step outside the model."""

SATURATED = 0.85
"""A loader whose workers are busy for this share of the time sets the job's pace."""

GLOO_LATENCY_MS = 25.0
"""What a gloo operation can take however little it moves, since it waits for threads to wake."""

HEALTHY_BUBBLE = 0.2
"""The idle share of a pipeline that has four microbatches for each stage."""
