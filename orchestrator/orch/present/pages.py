"""Renders the HTML pages: a session's report, and the controller's live page.

Styles and scripts are inlined, so that each page is one file that needs no network.
"""

from collections.abc import Sequence
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

import jinja2
import msgspec
from markupsafe import Markup

from orch.collector import collector_paused
from orch.present import memory, roles, tables, verdict
from orch.present.figures import Figures, memory_flames, run_charts, step_map
from orch_analysis import wording
from orch_analysis.schema.summary import Summary
from orch_analysis.wording import counted, number, ranges

if TYPE_CHECKING:
    from orch_storage.manifest import Manifest

_ASSETS = Path(__file__).with_name("assets")
_MAX_NAMED = 8


@collector_paused()
def render_report(
    summary: Summary,
    figures: Figures | None = None,
    manifest: "Manifest | None" = None,
    sources: Sequence[str] = (),
) -> bytes:
    figures = figures or Figures()
    return fill(
        "report.html",
        summary=summary,
        status=verdict.status_of(summary),
        incomplete=verdict.incomplete(summary),
        sources=wording.some_of(sources),
        facts=_facts(summary, manifest, sources),
        gaps=_gaps(summary, manifest),
        data={
            "breakdown": verdict.breakdown(summary),
            "roofline": summary.flops and summary.flops.roofline,
            "run": run_charts(summary.history),
            "steps": step_map(summary),
            "flames": figures.flames,
            "charts": figures.charts,
            "memory_flames": memory_flames(summary.memory),
        },
        verdict=verdict,
        tables=tables,
        memory=memory,
        roles=roles,
        whole=None,
    )


def _facts(
    summary: Summary, manifest: "Manifest | None", sources: Sequence[str]
) -> list[tuple[str, str]]:
    """Return labelled facts on what the report covers."""
    measured = [rank for rank in summary.ranks if rank.status in ("ok", "partial")]
    total = verdict.rank_count(summary)
    nodes = {rank.node for rank in measured if rank.node}
    steps = {step for rank in measured for step in rank.steps}
    window_s = max((node.duration_s for node in summary.nodes), default=None)
    found = {
        "Session": summary.session.id if summary.session else "",
        "Incident": manifest.incident or "" if manifest else "",
        "Files": wording.some_of(sources, _MAX_NAMED),
        "Made": _moment(manifest.created_ns) if manifest else "",
        "Ranks": f"{ranges(r.rank for r in measured)} ({len(measured):,} of {total:,})"
        * bool(measured),
        "Nodes": ", ".join(sorted(nodes)) if len(nodes) <= _MAX_NAMED else f"{len(nodes):,}",
        "Steps": f"{ranges(steps)} ({counted(len(steps), 'step')})" if steps else "",
        "Window": f"{number(window_s)} s" if window_s else "",
        "Samplers": ", ".join(_samplers(manifest)) if manifest else "",
        "Version": f"orch {version('orch-profiler')}",
    }
    return [(label, text) for label, text in found.items() if text]


def _gaps(summary: Summary, manifest: "Manifest | None") -> list[str]:
    """Return a line for each sampler that fell short, and for each GPU reading that failed."""
    samplers = verdict.problem_lines(
        (f"{name} on rank", rank.rank, result.status, result.reason)
        for rank in (manifest.ranks if manifest else ())
        for name, result in rank.samplers.items()
    )
    unread = {
        f"The GPU reading {column}: {why}"
        for node in summary.nodes
        for gpu in node.gpus
        for column, why in gpu.unavailable.items()
    }
    return samplers + sorted(unread)


def _samplers(manifest: "Manifest") -> list[str]:
    results = (item for rank in manifest.ranks for item in rank.samplers.items())
    return sorted({name for name, result in results if result.status in ("ok", "partial")})


def _moment(time_ns: int) -> str:
    return f"{datetime.fromtimestamp(time_ns / 1e9, UTC):%Y-%m-%d %H:%M:%S} UTC"


def fill(template: str, **values: object) -> bytes:
    return _environment().get_template(template).render(values).encode(errors="replace")


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_ASSETS / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_printable,
    )
    environment.globals |= {"inline": _inline, "words": wording}
    environment.filters["data"] = _data
    return environment


def _inline(*paths: str) -> Markup:
    return Markup("\n".join((_ASSETS / path).read_text("utf-8") for path in paths))


def _data(value: object) -> Markup:
    """Return JSON for a script element, escaped so that no string in it can close the element."""
    return Markup(msgspec.json.encode(value).decode().replace("<", "\\u003c"))


def _printable(value: object) -> object:
    return wording.printable(value) if type(value) is str else value
