"""What a session asks of a sampler, and what it gives one."""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from orch_analysis.records import NodeRecord, RankRecord
from orch_storage.manifest import SamplerResult
from orch_storage.spec import SessionSpec
from orch_workers.discovery import RankProcess

OK = SamplerResult(status="ok")


@dataclass
class Target:
    """A rank. Samplers write into its folder, and note in its record what they wrote."""

    process: RankProcess
    folder: Path
    record: RankRecord


@dataclass
class Site:
    """A node and its ranks in one session."""

    spec: SessionSpec
    folder: Path
    record: NodeRecord
    targets: dict[int, Target]


class NotApplicable(Exception):
    """There is nothing here for the sampler to read, such as on a node with no GPU."""


class Sampler(Protocol):
    """Built from a `Site`. Whatever either method raises becomes the result of every rank."""

    def start(self) -> None:
        """Returns once it is sampling."""

    def stop(self) -> dict[int, SamplerResult]:
        """Leaves nothing running and no half-written file. Gives a result for every rank."""


def failed(reason: str) -> SamplerResult:
    return SamplerResult(status="failed", reason=reason)


def partial(reason: str) -> SamplerResult:
    return SamplerResult(status="partial", reason=reason)


def skipped(reason: str) -> SamplerResult:
    return SamplerResult(status="skipped", reason=reason)
