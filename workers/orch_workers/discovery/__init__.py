"""Finds the ranks on this node."""

from orch_workers.discovery.model import RankProcess
from orch_workers.discovery.ranks import find_processes, find_ranks

__all__ = ["RankProcess", "find_processes", "find_ranks"]
