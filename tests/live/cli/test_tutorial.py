"""The tutorial's commands print what the page shows."""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[3]


def shown_commands():
    page = (ROOT / "docs" / "tutorial.md").read_text()
    for block in re.findall(r"```console\n(.*?)```", page, re.DOTALL):
        for text in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]:
            yield text.split("\n", 1)


def test_the_commands_print_what_the_page_shows(tmp_path):
    (tmp_path / "tests").symlink_to(ROOT / "tests")
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    commands = list(shown_commands())

    for command, shown in commands:
        printed = subprocess.check_output(command, shell=True, cwd=tmp_path, env=env, text=True)
        pieces = (re.escape(" ".join(piece.split())) for piece in shown.split("..."))
        assert re.fullmatch(".*".join(pieces), " ".join(printed.split())), f"{command}\n{printed}"

    assert len(commands) > 5
    assert "log_gradients" in (tmp_path / "report.html").read_text()
