"""The controller's typed interface to the workers, whatever carries the calls."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field
from typing import Generic, TypeVar, TypeVarTuple

from orch_workers.capture.task import BusyError
from orch_workers.monitor.news import News, Request
from orch_workers.worker import Worker

T = TypeVar("T")
Args = TypeVarTuple("Args")

CALL_TIMEOUT_S = 15
CALLS_AT_ONCE = 32


@dataclass
class Replies(Generic[T]):
    """The result of one call on several nodes. Each node is in exactly one of the mappings."""

    values: dict[str, T] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)
    busy: dict[str, str] = field(default_factory=dict)

    def add_exception(self, node: str, error: BaseException) -> None:
        """Record what a worker's method raised."""
        if isinstance(error, BusyError):
            self.busy[node] = str(error)
        elif isinstance(error, LookupError):
            self.errors[node] = str(error)
        else:
            self.errors[node] = f"the worker on {node} failed: {error}"


class Cluster(ABC):
    """One `Worker` on each node, and somewhere to run the merge."""

    tasks: Executor

    @abstractmethod
    def nodes(self) -> list[str]:
        """Return the nodes that have a worker now, in order."""

    @abstractmethod
    def departed(self) -> list[str]:
        """Return the nodes that had a worker and have not come back."""

    @abstractmethod
    def call_each(
        self,
        method: Callable[[Worker, *Args], T],
        args_by_node: Mapping[str, tuple[*Args]],
        timeout_s: float = CALL_TIMEOUT_S,
    ) -> Replies[T]:
        """Call a method of `Worker` on several nodes at once, each with its own arguments."""

    @abstractmethod
    def listen(self, node: str, request: Request) -> Future[News]:
        """Ask a node for its news, which come when it has some."""

    def ask_all(
        self, method: Callable[[Worker, *Args], T], *args: *Args, timeout_s: float = CALL_TIMEOUT_S
    ) -> Replies[T]:
        """Call a method on every node, for someone who is waiting."""
        return self.call(self.nodes(), method, *args, timeout_s=timeout_s)

    def call(
        self,
        nodes: Iterable[str],
        method: Callable[[Worker, *Args], T],
        *args: *Args,
        timeout_s: float = CALL_TIMEOUT_S,
    ) -> Replies[T]:
        """Call a method of `Worker` on several nodes at once, with the same arguments."""
        return self.call_each(method, dict.fromkeys(nodes, args), timeout_s)
