"""Tells a rank's own exception from one that a peer's end set off, and words it."""

import re
import signal

from orch_analysis.schema.hang import Frames, Raised
from orch_analysis.schema.stacks import Frame, Stack
from orch_analysis.stacks.code import UserCode, origin

SHM_ADVICE = (
    "Give /dev/shm more room (Docker's --shm-size, or an emptyDir in memory), or use fewer loader "
    "workers or smaller batches."
)

_LOST_PEER = re.compile(
    r"^Dist(?:Backend|Network|Store)Error|gloo/transport|NCCL (?:error|communicator)"
    r"|Connection (?:closed|reset) by (?:peer|remote)"
)
_TIMED_OUT = re.compile(r"[Tt]imed out|operation timeout")
_SHM_FULL = re.compile(r"shared memory|\(shm\)|/torch_\w+>: No space left")
_FRAMES_SHOWN, _MESSAGE_SHOWN = 6, 500


def is_lost_peer(raised: Raised) -> bool:
    return bool(_LOST_PEER.search(f"{raised.name}: {raised.message}"))


def is_timeout(raised: Raised) -> bool:
    return is_lost_peer(raised) and bool(_TIMED_OUT.search(raised.message))


def own_error(raised: Raised | None) -> Raised | None:
    """Return the rank's own error. Its clean-up may since have failed in a collective."""
    if raised is None or raised.name == "KeyboardInterrupt":
        return None
    if raised.context and is_lost_peer(raised.context):
        return None
    return own_error(raised.context) if is_lost_peer(raised) else raised


def stack_of(frames: Frames) -> Stack:
    own = (frame for frame in frames if origin(frame[0]).package != "orch_agent")
    return tuple(Frame(function, file, line or None) for file, function, line in own)


def location_of(stack: Stack) -> str | None:
    frame = UserCode([stack]).reported_frame(stack)
    return frame and frame.location.replace(frame.file_name, frame.file, 1)


def innermost(stack: Stack) -> str:
    return ", ".join(frame.location for frame in stack[: -_FRAMES_SHOWN - 1 : -1])


def described(raised: Raised) -> str:
    return f"{raised.name}: {raised.message[:_MESSAGE_SHOWN]}"


def raised_evidence(raised: Raised) -> tuple[str | None, list[str]]:
    """Return the user's line at which it was raised, and sentences about it."""
    stack, evidence = stack_of(raised.frames), [described(raised)]
    if stack:
        evidence.append(f"Its traceback, innermost first: {innermost(stack)}.")
    if first := raised.context:
        at = f" at {where}" if (where := location_of(stack_of(first.frames))) else ""
        evidence.append(f"It followed from this one{at}: {described(first)}")
    return location_of(stack), evidence


def advice_for(raised: Raised) -> str:
    if _SHM_FULL.search(raised.message):
        return SHM_ADVICE
    if "CUDA error" in raised.message:
        return (
            "A kernel's error shows at a later call. To get its own line, run once with "
            "CUDA_LAUNCH_BLOCKING=1. A device-side assert is most often an index out of range."
        )
    return "Fix that error. The other ranks' errors only follow from it."


def signal_name(code: int) -> str:
    return {number.value: number.name for number in signal.Signals}.get(-code, f"signal {-code}")
