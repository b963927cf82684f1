"""Matrix work runs in a wider type than training needs."""

from collections.abc import Callable

from orch_analysis.opportunities.base import (
    ATTENTION_SHARE,
    Opportunity,
    Proposal,
    Work,
    taking,
    time_ms,
)
from orch_analysis.reduce.digest import Operation
from orch_analysis.stacks.code import Framework

# With no shapes, or an unknown GPU: 16 bits are at least this much quicker on any tensor core.
_LEAST_SPEEDUP = 2
# Convolutions reach this share of a product's rate.
_SHARES = {"product": 1, "convolution": 0.5, "attention": ATTENTION_SHARE}
_SETTINGS: dict[Framework | None, str] = {
    "trainer": "Set `bf16=True` in `TrainingArguments`",
    "lightning": "Use `Trainer(precision='bf16-mixed')`",
    "deepspeed": "Enable `bf16` in the DeepSpeed config",
    None: "Run the forward pass under `torch.autocast` with bfloat16",
}


def _is_float(one: Operation) -> bool:
    return one.precision in ("fp32", "tf32") or (
        one.sort in _SHARES and one.dtype == "float" and one.precision is None
    )


def _in_16_bits(work: Work, title: str) -> Proposal:
    def halved(one: Operation) -> Operation:
        if not _is_float(one):
            return one
        narrow = taking(one, 0, bytes=one.bytes / 2, precision="16-bit", dtype="bfloat16")
        time_ns = work.least_ns(narrow, "16-bit", _SHARES.get(one.sort, 1))
        return taking(narrow, time_ns or one.time_ns / _LEAST_SPEEDUP)

    wide, rate = list(filter(_is_float, work.operations)), work.compute.get("16-bit")
    priced = f"In 16 bits they are taken to be {_LEAST_SPEEDUP} times as fast, for lack of "
    priced += "their shapes." if rate else "this GPU's figures."
    if rate and any(one.flops for one in wide):
        priced = f"In 16 bits, products are taken to run at {rate.described('TFLOP/s')}."
    setting = _SETTINGS[work.framework]
    if work.peaks.flops_per_s and "tf32" not in work.peaks.flops_per_s:
        setting = (
            "Use `torch.autocast` with float16 and a `GradScaler`, since this GPU has no bfloat16"
        )
    return Proposal(
        left=work.changed(halved),
        title=title,
        evidence=[f"Those operators take {time_ms(wide)}. {priced}"],
        advice=f"{setting}. That changes numerics, so check the loss.",
    )


def _time_ns(work: Work, is_wanted: Callable[[Operation], bool]) -> float:
    return sum(one.time_ns for one in work.operations if is_wanted(one))


def _is_mostly_fp32(work: Work) -> bool:
    return _time_ns(work, lambda one: one.precision == "fp32") > _time_ns(work, _is_float) / 3


def without_fp32(work: Work) -> Proposal | None:
    """Return the fix for matrix work that uses no tensor cores at all, which is a finding."""
    title = "Matrix work runs in fp32, without the GPU's tensor cores."
    return _in_16_bits(work, title) if _is_mostly_fp32(work) else None


def _without_tf32(work: Work) -> Proposal | None:
    is_tf32 = _time_ns(work, lambda one: one.precision == "tf32") or _time_ns(
        work, _is_float
    ) * bool(work.compute)
    what = "TF32" if any(one.precision == "tf32" for one in work.operations) else "32 bits"
    return (
        _in_16_bits(work, f"Matrix work runs in {what}, where 16 bits may serve.")
        if is_tf32
        else None
    )


def _without_fp64(work: Work) -> Proposal | None:
    def narrowed(one: Operation) -> Operation:
        if one.precision != "fp64":
            return one
        narrow = taking(
            one,
            0,
            bytes=one.bytes / 2,
            fused_bytes=one.fused_bytes / 2,
            dtype="float",
            precision=None,
        )
        if one.sort not in _SHARES:
            return taking(narrow, one.time_ns / 2)
        return taking(narrow, work.least_ns(narrow, "fp32", _SHARES[one.sort]) or one.time_ns / 2)

    if not (wide := [one for one in work.operations if one.precision == "fp64"]):
        return None
    return Proposal(
        left=work.changed(narrowed),
        title="Operators run in fp64.",
        evidence=[f"They take {time_ms(wide)}, and would move half as much in fp32."],
        advice="Convert those tensors with `.float()`. NumPy's arrays are fp64 by default, "
        "and widen all that they meet. That changes numerics.",
    )


FP64 = Opportunity("precision", _without_fp64)
TF32 = Opportunity("precision", _without_tf32)
