"""The SDK's handle on one session, running or stored."""

import contextlib
import tempfile
import time
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Self

import msgspec

from orch.errors import InputError, OrchError
from orch.locations import download_all, is_among
from orch.sdk.connection import Sessions
from orch.sdk.http import Http
from orch_analysis.schema.service import Progress
from orch_analysis.schema.summary import SCHEMA_VERSION, Summary
from orch_analysis.wording import format_ranks
from orch_storage import layout
from orch_storage.errors import CorruptError, StoreError
from orch_storage.files import write_whole
from orch_storage.manifest import Artifact, Manifest, parse_manifest
from orch_storage.store import MAX_LINK_S
from orch_workers.options import parse_ranks

if TYPE_CHECKING:
    import pyarrow as pa

_POLL_S = 0.2
_CANCEL_TIMEOUT_S = 30


class Session:
    """A session, as a `Client` returns it. As a context manager, it stops when the block ends."""

    def __init__(
        self,
        manifest: Manifest,
        sessions: Sessions,
        controller: Callable[[str], Http | None] = lambda session_id: None,
    ) -> None:
        self._manifest, self._sessions, self._controller = manifest, sessions, controller
        self._summary: Summary | None = None

    def __repr__(self) -> str:
        return f"<Session {self.id} of {self.job!r}, {self.status}>"

    def _repr_html_(self) -> str | None:
        """Return the summary's view. With None, a notebook shows the `repr`."""
        return self.summary._repr_html_() if layout.SUMMARY in self.files else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def id(self) -> str:
        return self._manifest.id

    @property
    def job(self) -> str:
        return self._manifest.job

    @property
    def status(self) -> str:
        """The status as last seen. `progress()` and `wait()` bring it up to date."""
        return self._manifest.state

    @property
    def reason(self) -> str | None:
        """The reason why the session is not complete, or None."""
        return self._manifest.reason

    @property
    def verdict(self) -> str | None:
        """The first finding in one sentence."""
        return self._manifest.verdict

    @property
    def step_ms(self) -> float | None:
        """The step time, without the profiler if that is known."""
        return self._manifest.step_ms

    @property
    def created(self) -> datetime:
        return datetime.fromtimestamp(self._manifest.created_ns / 1e9, UTC)

    @property
    def url(self) -> str:
        return self._sessions.url(self._manifest)

    @property
    def files(self) -> list[str]:
        return [artifact.key for artifact in self._manifest.artifacts]

    @property
    def summary(self) -> Summary:
        if self._summary is None:
            if layout.SUMMARY not in self.files:
                why = self.reason or f"It is {self.status}."
                why += " `orch merge` makes one." * (self.status == "complete")
                raise OrchError(f"Session {self.id} has no summary. {why}")
            self._summary = _parse_summary(self.read(layout.SUMMARY), self.id)
        return self._summary

    @property
    def table_names(self) -> list[str]:
        return self.summary.table_names

    def table(self, name: str) -> "pa.Table":
        """Return one of the summary's lists, such as `ranks`, as an Arrow table."""
        return self.summary.table(name)

    def progress(self) -> Progress:
        return self._poll(0)

    def wait(
        self, timeout_s: float | None = None, on_progress: Callable[[Progress], None] | None = None
    ) -> Self:
        """Wait until the session is over, however it ends, or raise TimeoutError."""
        return self._wait_until(lambda progress: progress.is_final, timeout_s, on_progress)

    def wait_for_verdict(
        self, timeout_s: float | None = None, on_progress: Callable[[Progress], None] | None = None
    ) -> Self:
        """Wait like `wait`, but only until `summary` can be read. The other files come later."""
        return self._wait_until(lambda p: p.is_final or p.has_verdict, timeout_s, on_progress)

    def stop(self) -> Self:
        """Close the window now, keep what was recorded, and wait for the summary."""
        self._send_action("stop")
        return self.wait()

    def cancel(self) -> Self:
        """Stop the samplers and drop what they recorded."""
        self._send_action("cancel")
        return self.wait(_CANCEL_TIMEOUT_S)

    def read(self, key: str) -> bytes:
        """Return the content of one of `files`, after checking its checksum."""
        with tempfile.TemporaryDirectory(prefix="orch-") as scratch:
            path = Path(scratch) / "file"
            self._copy(lambda manifest: self._sessions.fetch(manifest, manifest.require(key), path))
            return path.read_bytes()

    def download(
        self, folder: str | PathLike[str], ranks: str | Iterable[int] | None = None
    ) -> Path:
        """Copy the session into `folder`, with the raw files of only some ranks if given."""
        ranks = "all" if ranks is None else ranks
        chosen = ranks if isinstance(ranks, str) else list(ranks)
        self._copy(lambda manifest: _download(self._sessions, manifest, Path(folder), chosen))
        return Path(folder)

    def link(self, key: str = layout.REPORT, expires_s: int = 86_400) -> str:
        """Return a URL for one of `files` that needs no credentials."""
        if not 1 <= expires_s <= MAX_LINK_S:
            raise InputError("A link can last from 1 s to 7 days.")
        return self._sessions.link(self._manifest, self._manifest.require(key), expires_s)

    def merge(self) -> Self:
        """Make the summary again from the stored files, as this version of orch sees them."""
        self._manifest, self._summary = self._sessions.merge(self._manifest), None
        return self

    def delete(self) -> None:
        self._sessions.delete(self._manifest)

    def _copy(self, copy: Callable[[Manifest], None]) -> None:
        """Run `copy`, and retry if a checksum failed because the session was merged again."""
        try:
            copy(self._manifest)
        except CorruptError:
            current = self._sessions.reload(self._manifest)
            if current == self._manifest:
                raise
            self._manifest, self._summary = current, None
            copy(current)

    def _wait_until(
        self,
        reached: Callable[[Progress], bool],
        timeout_s: float | None = None,
        on_progress: Callable[[Progress], None] | None = None,
    ) -> Self:
        began_s = time.monotonic()
        while True:
            progress = self._poll(_POLL_S)
            if on_progress is not None:
                on_progress(progress)
            if reached(progress):
                return self
            if timeout_s is not None and time.monotonic() - began_s >= timeout_s:
                raise TimeoutError(f"Session {self.id} is still {progress.status}.")

    def _poll(self, wait_s: float) -> Progress:
        if not self._manifest.is_final and (progress := self._ask_controller(wait_s)):
            is_new = progress.has_verdict and layout.SUMMARY not in self.files
            if progress.is_stored and (progress.is_final or is_new):
                self._manifest, self._summary = self._sessions.reload(self._manifest), None
            elif progress.is_final:
                self._manifest.state, self._manifest.reason = progress.status, progress.detail
            else:
                self._manifest.state = progress.status
            return progress
        if not self._manifest.is_final:
            if wait_s and self._sessions.is_abandoned(self._manifest):
                raise OrchError(
                    f"The controller of session {self.id} has died. `orch merge` finishes it."
                )
            time.sleep(wait_s)
            self._manifest, self._summary = self._sessions.reload(self._manifest), None
        return Progress(id=self.id, status=self._manifest.state, detail=self.reason)

    def _ask_controller(self, wait_s: float) -> Progress | None:
        controller = self._controller(self.id)
        if controller is None:
            return None
        path = f"/sessions/{self.id}/progress"
        try:
            return controller.ask("GET", path, Progress, params={"wait_s": wait_s})
        except OrchError:
            # A detached controller exits as soon as its session is over.
            with contextlib.suppress(OrchError):
                if self._sessions.reload(self._manifest).is_final:
                    return None
            raise

    def _send_action(self, action: str) -> None:
        if self.progress().is_final:
            return
        controller = self._controller(self.id)
        if controller is None:
            raise OrchError(
                f"Session {self.id} is run by another controller, or by one that has died. "
                "Set ORCH_ADDRESS to that one, or finish it with `orch merge`."
            )
        controller.send("POST", f"/sessions/{self.id}/{action}")


