"""What kernels' names say. Every pattern for one is here."""

import re
from functools import cache

COMMUNICATES = re.compile(
    "|".join(
        [
            r"(?<![a-z])(?:nccl|rccl|msccl|nvshmem)",
            # vLLM's, SGLang's and Transformer Engine's.
            r"cross_device_reduce|quickreduce|allreduce_fusion|userbuffers_",
            # torch's symmetric memory.
            r"multimem_(?:all_|one_shot)|(?:one|two)_?shot_?all_?reduce",
            r"(?:^|void |symmetric_memory::)(?:barrier|(?:wait|put)_signal)_kernel",
            # DeepEP's: with its namespace, mangled, or cut to an inner namespace or a function.
            r"deep_?ep(?:::|\d|_)|hybrid_ep::|(?:intra|inter)node(?:_ll)?::",
            r"notify_(?:dispatch|combine)",
        ]
    ),
    re.IGNORECASE,
)
CROSSES_THE_BUS = re.compile(r"HtoD|DtoH|Host ->|-> Host")
TO_THE_HOST = re.compile(r"DtoH|-> Host")
PAGEABLE = re.compile("Pageable")
FP32_MATRIX = re.compile(
    r"(?:volta|turing|ampere)_s(?:gemm|cudnn)|simt_sgemm|xmma_\w*f32f32_f32f32_f32"
    r"|^Cijk_\w{4}_\w{4}_S_?B"
)
"""cuBLAS's, cuDNN's and CUTLASS's, on GPUs from Volta on, and rocBLAS's."""
TRANSPOSES = re.compile("nchwToNhwc|nhwcToNchw|batched_transpose")
"""A convolution's changes of layout."""
TF32_MATRIX = re.compile("tf32|tensorop_s1688")

# Longer names first: `reduce` is part of two others.
_KINDS = (
    *("all_reduce", "reduce_scatter", "all_gather", "all_to_all", "broadcast", "barrier"),
    *("send_recv", "send", "recv", "reduce", "gather", "scatter"),
)


@cache
def collective_of(name: str) -> str | None:
    """Return one name for `nccl:all_reduce`, `allreduce` and `ncclDevKernel_AllReduce_Sum`."""
    letters = re.sub("[^a-z]", "", name.partition("(")[0].lower())
    if "crossdevicereduce" in letters:
        return "all_reduce"
    if re.search("dispatch|combine", letters) and "layout" not in letters:
        return "all_to_all"
    if letters.endswith("coalesced") and not any(k.replace("_", "") in letters for k in _KINDS):
        return "send_recv"
    return next((kind for kind in _KINDS if kind.replace("_", "") in letters), None)
