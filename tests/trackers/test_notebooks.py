"""Results in the real IPython, pandas and polars."""

import polars
import pytest
from IPython.core.formatters import DisplayFormatter

from tests.support.results import KINDS


@pytest.mark.parametrize("kind", KINDS)
def test_ipython_shows_a_line_and_a_page(made, kind):
    shown, _ = DisplayFormatter().format(made[kind])

    assert shown["text/plain"] == repr(made[kind]) and "<h3>" in shown["text/html"]


@pytest.mark.parametrize("kind", KINDS)
def test_pandas_and_polars_take_every_table(made, kind):
    for table in map(made[kind].table, made[kind].table_names):
        assert table.to_pandas().shape == polars.from_arrow(table).shape == table.shape