def _download(sessions: Sessions, manifest: Manifest, folder: Path, ranks: str | list[int]) -> None:
    """Copy a session into a folder, which then opens as a session of its own.

    Running it again resumes or adds ranks. The manifest is written last, and lists what is there.
    """
    if not manifest.is_final:
        raise InputError(f"Session {manifest.id} is still {manifest.state}. Wait, or stop it.")

    def fetch(artifact: Artifact) -> None:
        path = folder / artifact.key
        if not (path.is_file() and Artifact.of_file(artifact.key, path) == artifact):
            sessions.fetch(manifest, artifact, path)

    try:
        kept = {None} | _chosen_ranks(manifest, ranks) | _ranks_in_folder(manifest, folder)
        artifacts = [a for a in manifest.artifacts if layout.rank_of(a.key) in kept]
        folder.mkdir(parents=True, exist_ok=True)
        download_all(fetch, artifacts)
        copy = manifest.model_copy(update={"artifacts": artifacts})
        write_whole(folder / layout.MANIFEST, copy.model_dump_json(indent=1).encode())
    except OSError as error:
        raise OrchError(f"Cannot write to {folder}: {error.strerror}.") from error


def _stored_ranks(manifest: Manifest) -> set[int]:
    ranks = (layout.rank_of(artifact.key) for artifact in manifest.artifacts)
    return {rank for rank in ranks if rank is not None}


def _chosen_ranks(manifest: Manifest, ranks: str | list[int]) -> set[int]:
    stored = _stored_ranks(manifest)
    try:
        wanted = parse_ranks(ranks) if isinstance(ranks, str) else [range(r, r + 1) for r in ranks]
    except ValueError as error:
        raise InputError(f"{error}.") from None
    for some in wanted or ():
        if not any(rank in some for rank in stored):
            raise InputError(
                f"Session {manifest.id} has no files of rank {some.start}. "
                + (f"Choose from {format_ranks(stored)}." if stored else "Leave the ranks out.")
            )
    return {rank for rank in stored if is_among(rank, wanted)}


def _ranks_in_folder(manifest: Manifest, folder: Path) -> set[int]:
    path = folder / layout.MANIFEST
    if not path.exists():
        return set()
    try:
        earlier = parse_manifest(path.read_bytes(), str(path))
    except StoreError:
        earlier = None
    if earlier is None or earlier.id != manifest.id:
        raise InputError(f"{path} is not session {manifest.id}'s. Download into another folder.")
    return _stored_ranks(earlier)


def _parse_summary(data: bytes, session_id: str) -> Summary:
    try:
        if msgspec.json.decode(data, type=_Versioned).schema_version > SCHEMA_VERSION:
            raise OrchError(f"Session {session_id} is from a newer orch. Upgrade to open it.")
        return msgspec.json.decode(data, type=Summary)
    except msgspec.DecodeError as error:
        raise OrchError(f"The summary is damaged ({error}). `orch merge` makes it again.") from None


class _Versioned(msgspec.Struct):
    schema_version: int
