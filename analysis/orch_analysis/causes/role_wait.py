"""The trainers wait for another role. A history shows that they do, and a profile for whom."""

from orch_analysis.causes.base import Cause

ROLE_WAIT = Cause(
    name="role_wait",
    activity="waiting for another role",
    advice="`orch profile` follows that wait to the process and the line that hold the job up.",
)
