"""Time that the history shows to be lost, and that no line explains."""

from orch_analysis.causes.base import Cause

STALL = Cause(
    name="stall",
    activity="something that the stacks do not show",
    advice="Check the node's logs at that time for swapping, a paused container, or a slow disk "
    "or network.",
    resource=None,
)


SLOWDOWN = Cause(
    name="slowdown",
    activity="something that the stacks do not show",
    advice="Compare a profile with one from before that step, and check the GPUs' clocks, the "
    "network and the nodes' other load.",
    resource=None,
)
