from typing import TYPE_CHECKING, Annotated, Any

import typer

from orch.cli import values
from orch.cli.output import JsonFlag, describe, emit
from orch.cli.values import AddressFlag, StoreFlag
from orch.errors import InputError

if TYPE_CHECKING:
    from orch.sdk.options import ProfileOptions


def _value(metavar: str, text: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, show_default=False)


def _switch(name: str, text: str) -> Any:
    return typer.Option(name, help=text)


Text = str | None
Number = int | None


def command(
    job: Annotated[Text, _value("NAME", "The job, as `orch jobs` lists it.")] = None,
    run: Annotated[Text, _value("ID", "One of several runs with that name.")] = None,
    pid: Annotated[list[int] | None, _value("PID", "Any process, not a job. Repeatable.")] = None,
    match: Annotated[Text, _value("PATTERN", "Any processes, by their command line.")] = None,
    ranks: Annotated[Text, _value("LIST", "all (the default), or such as 0,3,8-15.")] = None,
    nodes: Annotated[Text, _value("LIST", "Only the ranks on these nodes.")] = None,
    steps: Annotated[Number, _value("N", "Steps to record. Default: about 3 s of them.")] = None,
    duration: Annotated[Text, _value("TIME", "Or a time, such as 10s.")] = None,
    warmup_steps: Annotated[Number, _value("N", "Steps to discard first. Default: 1.")] = None,
    start_step: Annotated[Number, _value("N", "Begin at this step.")] = None,
    start_time: Annotated[Text, _value("WHEN", "Or at a date and time, or in 10m.")] = None,
    detach: Annotated[bool, _switch("--detach", "Record until `orch stop`; return now.")] = False,
    every: Annotated[Text, _value("TIME", "Repeat, such as every 30m. Needs `orch up`.")] = None,
    keep: Annotated[Number, _value("N", "With --every, keep only the last N sessions.")] = None,
    samplers: Annotated[
        Text, _value("LIST", "Of torch, pyspy, nvml, system (the default four), cprofile, nvtx.")
    ] = None,
    shapes: Annotated[bool, _switch("--shapes", "Trace operators' input shapes.")] = False,
    stacks: Annotated[bool, _switch("--stacks", "Trace Python calls. Has crashed jobs.")] = False,
    memory: Annotated[bool, _switch("--memory", "Trace tensor allocations.")] = False,
    flops: Annotated[bool, _switch("--flops", "Trace operators' FLOPs.")] = False,
    modules: Annotated[bool, _switch("--modules", "Trace modules by name.")] = False,
    per_range: Annotated[bool, _switch("--per-range", "A cProfile for each named range.")] = False,
    rate: Annotated[Number, _value("HZ", "py-spy's rate: 100, less on a full node.")] = None,
    native: Annotated[bool, _switch("--native", "Native frames. Slows the job by half.")] = False,
    gil: Annotated[bool, _switch("--gil", "Only py-spy samples that hold the GIL.")] = False,
    interval: Annotated[Text, _value("TIME", "Between metric samples; 0.1s at least.")] = None,
    samples_per_point: Annotated[Number, _value("N", "Metric samples to a stored point.")] = None,
    max_pause: Annotated[Text, _value("TIME", "The longest pause for a rank. Default: 3s.")] = None,
    max_events: Annotated[Number, _value("N", "Trace events per rank. Default: 500000.")] = None,
    max_disk: Annotated[Text, _value("SIZE", "Trace size per rank. Default: 2GB.")] = None,
    kineto_config: Annotated[Text, _value("FILE", "Defaults from a libkineto.conf.")] = None,
    store: StoreFlag = None,
    address: AddressFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Profile a running job, on all its ranks over the same steps."""
    from orch import Client
    from orch.cli.follow import follow

    options: ProfileOptions = {
        "run": run,
        "pids": pid,
        "match": match,
        "ranks": ranks,
        "nodes": nodes,
        "steps": steps,
        "duration_s": values.seconds("--duration", duration),
        "warmup_steps": warmup_steps,
        "start_step": start_step,
        "start_time": values.moment("--start-time", start_time, future=True),
        "samplers": samplers,
        "shapes": shapes or None,
        "stacks": stacks or None,
        "memory": memory or None,
        "flops": flops or None,
        "modules": modules or None,
        "per_range": per_range,
        "rate_hz": rate,
        "native": native,
        "gil": gil,
        "interval_s": values.seconds("--interval", interval),
        "samples_per_point": samples_per_point,
        "max_pause_s": values.seconds("--max-pause", max_pause),
        "max_events": max_events,
        "max_disk_bytes": values.size("--max-disk", max_disk),
        "kineto_config": kineto_config,
    }
    every_s = values.seconds("--every", every)
    if keep is not None and every_s is None:
        raise InputError("--keep goes with --every. `orch prune` deletes other old sessions.")
    with Client(address, store=store) as client:
        if every_s is not None:
            made = client.schedule(job, every_s=every_s, keep=keep, **options)
            text = f"Schedule {made.id} is made. End it with `orch schedules --delete {made.id}`."
            emit({"schedule": made}, as_json, text)
            return
        if not detach:
            follow(lambda: client.submit(job, **options), as_json)
        session = client.start(job, detach=True, **options)
        text = f"Session {session.id} is {session.status}. End it with `orch stop {session.id}`."
        emit({"session": describe(session)}, as_json, text)
