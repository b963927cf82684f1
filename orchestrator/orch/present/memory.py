"""Shows what fills each rank's GPU, as tables for the terminal and the report."""

from typing import get_args

from orch.present.tables import Column, Table, make_table
from orch.present.verdict import MOMENTS
from orch_analysis.schema.memory import GpuMemory, MemoryLine, PartName, RankMemory, label
from orch_analysis.wording import counted


def parts(memory: GpuMemory, most: int) -> Table:
    """Return the parts of the blamed ranks, and then of the fullest."""
    blamed = {rank for finding in memory.findings for rank in finding.ranks}
    shown = sorted(memory.ranks, key=lambda one: (one.rank not in blamed, -one.held_bytes))[:most]
    sizes = {one.rank: {part.name: part.bytes / 1e9 for part in one.parts} for one in shown}

    def column(name: PartName) -> Column[RankMemory]:
        return Column(label(name), lambda one: sizes[one.rank].get(name))

    columns: list[Column[RankMemory]] = [
        Column("rank", lambda one: str(one.rank)),
        *(
            column(n)
            for n in get_args(PartName)
            if any(own.get(n, 0) >= 0.005 for own in sizes.values())
        ),
        Column("total", lambda one: one.total_bytes / 1e9),
    ]
    moments = " or ".join(dict.fromkeys(MOMENTS[one.moment] for one in shown))
    hidden = len(memory.ranks) - len(shown)
    note = f"--json has {counted(hidden, 'more rank')}." * bool(hidden)
    return make_table(f"GPU memory {moments}, in GB", shown, columns, note)


def lines(memory: GpuMemory, most: int) -> Table:
    found = next((one.lines for one in memory.ranks if one.rank == memory.tree_rank), [])
    columns: list[Column[MemoryLine]] = [
        Column("GB", lambda line: line.bytes / 1e9),
        Column("tensors", lambda line: line.tensors),
        Column("part", lambda line: label(line.part), is_text=True),
        Column("allocated at", lambda line: line.location, is_text=True),
    ]
    return make_table(f"Tensors of rank {memory.tree_rank} by line", found[:most], columns)
