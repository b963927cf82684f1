"""Finds the recordings of real GPU jobs, and reads the tables of a report in the browser."""

from pathlib import Path

import pytest

OWN = Path(__file__).parents[1] / "recordings"
SHARED = Path(__file__).parents[3] / "shared" / "data" / "gpu"


def recording(name):
    """A session's folder. Skips the test if only the shared data has it, and that is absent."""
    folders = (root / name / "session" for root in (OWN, SHARED))
    return next(filter(Path.is_dir, folders), None) or pytest.skip(f"{name} is not in ../shared")


def saved(folder, report):
    path = folder / "report.html"
    path.write_bytes(report)
    return path.as_uri()


def table_named(page, title):
    return page.locator(".table", has=page.locator("h3", has_text=title))


def column(table, header, rows="tr"):
    index = table.locator("th").all_text_contents().index(header)
    return table.locator(f"{rows} > td:nth-child({index + 1})").all_text_contents()
