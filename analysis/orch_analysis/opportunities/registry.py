"""Lists every opportunity. To add one, define it in a module of this package and name it here."""

from orch_analysis.opportunities import (
    alignment,
    attention,
    fusion,
    memory_layout,
    optimizer,
    precision,
    recomputation,
)

# Fixes that remove work come before those that speed up what is left.
OPPORTUNITIES = (
    recomputation.RECOMPUTATION,
    optimizer.SPARSE_UPDATE,
    optimizer.FUSED_UPDATE,
    precision.FP64,
    precision.TF32,
    attention.ATTENTION,
    alignment.ALIGNMENT,
    memory_layout.MEMORY_LAYOUT,
    fusion.GIVEN_UP,
    fusion.GRAPH_BREAKS,
    fusion.FUSION,
)
