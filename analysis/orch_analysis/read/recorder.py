"""Reads the dumps of PyTorch's flight recorder, as pickles or as JSON."""

import re
from collections.abc import Collection, Iterator, Sequence
from itertools import pairwise
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from orch_analysis.errors import InputError
from orch_analysis.read import pickles
from orch_analysis.read.files import MAX_RANK, decode_text
from orch_analysis.schema.hang import DEFAULT_GROUP, GLOO_SIDE, Group, Operation, Recorder
from orch_analysis.stacks.code import UserCode

MAX_BYTES = 128 << 20
MAX_ENTRIES = 4096
MAX_PENDING = 128
LATEST_COUNT = 32

_P2P = re.compile(r"(send|recv) \d+(?:->|<-)(\d{1,7})")
_Count = Annotated[int, Meta(ge=-1, le=2**63 - 1)]


class _Entry(Struct):
    process_group: tuple[str, str] | str
    profiling_name: str
    collective_seq_id: _Count | None = None
    seq_id: _Count = 0  # Its name before torch 2.4.
    pg_id: _Count | None = None
    is_p2p: bool = False
    state: str = ""
    retired: bool = False
    time_created_ns: _Count = 0
    # Left unconverted, since a pickle can point every entry at one huge list.
    input_sizes: Any = None
    frames: Any = None

    @property
    def group(self) -> str:
        return self.process_group if isinstance(self.process_group, str) else self.process_group[0]

    @property
    def name(self) -> str:
        return self.profiling_name[:100].rpartition(":")[2]


class _Config(Struct):
    desc: str = ""
    ranks: Any = "[]"


class _Status(Struct):
    last_enqueued_collective: _Count = -1


class _Dump(Struct):
    entries: Annotated[list[_Entry], Meta(max_length=1_000_000)] = []
    pg_config: dict[str, _Config] = {}
    pg_status: dict[str, _Status] = {}


def read_recorder(dumps: Sequence[bytes], name: str) -> Recorder:
    """Return the state of one rank's flight recorders.

    A rank can have two dumps: NCCL has a recorder of its own, and the other backends share one.
    """
    groups: dict[str, Group] = {}
    entries: list[tuple[_Entry, bool]] = []
    for data in dumps:
        try:
            dump = _decode(data)
            _keep_apart(dump, groups)
            groups = _groups(dump) | groups
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            raise InputError(
                f"{name} is not a usable flight-recorder dump: {error}. Dump it again."
            ) from None
        entries += reversed(list(_with_pending(dump.entries[-MAX_ENTRIES:])))
    if len(dumps) > 1:
        entries.sort(key=lambda pair: pair[0].time_created_ns)
    operations = list(_operations([entry for entry, _ in entries], groups))
    states = list(zip(operations, (pending for _, pending in entries), strict=True))
    # The first gap can hold start-up, which says nothing about the job's pace.
    times_ns = [operation.created_ns for operation in operations[1:]][-8 * LATEST_COUNT :]
    return Recorder(
        groups=groups,
        pending=[operation for operation, pending in states if pending][:MAX_PENDING],
        latest=[operation for operation, pending in states if not pending][-LATEST_COUNT:],
        newest_ns=max((operation.created_ns for operation in operations), default=0),
        longest_gap_ns=max((end - start for start, end in pairwise(times_ns)), default=None),
    )


def _decode(data: bytes) -> _Dump:
    is_pickle = data.startswith(pickles.MAGIC)
    document = pickles.load_plain(data) if is_pickle else msgspec.json.decode(decode_text(data))
    if not (isinstance(document, dict) and {"entries", "pg_config"} & document.keys()):
        raise ValueError("it has no `entries`")
    # JSON dumps write some numbers as strings.
    return msgspec.convert(document, _Dump, strict=False)


def _keep_apart(dump: _Dump, earlier: Collection[str]) -> None:
    """Rename gloo's side of a group that has NCCL too. Each backend counts for itself."""
    for entry in dump.entries:
        if entry.group in earlier and entry.profiling_name.startswith("gloo"):
            description = "" if isinstance(entry.process_group, str) else entry.process_group[1]
            entry.process_group = f"{entry.group}{GLOO_SIDE}", description


