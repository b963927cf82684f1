"""Builds the stand-in for NVIDIA's library, which the real pynvml then loads."""

import json
import subprocess
from pathlib import Path

FIRST_GPU, SECOND_GPU = "GPU-aaaa-1111", "GPU-bbbb-2222"


def counters_of(recording):
    """Returns the value of FAKE_NVML_COUNTERS that replays a recorded job's counters."""
    folder = Path(__file__).parents[1] / "recordings" / recording
    until_s = json.loads((folder / "measured.json").read_text())["first_profile_began_s"]
    return f"{until_s}:{folder / 'counters.csv'}"


def build_library(folder, *flags):
    """Returns the folder, for LD_LIBRARY_PATH."""
    source, name = Path(__file__).with_name("libnvidia_ml.c"), "libnvidia-ml.so.1"
    command = [
        "gcc",
        "-shared",
        "-fPIC",
        f"-Wl,-soname,{name}",
        *flags,
        "-o",
        folder / name,
        source,
    ]
    subprocess.run(command, check=True)
    return folder
