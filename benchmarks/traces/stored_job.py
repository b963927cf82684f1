"""Stores the simulated large job as its nodes would, in a session that is ready to merge."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import msgspec

from benchmarks.traces.large_job import large_job_by_node
from orch.sessions.merge import add_outcomes
from orch.sessions.publish import new_manifest
from orch_analysis.reduce.digest import RankDigest, encode_digest
from orch_analysis.reduce.metrics import NodeDigest, encode_node_digest
from orch_analysis.schema import records
from orch_analysis.schema.history import RANK_HISTORY
from orch_storage import layout
from orch_storage.archive import Archive
from orch_storage.manifest import Artifact, Manifest, NodeOutcome, RankResult, SamplerResult

# A merge reads none of these, so they are only listed. Traces are not, so there is no timeline.
_RANK_FILES = (
    records.RANK_RECORD,
    RANK_HISTORY,
    layout.stacks_name("rank", 0),
    records.table_part(records.PROCESS_TABLE, 0),
)
_NODE_FILES = (
    records.NODE_RECORD,
    records.table_part(records.SYSTEM_TABLE, 0),
    records.table_part(records.GPU_TABLE, 0),
)
_SAMPLERS = {name: SamplerResult(status="ok") for name in ("torch", "pyspy", "nvml", "system")}


def store_large_job(archive: Archive, ranks: int, culprit: int) -> Manifest:
    return store_job(archive, large_job_by_node(ranks, culprit))


def store_job(archive: Archive, nodes: Iterable[tuple[list[RankDigest], NodeDigest]]) -> Manifest:
    manifest = new_manifest("profile", None, "large")
    with ThreadPoolExecutor(4) as pool:
        uploads = [pool.submit(_store_node, archive, manifest, *node) for node in nodes]
    add_outcomes(manifest, [upload.result() for upload in uploads])
    manifest.state = "merging"
    archive.save(manifest)
    return manifest


def _store_node(
    archive: Archive, manifest: Manifest, ranks: list[RankDigest], node: NodeDigest
) -> NodeOutcome:
    name = node.summary.node
    home = layout.node_folder(name)
    digests = {layout.rank_folder(digest.rank): encode_digest(digest) for digest in ranks}
    listed = [f"{folder}/{file}" for folder in digests for file in _RANK_FILES]
    listed += [f"{home}/{file}" for file in _NODE_FILES]
    digests[home] = encode_node_digest(node)
    files = {f"{folder}/{layout.DIGEST}": data for folder, data in digests.items()}
    files[f"{home}/{layout.DIGEST_BUNDLE}"] = msgspec.msgpack.encode(digests)
    outcome = NodeOutcome(
        node=name,
        ranks=[RankResult(rank=d.rank, node=name, status="ok", samplers=_SAMPLERS) for d in ranks],
        artifacts=[
            *(archive.put(manifest, key, data) for key, data in files.items()),
            *(Artifact.of_bytes(key, key.encode()) for key in listed),
        ],
    )
    archive.put(manifest, outcome.key, outcome.to_json())
    return outcome