def _groups(dump: _Dump) -> dict[str, Group]:
    # gloo files all of its groups under one empty name.
    configs = {name: config for name, config in dump.pg_config.items() if name}
    groups = {}
    members_left = 16 * MAX_RANK
    for name, config in configs.items():
        groups[name] = Group(description=config.desc[:100], ranks=_members(config.ranks))
        if (members_left := members_left - len(groups[name].ranks)) < 0:
            raise ValueError("its groups have too many members")
    ids: dict[str, str] = {}
    for entry in dump.entries:
        if entry.group not in groups:
            named = isinstance(entry.process_group, tuple)
            groups[entry.group] = Group(description=entry.process_group[1][:100] if named else "")
        group = groups[entry.group]
        group.issued = max(group.issued, _sequence(entry))
        ids[entry.group] = str(entry.pg_id)
    for name, pg_id in (_ids_by_order(list(configs), list(dump.pg_status), ids) | ids).items():
        if pg_id in dump.pg_status:
            groups[name].counted = dump.pg_status[pg_id].last_enqueued_collective
    return groups


def _members(ranks: Any) -> list[int]:
    listed = msgspec.json.decode(ranks or "[]") if isinstance(ranks, str) else ranks
    return msgspec.convert(listed, list[Annotated[int, Meta(ge=0, lt=MAX_RANK)]])


def _ids_by_order(names: list[str], ids: list[str], known: dict[str, str]) -> dict[str, str]:
    """Return each group's local id, or nothing if that would contradict the `known` ids.

    `pg_status` is keyed by an id that only entries give. Names and ids both count up as groups are
    made, so they can be paired in order.
    """
    if len(names) != len(ids) or not all(text.isdecimal() for text in names + ids):
        return {}
    paired = dict(zip(sorted(names, key=int), sorted(ids, key=int), strict=True))
    return paired if known.items() <= paired.items() else {}


def _sequence(entry: _Entry) -> int:
    return entry.seq_id if entry.collective_seq_id is None else entry.collective_seq_id


def _with_pending(entries: list[_Entry]) -> Iterator[tuple[_Entry, bool]]:
    """Yield each entry and whether it is unfinished, newest first."""
    # gloo only retires its entries. NCCL completes them, and retires one that timed out too.
    has_states = any(entry.state == "completed" for entry in entries)
    moved_on: set[str] = set()
    batch: _Entry | None = None
    for entry in reversed(entries):
        # The parts of a batch are never updated: the entry that follows them stands for all.
        in_batch = batch and batch.group == entry.group and not entry.retired
        if not (batch and in_batch and (entry.is_p2p or _sequence(entry) == _sequence(batch))):
            batch = entry if entry.name == "coalesced" else None
        judged = batch or entry
        timed_out = has_states and entry.group not in moved_on
        pending = judged.state != "completed" and (timed_out or not judged.retired)
        if judged.profiling_name.startswith("gloo"):
            pending = not judged.retired
        if not pending:
            moved_on.add(entry.group)
        if not (entry.name == "coalesced" and entry.is_p2p):
            yield entry, pending


def _operations(entries: list[_Entry], groups: dict[str, Group]) -> Iterator[Operation]:
    predecessors: dict[tuple[str, ...], set[tuple[str, ...]]] = {}
    previous: tuple[str, ...] = ()
    for entry, site in zip(entries, _sites(entries), strict=True):
        sizes = _sizes(entry.input_sizes)
        kind = (entry.group, entry.name, site or sizes)
        seen = predecessors.setdefault(kind, set())
        p2p = _P2P.fullmatch(entry.name)
        yield Operation(
            group=entry.group,
            sequence=_sequence(entry),
            name=p2p[1] if p2p else entry.name,
            p2p=entry.is_p2p or bool(p2p),
            peer=_global_rank(int(p2p[2]), groups[entry.group]) if p2p else None,
            sizes=sizes,
            site=site,
            created_ns=entry.time_created_ns,
            has_started=entry.state == "started",
            order="usual" if previous in seen else "early" if seen else "new",
        )
        seen.add(previous)
        previous = kind


def _global_rank(index: int, group: Group) -> int | None:
    if index < len(group.ranks):
        return group.ranks[index]
    return index if group.description == DEFAULT_GROUP and index < MAX_RANK else None


def _sizes(sizes: Any) -> str:
    """Return the first input's shape, as text."""
    shape = sizes[0] if isinstance(sizes, list) and sizes else None
    if not isinstance(shape, list):
        return ""
    return str([size for size in shape[:16] if isinstance(size, int)])


def _sites(entries: list[_Entry]) -> list[str | None]:
    """Return the line of the user's code that issued each entry."""
    stacks = list(map(pickles.Stacks().of, (entry.frames for entry in entries)))
    distinct = {id(stack): stack for stack in stacks}
    code = UserCode(distinct.values())
    frames = {key: code.deepest(stack) for key, stack in distinct.items()}
    return [frame.location if (frame := frames[id(stack)]) else None for stack in stacks]
