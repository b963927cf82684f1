"""The `--attach` flag, which several commands share."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

from orch.cli.values import value

AttachFlag = Annotated[
    str | None,
    value(
        "TRACKER[:RUN]", "Attach the verdict and report to a run in mlflow or wandb.", "--attach"
    ),
]


def check_target(attach: str | None) -> None:
    """Refuse a target that cannot work before any time is spent on a result."""
    if attach is not None:
        from orch.trackers import named_run, parse_target

        named_run(*parse_target(attach))


@contextmanager
def report_path(report: str | None, attach: str | None) -> Iterator[str | None]:
    """Yield where to write the report. `--attach` needs one even if the user keeps none."""
    check_target(attach)
    if attach is None or report is not None:
        yield report
        return
    from tempfile import TemporaryDirectory

    with TemporaryDirectory(prefix="orch-") as folder:
        yield f"{folder}/report.html"
