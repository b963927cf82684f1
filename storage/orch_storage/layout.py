"""Every key in a store. Sessions live at SCOPE/JOB/SESSION/; orch's own notes under `.orch/`."""

import hashlib
import re
import secrets
from datetime import UTC, datetime
from pathlib import PurePosixPath

MANIFEST = "manifest.json"
SUMMARY = "summary.json"
REPORT = "report.html"
TIMELINE = "timeline.json.gz"
MERGED_CPROFILE = "all-ranks.prof"
DIGEST = "digest.msgpack"
NODE_OUTCOME = "outcome.json"

OPEN_SESSIONS = ".orch/open"
SCHEDULES = ".orch/schedules"
PROBES = ".orch/probes"

SESSION_ID = re.compile(r"\d{8}-\d{6}-[0-9a-f]{7}")
_RANK_FOLDER = re.compile(r"rank-(\d+)/")
_MAX_SEGMENT_BYTES = 160

_CONTENT_TYPES = {
    ".json": "application/json",
    ".html": "text/html; charset=utf-8",
    ".gz": "application/gzip",
    ".parquet": "application/vnd.apache.parquet",
    ".msgpack": "application/vnd.msgpack",
    ".svg": "image/svg+xml",
    ".txt": "text/plain; charset=utf-8",
}


def new_session_id(now: datetime | None = None) -> str:
    """UTC date, time, milliseconds and a random tail, so that ids sort by time."""
    now = (now or datetime.now(UTC)).astimezone(UTC)
    return f"{id_floor(now)}-{now.microsecond // 1000:03d}{secrets.token_hex(2)}"


def id_floor(moment: datetime) -> str:
    """Sorts before the id of every session made at or after `moment`."""
    return f"{moment.astimezone(UTC):%Y%m%d-%H%M%S}"


def segment(name: str) -> str:
    """A user's text as one readable part of a key: never a path, hidden, or too long."""
    quoted = re.sub(
        r"[^\w.@=-]|^\.",
        lambda found: "".join(f"%{byte:02X}" for byte in found[0].encode(errors="replace")),
        name,
    )
    raw = quoted.encode()
    if len(raw) <= _MAX_SEGMENT_BYTES:
        return quoted or "%00"
    start = raw[: _MAX_SEGMENT_BYTES - 9].decode(errors="ignore")
    return f"{start}-{hashlib.sha256(raw).hexdigest()[:8]}"


def session_prefix(scope: str, job: str, session_id: str) -> str:
    return f"{segment(scope)}/{segment(job)}/{session_id}"


def rank_folder(rank: int) -> str:
    return f"rank-{rank:05d}"


def node_folder(node: str) -> str:
    return f"node-{segment(node)}"


def rank_of(key: str) -> int | None:
    """The rank that an artifact belongs to, if any."""
    found = _RANK_FOLDER.match(key)
    return int(found[1]) if found else None


def content_type(key: str) -> str:
    return _CONTENT_TYPES.get(PurePosixPath(key).suffix, "application/octet-stream")
