"""What a report draws that a summary does not hold. It is small, so it can pass between tasks."""

from collections.abc import Sequence

from msgspec import Struct

from orch.render.table import blamed_ranks
from orch.report.charts import Charts, node_charts
from orch.report.flames import Flame, flame_graphs
from orch_analysis.metrics import NodeDigest
from orch_analysis.session import RankDigest
from orch_analysis.summary import Summary


class Figures(Struct, kw_only=True):
    flames: list[Flame] = []
    charts: Charts | None = None


def make_figures(
    summary: Summary, ranks: Sequence[RankDigest], nodes: Sequence[NodeDigest]
) -> Figures:
    blamed = set(blamed_ranks(summary))
    blamed_nodes = {rank.node for rank in summary.ranks if rank.rank in blamed}
    stacks = {digest.rank: digest.stacks for digest in ranks if digest.stacks}
    return Figures(
        flames=flame_graphs(stacks, summary.findings),
        charts=node_charts(nodes, blamed, blamed_nodes),
    )
