"""torch.compile compiles again."""

from orch_analysis.causes.base import Cause, all_of
from orch_analysis.reduce.digest import Part

COMPILATION = Cause(
    name="compilation",
    activity="compilation",
    advice="Run with `TORCH_LOGS=recompiles` to see which guard fails. Then pad inputs to fixed "
    "shapes or mark them dynamic, and pass numbers that change as tensors.",
    finders=[all_of(Part.COMPILATION)],
    is_measurable=lambda _: True,
)
