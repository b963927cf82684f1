"""Attaches a verdict and its report to a run in MLflow or in Weights & Biases."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from os import PathLike
from pathlib import Path
from time import time_ns

import msgspec

from orch.errors import InputError, OrchError
from orch.present import notebook
from orch.present.notebook import Result
from orch.sdk.session import Session
from orch_analysis.schema.compare import Comparison
from orch_analysis.schema.summary import Summary
from orch_storage import layout

_FIGURES = "step_ms", "unprofiled_step_ms", "best_step_ms", "gpu_busy_pct", "lost_pct", "change_pct"
_NAMES = {
    "Summary": "profile",
    "JobHistory": "history",
    "Comparison": "comparison",
    "GpuMemory": "memory",
}
_WANDB_TIMEOUT_S = 120


@dataclass(frozen=True)
class _Attachment:
    prefix: str
    texts: dict[str, str]
    figures: dict[str, float]
    page: str
    document: str


def attach(result: Result | Session, to: str, *, report: str | PathLike[str] | None = None) -> None:
    """Attach a result's verdict, its main figures and its report to an experiment's run.

    Args:
        result: A session, a summary, a comparison, a history or a GPU's memory.
        to: `"mlflow"` or `"wandb"` for this process's run, or else for the one that
            `MLFLOW_RUN_ID` or `WANDB_RUN_ID` names. `"mlflow:ID"` and `"wandb:ID"` name any run.
        report: An HTML file to attach, such as `analyze` and `compare` write. By default, a
            session's own report, or one that is made from the result.

    Raises:
        InputError: The tracker is not installed, or no run is named.
        OrchError: The tracker refused it, or could not be reached.
    """
    tracker, run_id = parse_target(to)
    attachment = _attachment(result, report)
    with _explained(tracker):
        _TRACKERS[tracker](attachment, run_id)


def parse_target(to: str) -> tuple[str, str | None]:
    """Return the name of a tracker that is installed, and a run's id if one is given."""
    tracker, colon, run_id = to.partition(":")
    if tracker not in _TRACKERS or (colon and not run_id):
        raise InputError(f"Attach to mlflow, wandb, mlflow:RUN_ID or wandb:RUN_ID, not {to!r}.")
    if find_spec(tracker) is None:
        raise InputError(f"{tracker} is not installed. Install `orch-profiler[{tracker}]`.")
    return tracker, run_id or None


def named_run(tracker: str, run_id: str | None) -> str:
    """Return the id that was given, or else the one in the tracker's own variable."""
    variable = f"{tracker.upper()}_RUN_ID"
    if found := run_id or os.environ.get(variable):
        return found
    raise InputError(f"No {tracker} run is active. Name one, as {tracker}:RUN_ID or in {variable}.")


def _attachment(given: Result | Session, report: str | PathLike[str] | None) -> _Attachment:
    result = given.wait().summary if isinstance(given, Session) else given
    if not isinstance(result, Result):
        raise InputError(
            f"Attach a session or one of orch's results, not a {type(given).__name__}."
        )
    texts = {"verdict": notebook.headline(result)}
    # An empty text replaces what an earlier verdict left on the run.
    if isinstance(result, Comparison):
        texts |= {"gate": result.gate or ""}
    else:
        first = next(iter(result.findings), None)
        texts |= {name: getattr(first, name, None) or "" for name in ("cause", "location")}
    if isinstance(result, Summary):
        texts["session"] = result.session.id if result.session else ""
    return _Attachment(
        prefix=f"orch/{_NAMES[type(result).__name__]}",
        texts=texts,
        figures={n: v for n in _FIGURES if (v := getattr(result, n, None)) is not None},
        page=_page(given, result, report).decode(errors="replace"),
        document=msgspec.json.encode(result).decode(),
    )


def _page(given: Result | Session, result: Result, report: str | PathLike[str] | None) -> bytes:
    from orch.present.pages import render_report

    if report is not None:
        try:
            return Path(report).read_bytes()
        except OSError as error:
            raise InputError(f"Cannot read {report}: {error.strerror}.") from None
    if isinstance(given, Session) and layout.REPORT in given.files:
        return given.read(layout.REPORT)
    if isinstance(result, Summary):
        return render_report(result)
    return f'<!doctype html>\n<meta charset="utf-8">\n{notebook.as_html(result)}'.encode()


@contextmanager
def _explained(tracker: str) -> Iterator[None]:
    try:
        yield
    except OrchError:
        raise
    except Exception as error:
        # Each tracker passes on the errors of its stores and transports, which share no base.
        raise OrchError(f"Cannot attach to the {tracker} run: {error}") from error


def _to_mlflow(attachment: _Attachment, run_id: str | None) -> None:
    """Write through the client, which neither starts the run nor ends it."""
    import mlflow
    from mlflow.entities import Metric, RunTag

    if run_id is None and (active := mlflow.active_run()):
        run_id = active.info.run_id
    run_id, client, prefix = named_run("mlflow", run_id), mlflow.MlflowClient(), attachment.prefix
    client.log_text(run_id, attachment.page, f"{prefix}/report.html")
    client.log_text(run_id, attachment.document, f"{prefix}/result.json")
    now_ms = time_ns() // 10**6
    client.log_batch(
        run_id,
        metrics=[Metric(f"{prefix}/{k}", v, now_ms, 0) for k, v in attachment.figures.items()],
        tags=[RunTag(f"{prefix}/{name}", text) for name, text in attachment.texts.items()],
        synchronous=True,
    )


def _to_wandb(attachment: _Attachment, run_id: str | None) -> None:
    """Write only to the run's summary, since logging would advance the job's own step."""
    import wandb

    def write(run: "wandb.Run") -> None:
        values: dict[str, object] = {**attachment.texts, **attachment.figures}
        values["report"] = wandb.Html(attachment.page, inject=False, data_is_not_path=True)
        run.summary.update({f"{attachment.prefix}/{name}": one for name, one in values.items()})

    if wandb.run and run_id in (None, wandb.run.id):
        return write(wandb.run)
    # This process is a guest: the run's state, output and machine stay those of the job.
    settings = wandb.Settings(
        x_primary=False,
        x_update_finish_state=False,
        x_disable_meta=True,
        x_disable_stats=True,
        console="off",
        silent=True,
        init_timeout=_WANDB_TIMEOUT_S,
        finish_timeout=_WANDB_TIMEOUT_S,
        finish_timeout_raises=True,
    )
    run_id = named_run("wandb", run_id)
    with wandb.init(id=run_id, resume="must", reinit="create_new", settings=settings) as run:
        return write(run)


_TRACKERS = {"mlflow": _to_mlflow, "wandb": _to_wandb}
