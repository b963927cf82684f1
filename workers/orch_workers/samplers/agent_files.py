"""The samplers that the agent runs inside a rank, and how the files that it sends are saved."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
from isal import igzip

from orch_analysis.schema import records
from orch_storage import layout
from orch_storage.files import whole_file
from orch_workers.samplers.base import SamplerKind

_MAX_FLOPS_BYTES = 64 << 20
_BLOCK_BYTES = 1 << 20
_OPERATOR = b'"cat": "cpu_op"'
_EXTERNAL_ID = re.compile(rb'"External id": (\d+)')
_ANY_RANK: Any = "*"

TORCH = SamplerKind(
    name="torch", files=(records.trace_name(_ANY_RANK),), is_default=True, needs_torch=True
)
CPROFILE = SamplerKind(
    name="cprofile",
    files=(records.cprofile_name(_ANY_RANK),),
    needed_by_option="per_range",
    excludes_option="stacks",
)
# Its ranges go to a profiler that the user runs, such as Nsight Systems.
NVTX = SamplerKind(name="nvtx", needs_torch=True, excludes_sampler=TORCH.name)


def save(folder: Path, rank: int, kind: str, blocks: Iterator[bytes]) -> None:
    """Write one file from an agent into a rank's folder. The agent never chooses the path."""
    trace = folder / records.trace_name(rank)
    if kind == "trace":
        _write(trace, blocks)
    elif kind == "cprofile":
        _write(folder / records.cprofile_name(rank), blocks)
    elif kind.startswith("cprofile:"):
        _write(folder / layout.range_cprofile_name(rank, kind.removeprefix("cprofile:")), blocks)
    elif kind == "flops" and trace.exists():
        _write(trace, _with_flops(trace, _read_flops(blocks)))
    # Whatever else an agent sends is dropped.
    for _ in blocks:
        pass


def _write(path: Path, blocks: Iterator[bytes]) -> None:
    with (
        whole_file(path) as part,
        igzip.open(part, "wb", compresslevel=1)
        if path.suffix == ".gz"
        else part.open("wb") as file,
    ):
        for block in blocks:
            file.write(block)


def _read_flops(blocks: Iterator[bytes]) -> dict[int, int]:
    data = bytearray()
    for block in blocks:
        data += block
        if len(data) > _MAX_FLOPS_BYTES:
            raise ValueError("too many FLOP counts")
    return msgspec.json.decode(data, type=dict[int, int])


def _with_flops(trace: Path, flops: dict[int, int]) -> Iterator[bytes]:
    """Yield the trace, with `flops` in the arguments of each operator that has a count."""
    in_operator = False
    with igzip.open(trace, "rb") as file:
        while lines := file.readlines(_BLOCK_BYTES):
            for at, line in enumerate(lines):
                in_operator = _OPERATOR in line or (in_operator and b'"cat": ' not in line)
                found = _EXTERNAL_ID.search(line) if in_operator else None
                if found and int(found[1]) in flops:
                    count = b'"flops": %d, ' % flops[int(found[1])]
                    lines[at] = line[: found.start()] + count + line[found.start() :]
            yield b"".join(lines)
