"""Merges a store's newest session on N processes, and prints how long each stage took."""

import json
import sys
import time
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from itertools import pairwise
from multiprocessing import get_context
from typing import Any
from unittest.mock import patch

from orch.sessions import merge
from orch.sessions.digests import Digests, load_digests
from orch_storage.archive import Archive
from orch_storage.store import Store


def other_processes(count: int) -> Executor:
    """Return the executor for a merge on this process and `count` more, which have started."""
    if not count:
        return ThreadPoolExecutor()
    processes = ProcessPoolExecutor(count, get_context("spawn"))
    for task in [processes.submit(merge.warm_up) for _ in range(count)]:
        task.result()
    return processes


def main(store: str, process_count: str) -> None:
    archive = Archive(Store(store))
    manifest = archive.find("latest")
    times_s: list[float] = []

    def note_time() -> None:
        times_s.append(time.monotonic())

    def timed_load(*args: Any) -> Digests:
        digests = load_digests(*args)
        note_time()
        return digests

    merge.warm_up()
    with (
        other_processes(int(process_count) - 1) as tasks,
        patch.object(merge, "load_digests", timed_load),
    ):
        note_time()
        merge.merge_session(archive, manifest, tasks, note_time)
        note_time()
    print(json.dumps([end_s - start_s for start_s, end_s in pairwise(times_s)]))


if __name__ == "__main__":
    main(*sys.argv[1:])
