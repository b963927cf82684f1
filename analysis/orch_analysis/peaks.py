"""What each model of GPU can compute and move at most, by its maker's figures without sparsity."""

import re
from typing import Literal, NamedTuple

Precision = Literal["fp8", "16-bit", "tf32", "fp32", "fp64"]


class _Figures(NamedTuple):
    """In TFLOP/s for matrix work, and in TB/s."""

    fp8: float | None
    half: float
    tf32: float | None
    fp32: float
    fp64: float
    memory: float


# The first match counts.
_GPUS = {
    r"\bGB300": _Figures(5000, 2500, 1250, 80, 1.3, 8),
    r"\bGB200": _Figures(5000, 2500, 1250, 80, 40, 8),
    r"\bB300": _Figures(4500, 2250, 1125, 75, 1.2, 8),
    r"\bB200": _Figures(4500, 2250, 1125, 75, 37, 8),
    r"\bGH200": _Figures(1979, 989, 495, 67, 67, 4),
    r"\bH200 NVL": _Figures(1671, 835, 417, 60, 60, 4.8),
    r"\bH100 NVL": _Figures(1671, 835, 417, 60, 60, 3.9),
    r"\bH100 PCIe": _Figures(1513, 756, 378, 51, 51, 2),
    r"\bH800 PCIe": _Figures(1513, 756, 378, 51, 0.8, 2),
    r"\bH200": _Figures(1979, 989, 495, 67, 67, 4.8),
    r"\bH100 80GB HBM3": _Figures(1979, 989, 495, 67, 67, 3.35),
    r"\bH800": _Figures(1979, 989, 495, 67, 1, 3.35),
    r"\bA100\b.*40GB": _Figures(None, 312, 156, 19.5, 19.5, 1.55),
    r"\bA100\b": _Figures(None, 312, 156, 19.5, 19.5, 2),
    r"\bA10G": _Figures(None, 70, 35, 35, 0.5, 0.6),
    r"\bL40S": _Figures(733, 362, 183, 91.6, 1.4, 0.86),
    r"\bL4\b": _Figures(242, 121, 60, 30.3, 0.5, 0.3),
    r"\bV100-(?:SXM2|DGXS)": _Figures(None, 125, None, 15.7, 7.8, 0.9),
    r"\bV100-PCIE": _Figures(None, 112, None, 14, 7, 0.9),
    r"\bT4\b": _Figures(None, 65, None, 8.1, 0.25, 0.32),
    r"\bMI300X": _Figures(2615, 1307, 654, 163, 163, 5.3),
}
_PRECISIONS: tuple[Precision, ...] = ("fp8", "16-bit", "tf32", "fp32", "fp64")
# A slice has that many sevenths of the GPU's cores, and these eighths of its memory's channels.
_MIG_SLICE = re.compile(r"\bMIG ([12347])g\.")
_MEMORY_EIGHTHS = {1: 1, 2: 2, 3: 4, 4: 4, 7: 8}


class Peaks(NamedTuple):
    flops_per_s: dict[Precision, float]
    bytes_per_s: float | None


def peaks_of(gpu: str | None) -> Peaks:
    """Return the peaks of the GPU with that name, which are empty if it is not known."""
    found = next((own for name, own in _GPUS.items() if re.search(name, gpu or "")), None)
    if found is None:
        return Peaks({}, None)
    sevenths = int(match[1]) if (match := _MIG_SLICE.search(gpu or "")) else 7
    rates = {
        p: tera * 1e12 * sevenths / 7 for p, tera in zip(_PRECISIONS, found, strict=False) if tera
    }
    return Peaks(rates, found.memory * 1e12 * _MEMORY_EIGHTHS[sevenths] / 8)
