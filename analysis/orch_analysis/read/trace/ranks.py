"""Finds the rank of a trace: from its file's name, or by splitting a file of several ranks."""

import re
from collections.abc import Sequence
from pathlib import PurePath
from typing import TypeVar

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from orch_analysis.errors import InputError
from orch_analysis.read.files import MAX_RANK
from orch_analysis.read.trace.model import ABSENT, GPU_WORK, STEP_PREFIX, Kind, Trace
from orch_analysis.spans import Mask, is_any, rows_where

BY_ORDER = "order"

_NUMBER = r"[-_=. ]?(\d{1,7})(?!\d)"
# A local rank or a node's rank repeats within a job, so it is no rank.
_RANK = re.compile(
    r"(?<!local)(?<!local[-_ ])(?<!node[-_ ])(?:(?<![a-z])|(?<=global))rank" + _NUMBER, re.I
)
_WORKER = re.compile(r"(?<![a-z])worker_?(\d{1,7})(?![\da-z])", re.I)
_LAST_NUMBER = re.compile(r"(\d+)(?:\.[a-z]\w*)*$", re.I)

T = TypeVar("T")

_COLUMNS = (
    *("kind", "name", "track", "start_ns", "duration_ns", "correlation", "external_id"),
    *("sequence", "inputs", "blocks"),
)
# Mergers that keep process ids apart with a label put it first, as in `[TP02] 102`.
_LABEL = re.compile(r"(.*\d.*?)[\s_:/-]+\d+")


def rank_in_name(path: PurePath) -> int | None:
    """Return the rank that a path names, or None.

    It looks for `rank3` or `rank-3` in the file's name, then in its folder's, and then for
    `worker3` in the file's name.
    """
    for pattern, text in ((_RANK, path.name), (_RANK, path.parent.name), (_WORKER, path.name)):
        if (match := pattern.search(text)) and int(match[1]) <= MAX_RANK:
            return int(match[1])
    return None


def rank_at_end(path: PurePath) -> int | None:
    """Return the rank that a path names, or else the number that ends its name, as in `dump_3`."""
    rank, number = rank_in_name(PurePath(path.name)), _LAST_NUMBER.search(path.name)
    if rank is None:
        rank = int(number[1]) if number else rank_in_name(path)
    return rank if rank is not None and rank < MAX_RANK else None


def ranks_from_option(rank_from: str, names: Sequence[str]) -> dict[str, int]:
    """Return the rank of each of `names` that `--rank-from` gives one to."""
    if rank_from == BY_ORDER:
        return {name: rank for rank, name in enumerate(sorted(names, key=natural_order))}
    hint = f"Give `{BY_ORDER}`, or a pattern with one group of digits, such as 'gpu(\\d+)'."
    try:
        pattern = re.compile(rank_from)
    except re.error as error:
        raise InputError(f"--rank-from {rank_from} is not a pattern ({error}). {hint}") from None
    if pattern.groups != 1:
        raise InputError(f"--rank-from {rank_from} has {pattern.groups} groups. {hint}")
    last_match = {name: ["", *pattern.findall(name)][-1] for name in names}
    ranks = {
        name: int(digits)
        for name, digits in last_match.items()
        if digits.isdecimal() and int(digits) <= MAX_RANK
    }
    if not ranks:
        raise InputError(f"--rank-from {rank_from} finds no rank in {names[0]}. {hint}")
    return ranks


def natural_order(name: str) -> list[str]:
    """Return a sort key that puts `gpu2` before `gpu10`."""
    return [part.zfill(24) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]


def split_ranks(trace: Trace, name: str) -> list[Trace]:
    """Return one trace for each process that trains, in order. Most files have only one.

    Raises InputError if the processes wrote over each other.
    """
    with_operators = _processes_with(trace, is_any(trace.kind, Kind.OPERATOR))
    if len(with_operators) < 2:
        return [trace]
    pids = sorted({track.pid for track in trace.tracks}, key=lambda pid: natural_order(str(pid)))
    process = np.array([pids.index(track.pid) for track in trace.tracks])[trace.track]
    is_step = np.array([text.startswith(STEP_PREFIX) for text in trace.names])[trace.name]
    leads = (is_step & (trace.kind == Kind.ANNOTATION)) | (trace.kind == Kind.RUNTIME)
    hosts = sorted(map(pids.index, with_operators & _processes_with(trace, leads)))
    if len(hosts) < 2:
        return [trace]
    if trace.metadata.rank is not None and trace.warnings:
        raise InputError(
            f"{name}: {len(hosts)} processes wrote to this one path, over each other's events. "
            "Put the rank in each trace's file name, and record again."
        )
    owner = np.full(len(pids), ABSENT)
    owner[hosts] = hosts
    labels = [match[1] if (match := _LABEL.fullmatch(str(pid))) else None for pid in pids]
    launches = [trace.correlation[(process == h) & (trace.kind == Kind.RUNTIME)] for h in hosts]
    for device in np.unique(process[np.isin(trace.kind, GPU_WORK)]).tolist():
        launched = trace.correlation[process == device]
        fits = [
            (labels[host] == labels[device], np.isin(launched, own).sum())
            for host, own in zip(hosts, launches, strict=True)
        ]
        owner[device] = hosts[fits.index(max(fits))]
    world_size = max(trace.metadata.world_size or 0, len(hosts))
    return [
        _part(trace, np.flatnonzero(owner[process] == host), rank, world_size)
        for rank, host in enumerate(hosts)
    ]


def _processes_with(trace: Trace, chosen: Mask) -> set[int | str]:
    """Return the ids of the processes that have any of the chosen rows."""
    tracks = rows_where(np.bincount(trace.track[chosen]))
    return {trace.tracks[track].pid for track in tracks.tolist()}


def _part(trace: Trace, rows: NDArray[np.intp], rank: int, world_size: int) -> Trace:
    position = np.full(len(trace), ABSENT)
    position[rows] = np.arange(len(rows))

    def moved(by_row: dict[int, T]) -> dict[int, T]:
        return {int(position[row]): one for row, one in by_row.items() if position[row] != ABSENT}

    return replace(
        trace,
        **{column: getattr(trace, column)[rows] for column in _COLUMNS},
        comms=moved(trace.comms),
        flops=moved(trace.flops),
        arguments=moved(trace.arguments),
        # Memory events do not say whose they are.
        memory=replace(
            trace.memory,
            **{f: getattr(trace.memory, f)[:0] for f in trace.memory.__struct_fields__},
        ),
        metadata=replace(trace.metadata, rank=rank, world_size=world_size),
        warnings=[],
    )
