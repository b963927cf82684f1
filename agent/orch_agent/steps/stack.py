"""Whether a hook fires inside another call of the same kind."""

from __future__ import annotations

import sys
from types import FrameType


def is_nested(filename: str, function: str) -> bool:
    """Whether that function is on the stack twice. Too slow to ask at every step."""
    seen = 0
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and seen < 2:
        seen += frame.f_code.co_name == function and frame.f_code.co_filename == filename
        frame = frame.f_back
    return seen == 2
