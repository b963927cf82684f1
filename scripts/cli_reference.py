"""Writes the reference in docs/cli.md from the commands themselves."""

from pathlib import Path

import typer

from orch.cli.main import build_app

PAGE = Path(__file__).parents[1] / "docs" / "cli.md"
MARK = "<!-- `make docs` generates the rest. -->\n"


def reference() -> str:
    root = typer.main.get_command(build_app())
    parent = typer.Context(root, info_name="orch", terminal_width=100)
    sections = [PAGE.read_text().partition(MARK)[0] + MARK]
    for name, command in root.commands.items():
        context = typer.Context(command, parent, name, terminal_width=100)
        sections.append(f"## orch {name}\n\n```\n{command.get_help(context)}\n```\n")
    return "\n".join(sections)


if __name__ == "__main__":
    PAGE.write_text(reference())
