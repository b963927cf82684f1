import subprocess
import sys

import pytest

from orch_workers.injection.errors import Refusal
from orch_workers.injection.interpreter import Build

TORCH = "torch/_C.cpython-312-x86_64-linux-gnu.so"
TORCHAO = "torchao/_C_mxfp8.cpython-310-x86_64-linux-gnu.so"
MAPS_FILES = """
import mmap, sys
files = [open(path, "r+b") for path in sys.argv[1:]]
maps = [mmap.mmap(file.fileno(), 0) for file in files]
print(flush=True)
sys.stdin.read()
"""


def build_with(folder, *modules):
    paths = [folder / name for name in modules]
    for path in paths:
        path.parent.mkdir()
        path.write_bytes(b"module")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", MAPS_FILES, *paths], **pipes) as process:
        process.stdout.readline()
        return Build.of(process.pid)


def test_a_module_that_is_named_for_another_python_does_not_mislead(tmp_path):
    assert build_with(tmp_path, TORCH, TORCHAO) == Build(12, "", "x86_64")


def test_without_torchs_module_nothing_is_guessed(tmp_path):
    with pytest.raises(Refusal, match="cannot be told"):
        build_with(tmp_path, TORCHAO)
