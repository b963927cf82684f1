"""`orch profile`. Most of its flags are derived from the fields of `SessionSpec`."""

import functools
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Annotated, Any, cast

from orch.cli import values
from orch.cli.attaching import AttachFlag, check_target
from orch.cli.output import JsonFlag, VerboseFlag, describe, emit, finish_with_summary, note
from orch.cli.values import AddressFlag, StoreFlag, switch, value
from orch.errors import InputError, OrchError

if TYPE_CHECKING:
    from orch.sdk.options import ProfileOptions
    from orch.sdk.session import Session
    from orch_analysis.compare.runs import ComparedRun
    from orch_analysis.schema.compare import Comparison
    from orch_analysis.schema.summary import Summary
    from orch_workers.options import Flag

# These two are keyed by a flag's metavar. Any other flag is passed on as text.
_TYPES: dict[str, Any] = {"N": int | None, "HZ": int | None, "PID": list[int] | None}
_PARSERS: dict[str | None, Callable[[str, str | None], object]] = {
    "TIME": values.seconds,
    "SIZE": values.size,
    "WHEN": functools.partial(values.moment, future=True),
}


def command(
    detach: Annotated[bool, switch("--detach", "Record until `orch stop`; return now.")] = False,
    every: Annotated[
        str | None, value("TIME", "Repeat, such as every 30m. Needs `orch up`.")
    ] = None,
    keep: Annotated[int | None, value("N", "With --every, keep only the last N sessions.")] = None,
    against: Annotated[str | None, value("SESSION", "Then compare it with this one.")] = None,
    attach: AttachFlag = None,
    kineto_config: Annotated[str | None, value("FILE", "Defaults from a libkineto.conf.")] = None,
    store: StoreFlag = None,
    address: AddressFlag = None,
    verbose: VerboseFlag = False,
    as_json: JsonFlag = False,
    **fields: Any,
) -> None:
    """Profile a running job, on all its ranks over the same steps."""
    from orch import Client
    from orch.cli.follow import follow

    given = {name: _parse(flag, fields[name]) for name, (flag, _) in _spec_flags().items()}
    job = given.pop("job")
    options = cast("ProfileOptions", given | {"kineto_config": kineto_config})
    every_s = values.seconds("--every", every)
    if keep is not None and every_s is None:
        raise InputError("--keep goes with --every. `orch prune` deletes other old sessions.")
    if against is not None and (detach or every_s is not None):
        raise InputError("--against waits for the session. Use `orch compare` on it later instead.")
    if attach is not None and (detach or every_s is not None):
        raise InputError("--attach waits for the session. Give it to `orch show` later instead.")
    check_target(attach)
    with Client(address, store=store) as client, ExitStack() as cleanup:
        if every_s is not None:
            made = client.schedule(job, every_s=every_s, keep=keep, **options)
            text = f"Schedule {made.id} is made. End it with `orch schedules --delete {made.id}`."
            emit({"schedule": made}, as_json, text)
            return
        if not detach:
            base = None if against is None else _base(against, cleanup, store, address)
            session = client.submit(job, **options)
            follow(session, to_verdict=not as_json)
            comparison = _compared(base, session.wait(), cleanup) if base else None
            if attach:
                _attach(session, attach)
            finish_with_summary(
                session.summary,
                as_json,
                verbose=verbose,
                with_modules=bool(given["modules"]),
                comparison=comparison,
                when_stored=lambda: _stored(session),
            )
        session = client.start(job, detach=True, **options)
        text = f"Session {session.id} is {session.status}. End it with `orch stop {session.id}`."
        emit({"session": describe(session)}, as_json, text)


def _attach(session: "Session", to: str) -> None:
    from orch.trackers import attach

    try:
        attach(session, to)
    except OrchError as error:
        again = f"The session is stored. Try again with `orch show {session.id} --attach {to}`."
        raise OrchError(f"{error}\n{again}") from error


def _stored(session: "Session") -> "Summary":
    """Wait for the session's other files, and return its summary as it then is."""
    said = session.summary.session
    if said and said.status != session.wait().status:
        raise OrchError(f"Session {session.id} failed. {session.reason}")
    return session.summary


def _base(
    against: str, cleanup: ExitStack, store: str | None, address: str | None
) -> "ComparedRun":
    """Open the base first, so that a typo costs the job no capture, and `latest` is the last."""
    from orch.comparing import open_run

    return open_run(against, cleanup, store, address).require_steps()


def _compared(base: "ComparedRun", session: "Session", cleanup: ExitStack) -> "Comparison | None":
    from orch.comparing import open_run
    from orch_analysis.compare.verdict import compare

    try:
        return compare([base], [open_run(session, cleanup, None, None)], None)[0]
    except InputError as error:
        note(f"There is no comparison. {error}")
        return None


def with_flags() -> Callable[..., None]:
    """Return `command` with the spec's flags. It loads pydantic, which `orch --help` must not."""
    *own, _ = (
        p.replace(kind=p.KEYWORD_ONLY) for p in inspect.signature(command).parameters.values()
    )
    derived = [_parameter(name, flag, text) for name, (flag, text) in _spec_flags().items()]
    # The help lists what and when to record, how to repeat it, the samplers, and then the rest.
    when = [p.name for p in derived].index("samplers")
    repeat = [p.name for p in own].index("kineto_config")
    parameters = [*derived[:when], *own[:repeat], *derived[when:], *own[repeat:]]

    @functools.wraps(command)
    def with_signature(**arguments: Any) -> None:
        command(**arguments)

    vars(with_signature)["__signature__"] = inspect.Signature(parameters)
    with_signature.__annotations__ = {p.name: p.annotation for p in parameters}
    return with_signature


def _spec_flags() -> dict[str, tuple["Flag", str]]:
    """Return the flag and the help of each field of the spec, the samplers' options last."""
    from orch_workers.options import Flag, SamplerOptions
    from orch_workers.spec import SessionSpec

    fields = SessionSpec.model_fields
    return {
        name: (flag, fields[name].description or "")
        for name in sorted(fields, key=lambda name: name in SamplerOptions.model_fields)
        for flag in fields[name].metadata
        if isinstance(flag, Flag)
    }


def _parameter(name: str, flag: "Flag", text: str) -> inspect.Parameter:
    if flag.metavar is None:
        kind, option, default = bool | None, switch(flag.name, text), None
    else:
        kind = _TYPES.get(flag.metavar, str | None)
        option, default = value(flag.metavar, text, flag.name), None
    keyword = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(name, keyword, default=default, annotation=Annotated[kind, option])


def _parse(flag: "Flag", given: Any) -> Any:
    """Return a flag's value in the field's unit, or None if the flag was not given."""
    if flag.metavar in _PARSERS:
        return _PARSERS[flag.metavar](flag.name, given)
    return given
