"""One of the model's phases is slow, on some ranks or in some steps."""

from orch_analysis.causes.base import Cause

FORWARD = Cause(
    name="forward",
    activity="the forward pass",
    advice="Look for what only the slow ranks or steps run in the model: a branch on the rank or "
    "on the data, a hook, or logging.",
)


BACKWARD = Cause(
    name="backward",
    activity="the backward pass",
    advice="Look for what only the slow ranks or steps run in backward: a gradient hook, a custom "
    "autograd function, or recomputation.",
)


OPTIMIZER = Cause(
    name="optimizer",
    activity="the optimizer step",
    advice="Check that the slow ranks hold no more optimizer state than the others, and run the "
    "same implementation (fused or foreach) with no extra hook.",
)
