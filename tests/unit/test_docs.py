"""The docs say what the code does."""

import ast
import re
import runpy
from pathlib import Path

import pytest

import orch
from orch.sdk.options import ProfileOptions

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_command_line_reference_is_current():
    reference = runpy.run_path(str(ROOT / "scripts" / "cli_reference.py"))["reference"]

    assert (ROOT / "docs" / "cli.md").read_text() == reference(), "run `make docs`"


def test_the_sdk_page_lists_every_public_name():
    page = (ROOT / "docs" / "sdk.md").read_text()
    members = [name for cls in (orch.Client, orch.Session) for name in vars(cls) if name[0] != "_"]

    names = [*orch.__all__, *members, *ProfileOptions.__annotations__]
    assert [name for name in names if not re.search(rf"[`.]{name}\b", page)] == []


def test_troubleshooting_quotes_messages_that_orch_has():
    def text(node):
        if isinstance(node, ast.JoinedStr):
            return "".join(text(part) or "..." for part in node.values)
        return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""

    trees = (ast.parse(path.read_text()) for path in ROOT.glob("[a-z]*/orch*/**/*.py"))
    messages = "\n".join(filter(None, (text(node) for tree in trees for node in ast.walk(tree))))
    quoted = re.findall(r'^\| "(.+?)"', (ROOT / "docs" / "troubleshooting.md").read_text(), re.M)

    pieces = [piece for message in quoted for piece in message.split("...")]
    assert quoted and [piece for piece in pieces if piece.strip() not in messages] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"]\((?!https?://|#)([^)#]+)", page.read_text())

    assert [link for link in links if not (page.parent / link).exists()] == []
