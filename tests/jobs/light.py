"""A rank with a real agent and no torch. One clock keeps all ranks in step.

Usage: light.py FIRST_STEP_TIME STEP_S
"""

import itertools
import sys
import time

import orch_agent

began_s, step_s = map(float, sys.argv[1:])
for step in itertools.count():
    time.sleep(max(0, began_s + step * step_s - time.time()))
    orch_agent.step()
