"""Looks at a job again and again, until it is clear whether it is hung."""

import time
from collections.abc import Callable

from orch_analysis.hang.diagnose import diagnose
from orch_analysis.hang.model import RankLook, Watch

FIRST_GAP_S = 1.0
DEFAULT_LIMIT_S = 30.0
# The gaps grow with the limit, so that a long watch stores no more looks than a short one.
MAX_LOOKS = 15


def watch_job(
    look: Callable[[], list[RankLook]], world_size: int | None, patience_s: float | None
) -> Watch:
    limit_s = patience_s or DEFAULT_LIMIT_S
    watch = Watch(world_size=world_size, looks=[look()], patience_s=patience_s)
    deadline_s = time.monotonic() + limit_s
    gap_s = FIRST_GAP_S
    while True:
        time.sleep(gap_s)
        is_last = time.monotonic() >= deadline_s
        watch.looks.append(look())
        if is_last or diagnose(watch).settled:
            return watch
        longest_gap_s = max(FIRST_GAP_S, limit_s / MAX_LOOKS)
        gap_s = max(0, min(2 * gap_s, longest_gap_s, deadline_s - time.monotonic()))
