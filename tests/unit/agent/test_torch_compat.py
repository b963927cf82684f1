"""Only torch_compat.py may use torch's private names."""

import ast
import re
from pathlib import Path

import orch_agent

# Private members of Python, of C's library and of the agent itself.
NOT_TORCHS = {
    "_accept",
    "_exit",
    "_getframe",
    "_current_frames",
    "_asdict",
    "_replace",
    "_fields",
    "_fields_",
}


def test_no_other_module_uses_a_private_name():
    found = set()
    for path in Path(orch_agent.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            is_private = isinstance(node, ast.Attribute) and re.match(r"_(?!_)", node.attr)
            if is_private and ast.unparse(node.value) != "self" and path.name != "torch_compat.py":
                found.add(node.attr)

    assert found <= NOT_TORCHS
