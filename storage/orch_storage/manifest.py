"""A session's manifest: its state, each rank's result, and its files with their checksums.

A stored format: add fields with defaults, and never rename or remove one.
"""

import hashlib
import json
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import msgspec
from pydantic import BaseModel, Field, PrivateAttr, field_validator
from pydantic.dataclasses import dataclass

from orch_analysis.schema.service import FINAL_STATES, State
from orch_analysis.schema.summary import RankStatus
from orch_storage import layout
from orch_storage.errors import CorruptError, NotFoundError, TooNewError

SCHEMA_VERSION = 1
_Moment = Annotated[int, Field(ge=0, lt=2**63)]


# A large job has 100,000 of this and the next, which as models would take three times the memory.
@dataclass(frozen=True, slots=True, kw_only=True)
class Artifact:
    key: str
    """Relative to the session's folder."""
    size: int
    sha256: str

    @classmethod
    def of_file(cls, key: str, path: Path) -> Self:
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        return cls(key=key, size=path.stat().st_size, sha256=digest)

    @classmethod
    def of_bytes(cls, key: str, data: bytes) -> Self:
        return cls(key=key, size=len(data), sha256=hashlib.sha256(data).hexdigest())

    def matches(self, data: bytes) -> bool:
        return hashlib.sha256(data).hexdigest() == self.sha256

    @field_validator("key")
    @classmethod
    def _stays_inside(cls, key: str) -> str:
        """Refuse a key that leaves the session's folder, since a download writes to it."""
        parts = set(key.split("/"))
        if key.startswith("/") or ".." in parts or parts <= {"", "."}:
            raise ValueError(f"{key!r} is outside the session")
        return key


@dataclass(frozen=True, slots=True, kw_only=True)
class SamplerResult:
    status: Literal["ok", "partial", "failed", "skipped"]
    """A sampler is skipped where it does not apply and was not asked for by name."""
    reason: str | None = None


class RankResult(BaseModel):
    rank: int
    node: str | None = None
    pod: str | None = None
    pid: int | None = None
    status: RankStatus = "missing"
    reason: str | None = None
    samplers: dict[str, SamplerResult] = {}


class NodeOutcome(BaseModel):
    """A node's last upload, from which a session can be finished without its controller."""

    schema_version: int = SCHEMA_VERSION
    node: str
    ranks: list[RankResult]
    artifacts: list[Artifact]

    @property
    def key(self) -> str:
        return layout.outcome_key(self.node)

    @property
    def stored_artifacts(self) -> list[Artifact]:
        """Return the node's files with this one, or none if the node could store nothing."""
        own = [Artifact.of_bytes(self.key, self.to_json())] if self.artifacts else []
        return self.artifacts + own

    def to_json(self) -> bytes:
        """Return the bytes that are stored. Every release must make the same, for the checksum."""
        return self.model_dump_json(indent=1, exclude={"ranks": {"__all__": {"pod"}}}).encode()


class Manifest(BaseModel):
    schema_version: int = SCHEMA_VERSION
    id: str
    kind: Literal["profile", "hang", "analysis"] = "profile"
    scope: str
    job: str
    run: str | None = None
    schedule: str | None = None
    incident: str | None = None
    """The id of the incident that it explains."""
    state: State = "queued"
    reason: str | None = None
    verdict: str | None = None
    """The first finding's title, so that a listing needs no other file."""
    headline: str | None = None
    """With no finding, what the report says instead. That can be that there is no verdict."""
    step_ms: float | None = None
    """Likewise the step time: without the profiler, if that is known."""
    created_ns: _Moment
    started_ns: _Moment | None = None
    """When it left the queue."""
    finished_ns: _Moment | None = None
    spec: dict[str, Any] = {}
    versions: dict[str, str] = {}
    warnings: list[str] = []
    ranks: list[RankResult] = []
    artifacts: list[Artifact] = []
    patience_s: float | None = None
    """For a hang, how long a stall must last, if the user chose that."""
    from_launch: bool = False
    """Whether `orch run --profile` recorded it."""
    injection_pauses_ms: dict[int, float] = {}
    """The pause of each rank that it gave the agent."""
    _moved_to: str | None = PrivateAttr(None)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as JSON, which for a large job is ten times as quick to write."""
        return _unpickled, (self.model_dump_json(), self.prefix)

    def found_at(self, prefix: str) -> Self:
        """Note the folder that it was read from, which someone may have renamed."""
        self._moved_to = prefix if prefix and prefix != self.prefix else None
        return self

    @property
    def prefix(self) -> str:
        return self._moved_to or layout.session_prefix(self.scope, self.job, self.id)

    @property
    def is_final(self) -> bool:
        return self.state in FINAL_STATES

    def require(self, key: str) -> Artifact:
        for artifact in self.artifacts:
            if artifact.key == key:
                return artifact
        raise NotFoundError(f"Session {self.id} has no file {key!r}. It is {self.state}.")

    def with_only(self, artifacts: list[Artifact]) -> Self:
        """Return a copy that is enough to read these files, and quick to pass to a task."""
        return self.model_copy(update={"artifacts": artifacts, "ranks": []})

    def add(self, artifacts: list[Artifact]) -> None:
        by_key = {artifact.key: artifact for artifact in (*self.artifacts, *artifacts)}
        self.artifacts = [by_key[key] for key in sorted(by_key)]

    @field_validator("id")
    @classmethod
    def _is_an_id(cls, session_id: str) -> str:
        if not layout.SESSION_ID.fullmatch(session_id):
            raise ValueError("not a session id")
        return session_id


def _unpickled(text: str, prefix: str) -> Manifest:
    return Manifest.model_validate_json(text).found_at(prefix)


class _Versioned(msgspec.Struct):
    schema_version: int


def parse_manifest(data: bytes, where: str) -> Manifest:
    try:
        text = data.decode(json.detect_encoding(data))
        version = msgspec.json.decode(text, type=_Versioned).schema_version
        if version > SCHEMA_VERSION:
            raise TooNewError(
                f"{where} has format version {version}, and this orch reads up to "
                f"{SCHEMA_VERSION}. Upgrade orch to open it."
            )
        return Manifest.model_validate_json(text)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        detail = str(error).partition("\n")[0]
        raise CorruptError(f"{where} is damaged ({detail}). Restore it from a copy.") from None
