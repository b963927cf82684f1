"""Reads digests from the store. One that is absent or of another version is made again.

A node stores a copy of all its digests in one bundle, so requests follow nodes and not ranks.
"""

import contextlib
import math
import tempfile
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from orch.collector import collector_paused
from orch.errors import OrchError
from orch.present.figures import thinned
from orch.sessions.tasks import begin, result_of
from orch_analysis.reduce.digest import RankDigest, decode_digest, is_current
from orch_analysis.reduce.metrics import NodeDigest, decode_node_digest, encode_node_digest
from orch_analysis.schema import records
from orch_storage import layout
from orch_storage.archive import Archive
from orch_storage.errors import CorruptError, NotFoundError
from orch_storage.manifest import Artifact, Manifest
from orch_workers.capture.reducer import make_digest

_READS_AT_ONCE = 16
_NODES_IN_A_PART = 64
_DIGEST_FILES = (layout.DIGEST, layout.DIGEST_BUNDLE)

_Files = dict[str, Artifact]


@dataclass
class Gathered:
    """Digests as they are stored, in which form they pass quickly between processes."""

    digests: dict[str, bytes] = field(default_factory=dict)
    problems: dict[str, str] = field(default_factory=dict)
    """By folder, why it has no digest."""


@dataclass
class Digests:
    ranks: list[RankDigest] = field(default_factory=list)
    nodes: list[NodeDigest] = field(default_factory=list)
    problems: dict[str, str] = field(default_factory=dict)


def load_digests(archive: Archive, manifest: Manifest, tasks: Executor | None = None) -> Digests:
    """Return a session's digests. `tasks` gather those of a large one, and make any again."""
    node_count, parts = _node_count(manifest), _split_by_node(manifest)
    # More threads would only wait for the GIL.
    if tasks is None or isinstance(tasks, ThreadPoolExecutor) or part_count(manifest) == 1:
        return _decode_all(gather(archive, part, node_count, tasks) for part in parts)
    return _decode_all(_gather_in_tasks(archive, parts, node_count, tasks))


def _gather_in_tasks(
    archive: Archive, parts: list[Manifest], node_count: int, tasks: Executor
) -> Iterator[Gathered]:
    """Yield the parts as tasks deliver them, and meanwhile gather the last ones here.

    So the caller needs no free process to go on, and waits for none to start.
    """
    begun = deque((part, tasks.submit(gather, archive, part, node_count)) for part in parts)
    try:
        while begun:
            # Ray keeps a result in its small object store for as long as the future lives.
            part, task = begun.popleft() if begun[0][1].done() else begun.pop()
            yield gather(archive, part, node_count) if task.cancel() else result_of(task)
    finally:
        for _, task in begun:
            task.cancel()


def part_count(manifest: Manifest) -> int:
    """Return how many tasks it takes to gather a session's digests."""
    return math.ceil(_node_count(manifest) / _NODES_IN_A_PART)


def _node_count(manifest: Manifest) -> int:
    return len({result.node for result in manifest.ranks}) or 1


def _split_by_node(manifest: Manifest) -> list[Manifest]:
    """Divide a session's files into parts of whole nodes, which can be gathered apart."""
    homes = {layout.rank_folder(r.rank): layout.node_folder(r.node or "") for r in manifest.ranks}
    by_node: dict[str, list[Artifact]] = defaultdict(list)
    for artifact in manifest.artifacts:
        if folder := artifact.key.rpartition("/")[0]:
            by_node[homes.get(folder, folder)].append(artifact)
    nodes = list(by_node.values())
    parts = (nodes[at : at + _NODES_IN_A_PART] for at in range(0, len(nodes), _NODES_IN_A_PART))
    return [manifest.with_only([file for node in part for file in node]) for part in parts]


@collector_paused()
def gather(
    archive: Archive, manifest: Manifest, node_count: int = 1, tasks: Executor | None = None
) -> Gathered:
    """Return the digest of every rank and node whose record the manifest lists.

    Nodes' charts are thinned to their share of a report on `node_count` nodes. With `tasks`, large
    raw files are reduced there, since that can take gigabytes.
    """
    folders: dict[str, _Files] = defaultdict(dict)
    for artifact in manifest.artifacts:
        folder, _, name = artifact.key.rpartition("/")
        folders[folder][name] = artifact
    found, bundled = Gathered(), dict[str, bytes]()

    def read(artifact: Artifact | None) -> bytes:
        with contextlib.suppress(CorruptError, NotFoundError):
            return archive.read(manifest, artifact) if artifact else b""
        return b""

    def read_bundle(files: _Files) -> None:
        with contextlib.suppress(msgspec.DecodeError):
            data = read(files.get(layout.DIGEST_BUNDLE))
            bundled.update(msgspec.msgpack.decode(data, type=dict[str, bytes]))

    def ready(folder: str, data: bytes) -> bytes | None:
        if not _is_node(folder):
            return data if is_current(data) else None
        node = decode_node_digest(data)
        return encode_node_digest(thinned(node, node_count)) if node else None

    def rebuild(folder: str) -> bytes:
        raw = [f for name, f in folders[folder].items() if name not in _DIGEST_FILES]
        args = archive, manifest.with_only(raw), folder
        return begin(tasks, raw, _rebuild, *args)() if tasks else _rebuild(*args)

    def add(folder: str) -> None:
        files, data = folders[folder], bundled.get(folder, b"")
        if (stored := files.get(layout.DIGEST)) is None or not stored.matches(data):
            data = read(stored)
        try:
            found.digests[folder] = ready(folder, data) or rebuild(folder)
        except _Unusable as error:
            found.problems[folder] = str(error)

    recorded = {records.NODE_RECORD, records.RANK_RECORD}
    with ThreadPoolExecutor(_READS_AT_ONCE) as pool:
        list(pool.map(read_bundle, (folders[f] for f in folders if _is_node(f))))
        list(pool.map(add, (folder for folder, files in folders.items() if recorded & set(files))))
    return found


def _decode_all(parts: Iterable[Gathered]) -> Digests:
    """Decode the digests, and empty each part as it comes, so that none is held twice."""
    loaded = Digests()
    for part in parts:
        loaded.problems |= part.problems
        while part.digests:
            folder, data = part.digests.popitem()
            if _is_node(folder) and (node := decode_node_digest(data)):
                loaded.nodes.append(node)
            elif rank := decode_digest(data):
                loaded.ranks.append(rank)
            else:
                loaded.problems[folder] = "its digest is damaged"
    loaded.ranks.sort(key=lambda digest: digest.rank)
    loaded.nodes.sort(key=lambda digest: digest.summary.node)
    return loaded


def _is_node(folder: str) -> bool:
    return folder.startswith(layout.NODE_PREFIX)


class _Unusable(OrchError):
    """No digest can be made from a folder's files."""


def _rebuild(archive: Archive, manifest: Manifest, folder: str) -> bytes:
    """Reduce the manifest's files, which are those of one folder, to a digest."""
    with tempfile.TemporaryDirectory(prefix="orch-") as scratch:
        try:
            for artifact in manifest.artifacts:
                archive.fetch(manifest, artifact, Path(scratch) / artifact.key)
        except (CorruptError, NotFoundError) as error:
            raise _Unusable(str(error).rstrip(".")) from error
        try:
            return make_digest(Path(scratch) / folder)
        # What a rank recorded is not trusted, and one bad rank must not cost the others.
        except Exception as error:
            raise _Unusable(f"its files could not be reduced: {error}") from error
