"""What a user asks a session to record. `options.py` says how an option is declared."""

from typing import Annotated, Any, Self

from pydantic import AwareDatetime, BeforeValidator, Field, field_validator, model_validator

from orch_workers.options import MAX_TRACED_S, Flag, SamplerOptions, option, switch
from orch_workers.samplers.base import SamplerKind
from orch_workers.samplers.registry import SAMPLERS

MAX_STEPS = 10_000
MAX_DURATION_S = 7 * 86_400
MAX_POINTS = 100_000

_NUMBER_WORDS = {4: "four", 5: "five", 6: "six", 7: "seven", 8: "eight", 9: "nine"}


def _ranks_text(value: Any) -> Any:
    if isinstance(value, int):
        return str(value)
    if isinstance(value, list | tuple | range | set):
        return ",".join(map(str, value))
    return value


def _names(value: Any) -> Any:
    if isinstance(value, str):
        if names := [name.strip() for name in value.split(",") if name.strip()]:
            return names
        raise ValueError("it names nothing, so give a list such as a,b or leave it out")
    return value


def _samplers_help() -> str:
    defaults = [name for name, kind in SAMPLERS.items() if kind.is_default]
    others = [name for name in SAMPLERS if name not in defaults]
    count = _NUMBER_WORDS.get(len(defaults), len(defaults))
    return f"Of {', '.join(defaults)} (the default {count}), {', '.join(others)}."


def flag_of(name: str) -> str | None:
    """Return the flag that sets a field of the spec, if there is such a field."""
    field = SessionSpec.model_fields.get(name)
    return (
        next((item.name for item in field.metadata if isinstance(item, Flag)), None)
        if field
        else None
    )


Name = Annotated[str, Field(min_length=1, max_length=256)]
_Sampler = Annotated[str, Field(json_schema_extra={"enum": [*SAMPLERS]})]


class SessionSpec(SamplerOptions):
    """Which ranks to record, when, and with which samplers."""

    job: Name | None = option("--job NAME", "The job, as `orch jobs` lists it.")
    run: Name | None = option("--run ID", "One of several runs with that name.")
    scope: Name | None = option("--scope NAME", "Only in this namespace, or of this user.")
    pids: list[int] = option(
        "--pid PID", "Any process, not a job. Repeatable.", default=[], max_length=256
    )
    match: Name | None = option("--match PATTERN", "Any processes, by their command line.")
    ranks: Annotated[str, BeforeValidator(_ranks_text)] = option(
        "--ranks LIST", "all (the default), or such as 0,3,8-15.", default="all", max_length=100_000
    )
    nodes: Annotated[list[Name], BeforeValidator(_names)] = option(
        "--nodes LIST", "Only the ranks on these nodes.", default=[]
    )
    inject: bool = switch("--inject", "Load the agent into ranks that have none.")
    steps: int | None = option(
        "--steps N", "Steps to record. Default: 3 s; on a GPU, 3-5.", ge=1, le=MAX_STEPS
    )
    duration_s: float | None = option(
        "--duration TIME", "Or a time, such as 10s.", gt=0, le=MAX_DURATION_S
    )
    warmup_steps: int = option(
        "--warmup-steps N", "Steps to discard first. Default: 1.", default=1, ge=1, le=1000
    )
    start_step: int | None = option("--start-step N", "Begin at this step.", ge=0)
    start_time: AwareDatetime | None = option(
        "--start-time WHEN", "Or at a date and time, or in 10m."
    )
    samplers: Annotated[list[_Sampler] | None, BeforeValidator(_names)] = option(
        "--samplers LIST", _samplers_help(), min_length=1
    )

    @property
    def names_processes(self) -> bool:
        return bool(self.pids or self.match)

    @property
    def active_samplers(self) -> list[SamplerKind]:
        """Return the samplers that were named, or else the defaults that suit the request."""
        if self.samplers is not None:
            return [SAMPLERS[name] for name in dict.fromkeys(self.samplers)]
        kinds = SAMPLERS.values()
        if (self.duration_s or 0) > MAX_TRACED_S:
            return [kind for kind in kinds if kind.is_default and kind.is_bounded]
        return [
            kind
            for kind in kinds
            if (kind.needed_by_option and getattr(self, kind.needed_by_option))
            or (kind.is_default and not (kind.runs_in_rank and self.names_processes))
        ]

    @property
    def in_process_samplers(self) -> list[str]:
        """Return the names of the active samplers that the agent runs inside the rank."""
        return [kind.name for kind in self.active_samplers if kind.runs_in_rank]

    @property
    def is_bounded(self) -> bool:
        """Return whether all of its samplers may run for longer than `MAX_TRACED_S`."""
        return all(kind.is_bounded for kind in self.active_samplers)

    @property
    def locks_ranks(self) -> bool:
        """Return whether it needs its ranks to itself. Metrics over a set time touch no rank."""
        return not (self.is_bounded and self.duration_s and not self.inject)

    @property
    def metrics_interval_s(self) -> float:
        """Return `interval_s`, or else one as fine as the number of stored points allows."""
        duration_s = self.duration_s or 0
        return self.interval_s or (0.1 if duration_s <= 60 else max(1, duration_s / MAX_POINTS))

    @field_validator("samplers")
    @classmethod
    def _are_registered(cls, names: list[str] | None) -> list[str] | None:
        for name in names or ():
            if name not in SAMPLERS:
                raise ValueError(f"{name!r} is not one of {', '.join(SAMPLERS)}")
        return names

    @model_validator(mode="after")
    def _check(self) -> Self:
        duration_s = self.duration_s or 0
        if not (self.job or self.run or self.names_processes):
            raise ValueError("name a job with --job, or processes with --pid or --match")
        if self.inject and self.names_processes:
            raise ValueError("--inject is for a job, so name one with --job, not --pid or --match")
        if self.steps and self.duration_s:
            raise ValueError("give --steps or --duration, not both")
        if self.start_step is not None and self.start_time:
            raise ValueError("give --start-step or --start-time, not both")
        self._check_samplers()
        if duration_s > MAX_TRACED_S and not self.is_bounded:
            bounded = " and ".join(name for name, kind in SAMPLERS.items() if kind.is_bounded)
            raise ValueError(f"only the {bounded} samplers run for over {MAX_TRACED_S} s")
        if round(duration_s / self.metrics_interval_s / self.samples_per_point) > MAX_POINTS:
            raise ValueError(
                f"this would store over {MAX_POINTS:,} points: "
                "raise --interval or --samples-per-point"
            )
        return self

    def _check_samplers(self) -> None:
        active = {kind.name for kind in self.active_samplers}
        for name, kind in SAMPLERS.items():
            excluded, needing = kind.excludes_option, kind.needed_by_option
            if {name, kind.excludes_sampler} <= active:
                raise ValueError(
                    f"the {kind.excludes_sampler} and {name} samplers cannot run together"
                )
            if name in active and excluded and getattr(self, excluded):
                raise ValueError(f"the {name} sampler cannot run with {flag_of(excluded)}")
            if name not in active and needing and getattr(self, needing):
                raise ValueError(f"{flag_of(needing)} needs the {name} sampler")
