"""The keys in a store. Sessions live at SCOPE/JOB/SESSION/, and orch's own notes in `.orch/`.

The files that analysis opens by name are named in `orch_analysis.schema.records`.
"""

import contextlib
import hashlib
import re
import secrets
from datetime import UTC, datetime
from pathlib import PurePosixPath
from urllib.parse import unquote

MANIFEST = "manifest.json"
SUMMARY = "summary.json"
REPORT = "report.html"
TIMELINE = "timeline.json.gz"
MERGED_CPROFILE = "all-ranks.prof"
DIGEST = "digest.msgpack"
DIGEST_BUNDLE = "all-digests.msgpack"
NODE_OUTCOME = "outcome.json"
NODE_PREFIX = "node-"
STACK_FILES = "stacks*.gz"
# In a node's spool only.
SPOOL_DESTINATION = "destination.json"

OPEN_SESSIONS = ".orch/open"
SCHEDULES = ".orch/schedules"
PROBES = ".orch/probes"
HISTORIES = ".orch/history"
INCIDENTS = ".orch/incidents"
WATCHES = ".orch/watches"
INDEX = ".orch/index"
LAST_SCAN = ".orch/last-scan.json"

Scopes = frozenset[str] | None
"""The scopes that someone may see. None is all of them."""

SESSION_ID = re.compile(r"\d{8}-\d{6}-[0-9a-f]{7}")
_RANK_FOLDER = re.compile(r"rank-(\d+)/")
_MAX_SEGMENT_BYTES = 160
_INVERSION = str.maketrans("0123456789abcdef", "fedcba9876543210")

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
    """Return the UTC date, time and milliseconds, with a random tail, so that ids sort by time."""
    now = (now or datetime.now(UTC)).astimezone(UTC)
    return f"{id_floor(now)}-{now.microsecond // 1000:03d}{secrets.token_hex(2)}"


def id_floor(moment: datetime) -> str:
    """Return text that sorts before the id of every session made at or after `moment`."""
    # Years at the ends of the calendar overflow in another zone, or print with too few digits.
    bounded = min(max(moment, datetime(1970, 1, 1, tzinfo=UTC)), datetime(9999, 1, 1, tzinfo=UTC))
    return f"{bounded.astimezone(UTC):%Y%m%d-%H%M%S}"


def segment(name: str) -> str:
    """Turn a user's text into one readable part of a key that is no path, hidden or too long."""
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


def holds(name_segment: str, text: str | None) -> bool:
    """Return whether the name that made a segment has that text in it, in any case."""
    return (text or "").casefold() in unquote(name_segment).casefold()


def session_prefix(scope: str, job: str, session_id: str) -> str:
    return f"{segment(scope)}/{segment(job)}/{session_id}"


def rank_folder(rank: int) -> str:
    return f"rank-{rank:05d}"


def node_folder(node: str) -> str:
    return NODE_PREFIX + segment(node)


def outcome_key(node: str) -> str:
    return f"{node_folder(node)}/{NODE_OUTCOME}"


def lease_key(session_id: str) -> str:
    return f"{OPEN_SESSIONS}/{session_id}"


def schedule_key(schedule_id: str) -> str:
    return f"{SCHEDULES}/{schedule_id}.json"


def is_within(scope: str | None, scopes: Scopes) -> bool:
    return scopes is None or scope in scopes


def is_folder_within(folder: str, scopes: Scopes) -> bool:
    """Return whether a key that begins with a scope's folder is in one of those scopes."""
    return scopes is None or folder.partition("/")[0] in map(segment, scopes)


def id_of(prefix: str) -> str:
    return prefix.rpartition("/")[2]


def inverted(session_id: str) -> str:
    """Return text that sorts in the opposite order. Doing it twice gives the id back."""
    return session_id.translate(_INVERSION)


def index_key(prefix: str) -> str:
    job, _, session_id = prefix.rpartition("/")
    return f"{INDEX}/{inverted(session_id)}/{job}"


def indexed_prefix(key: str) -> str | None:
    """Return the session's folder for a key that is relative to the index, if it is one."""
    name, _, job = key.partition("/")
    is_entry = SESSION_ID.fullmatch(inverted(name)) and job.count("/") == 1
    return f"{job}/{inverted(name)}" if is_entry else None


def watch_key(job: str, scope: str | None) -> str:
    return f"{WATCHES}/{segment(f'{job}/{scope}' if scope else job)}.json"


def incident_key(incident_id: str, job: str) -> str:
    """Return a key that sorts by time and shows the job. The id is made like a session's."""
    return f"{INCIDENTS}/{incident_id}-{segment(job)}.json"


def is_incident_of(key: str, job: str) -> bool:
    found = SESSION_ID.search(key)
    return found is not None and key == incident_key(found[0], job)


def launch_name(started: datetime, run: str) -> str:
    """Name one launch. A job that is started again on the same rendezvous keeps its run id."""
    return f"{id_floor(started)}-{run}"


def history_folder(scope: str, job: str, launch: str) -> str:
    return f"{HISTORIES}/{segment(scope)}/{segment(job)}/{launch}"


def run_of(launch: str) -> str:
    return launch.rpartition("-")[2]


def start_of(launch: str) -> datetime | None:
    """Return the time in a launch's name. Someone may have renamed its folder."""
    with contextlib.suppress(ValueError):
        return datetime.strptime(f"{launch[:15]}Z", "%Y%m%d-%H%M%S%z")
    return None


def launch_of(history_folder: str) -> str:
    return history_folder.rpartition("/")[2]


def is_launch(history_folder: str, run: str | None) -> bool:
    """Return whether `run` is the folder's launch or its run id. None stands for any."""
    return run is None or f"-{launch_of(history_folder)}".endswith(f"-{run}")


def history_key(folder: str, node: str, worker_id: str) -> str:
    return f"{folder}/{segment(node)}-{worker_id}.json.gz"


def snapshot_name(rank: int) -> str:
    """Name a snapshot of GPU memory, which lies beside its launch's histories."""
    return f"memory-rank-{rank}.pickle"


def stacks_name(role: str, pid: int | str, *, is_timed: bool = True) -> str:
    """Name the samples of a `rank`, a `loader` or another `process`. Untimed ones are text."""
    stem = "stacks" if role == "rank" else f"stacks-{role}-{pid}"
    return f"{stem}.{'json' if is_timed else 'txt'}.gz"


def range_cprofile_name(rank: int, range_name: str) -> str:
    name = segment(re.sub(r"[^\w.-]+", "_", range_name))
    return f"rank-{rank}.{name}.prof"


def flight_recorder_key(rank: int, number: int) -> str:
    return f"{rank_folder(rank)}/{flight_recorder_name(rank, number)}"


def flight_recorder_name(rank: int, number: int) -> str:
    return f"flight-recorder-{number}-rank-{rank}"


def rank_of(key: str) -> int | None:
    """Return the rank that an artifact belongs to, if any."""
    found = _RANK_FOLDER.match(key)
    return int(found[1]) if found else None


def content_type(key: str) -> str:
    return _CONTENT_TYPES.get(PurePosixPath(key).suffix, "application/octet-stream")
