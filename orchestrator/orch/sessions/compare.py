"""Compares stored sessions, or two stretches of one run, for the live page."""

import tempfile
from datetime import datetime
from pathlib import Path

from orch.present.comparison import render_comparison
from orch.sessions.digests import load_digests
from orch.sessions.history import FoundRun
from orch.sessions.merge import trace_openers
from orch_analysis.compare.runs import ComparedRun, history_of, world_size_of
from orch_analysis.compare.verdict import compare
from orch_analysis.verdict.stretch import require_stretch
from orch_storage.archive import Archive
from orch_storage.manifest import Manifest


def comparison_page(
    archive: Archive, base: Manifest, candidate: Manifest, before_step: int | None
) -> bytes:
    """With `before_step`, the base is the steps of its history that came before that one."""
    with tempfile.TemporaryDirectory(prefix="orch-") as scratch:

        def run_of(manifest: Manifest) -> ComparedRun:
            traces = trace_openers(archive, manifest, Path(scratch, manifest.id))
            return ComparedRun(manifest.id, load_digests(archive, manifest).ranks, traces)

        before = run_of(base) if before_step is None else _steps_before(archive, base, before_step)
        sides = [before], [run_of(candidate)]
        return render_comparison(*compare(*sides, None), *sides)


def change_page(run: FoundRun, step: int, until: datetime | None) -> bytes:
    """Compare a run's steps from `step` on, up to a time, with the steps before. No capture."""
    steps = run.steps()
    end = steps.step if steps else step
    if steps and until:
        end = int(steps.step_at(round(until.timestamp() * 1e9)))

    def side(some: range) -> list[ComparedRun]:
        stretch = require_stretch(steps, some, run.world_size)
        return [ComparedRun(f"{run.job}@{some.start}-{some.stop - 1}", stretch=stretch)]

    base, candidate = side(range(step)), side(range(step, end))
    return render_comparison(*compare(base, candidate, None), base, candidate)


def _steps_before(archive: Archive, manifest: Manifest, step: int) -> ComparedRun:
    digests = load_digests(archive, manifest).ranks
    stretch = require_stretch(history_of(digests), range(step), world_size_of(digests))
    return ComparedRun(f"{manifest.id}@0-{step - 1}", stretch=stretch)
