"""The options of a session, as keyword arguments."""

from collections.abc import Sequence
from datetime import datetime
from os import PathLike
from typing import Any, TypedDict

from pydantic import ValidationError

from orch.errors import invalid_fields
from orch_storage.spec import SessionSpec


class ProfileOptions(TypedDict, total=False):
    """The fields of `SessionSpec`. None stands for the default."""

    run: str | None
    pids: Sequence[int] | None
    match: str | None
    ranks: str | int | Sequence[int] | None
    nodes: str | Sequence[str] | None
    steps: int | None
    duration_s: float | None
    warmup_steps: int | None
    start_step: int | None
    start_time: datetime | None
    samplers: str | Sequence[str] | None
    shapes: bool | None
    stacks: bool | None
    memory: bool | None
    flops: bool | None
    modules: bool | None
    per_range: bool | None
    rate_hz: int | None
    native: bool | None
    gil: bool | None
    interval_s: float | None
    samples_per_point: int | None
    max_pause_s: float | None
    max_events: int | None
    max_disk_bytes: int | None
    kineto_config: str | PathLike[str] | None


def make_spec(job: str | None, options: ProfileOptions) -> SessionSpec:
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    if isinstance(given.get("start_time"), datetime):
        given["start_time"] = given["start_time"].astimezone()
    try:
        return SessionSpec(job=job, **given)
    except ValidationError as error:
        raise invalid_fields(error.errors()) from None
