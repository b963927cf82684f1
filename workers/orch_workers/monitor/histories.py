"""Reads the histories of running ranks from their agents. It starts no profiler."""

from concurrent.futures import ThreadPoolExecutor

from orch_analysis.errors import InputError
from orch_analysis.history.past import Past
from orch_analysis.history.run import RunHistory
from orch_analysis.reduce.digest import HistoryDigest
from orch_analysis.reduce.history import reduce_history
from orch_workers.agent_link import AgentError, AgentLink
from orch_workers.discovery import RankProcess

_RANKS_AT_ONCE = 16


def read_histories(ranks: dict[int, RankProcess]) -> dict[int, HistoryDigest | str]:
    """Return each rank's history, or the reason why it has none."""
    with ThreadPoolExecutor(_RANKS_AT_ONCE) as pool:
        return dict(zip(ranks, pool.map(_read, ranks.values()), strict=True))


def lost_pcts(processes: dict[str, RankProcess]) -> dict[str, float | None]:
    """Return the share of recent time that each process lost, under the same keys."""

    def lost_pct(process: RankProcess) -> float | None:
        # Only its stacks tell a server's waits for work from its stalls.
        history = _read(process, with_stacks=bool(process.part and process.part.serves))
        if isinstance(history, str) or not history.segments:
            return None
        return Past(RunHistory({0: history}, {}, None)).lost_pct()

    with ThreadPoolExecutor(_RANKS_AT_ONCE) as pool:
        return dict(zip(processes, pool.map(lost_pct, processes.values()), strict=True))


def _read(process: RankProcess, *, with_stacks: bool = True) -> HistoryDigest | str:
    try:
        with AgentLink(process.pid) as link:
            return reduce_history(link.history(with_stacks=with_stacks))
    except (AgentError, InputError) as error:
        return str(error)
