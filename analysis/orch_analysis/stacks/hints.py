"""Tells what a stack is for, from the libraries that it is in and from its functions' names."""

import re

from orch_analysis.schema.stacks import Stack
from orch_analysis.stacks.code import before_imports, origin

# Each pattern matches a library's `path:function`. These are evidence, whatever the job's names.
_PURPOSES = {
    "checkpoint": re.compile(
        r"(?:torch/serialization\.py|safetensors/\w+\.py):_?(?:legacy_)?(?:save|serialize)"
        r"|torch/distributed/checkpoint/(?:state_dict_saver\.py:|\w+\.py:_?write)"
        r"|(?:transformers|accelerate|deepspeed|\w*lightning)/.*:"
        r"_?save_(?:\w+_)?(?:checkpoint|model|pretrained|state)$"
    ),
    "evaluation": re.compile(
        r"transformers/trainer\w*\.py:evaluat|\w*lightning/.*evaluation_loop\.py:"
    ),
    "autotuning": re.compile(r"triton/(?:runtime/autotuner\.py:_?bench|testing\.py:do_bench)"),
}
_LIBRARIES = {
    "traceback": re.compile(r"(?:traceback|linecache)\.py:"),
    "empty_cache": re.compile(r"torch/(?:cuda|accelerator)/memory\.py:empty_cache"),
    "logging": re.compile(r"(?:logging|tensorboard\w*|wandb|mlflow|tqdm|torch/utils/tensorboard)/"),
    "network": re.compile(r"(?:socket|ssl)\.py:|(?:http|urllib3?|requests|httpx|botocore)/"),
    "subprocess": re.compile(r"subprocess\.py:"),
    "waiting": re.compile(r"(?:queue\.py:(?:get|put)|threading\.py:(?:wait|join|acquire))"),
    "files": re.compile(r"(?:shutil|gzip|tarfile|zipfile|pickle)\.py:|(?:json|fsspec)/"),
}
_NAMES = {
    "checkpoint": re.compile(
        r"\W*_?(?:save(?:_(?:checkpoint|ckpt|model|state))?|checkpoint(?:ing)?|ckpt)\W*", re.I
    ),
    "evaluation": re.compile(
        r"\W*_?(?:run_|do_)?(?:eval(?:uate|uation)?|validat(?:e|ion))(?:_(?:loop|model|step))?\W*",
        re.I,
    ),
}


def purpose_of(stack: Stack) -> str | None:
    """Return what a known library shows the stack to be doing, if it is more than a phase."""
    return _first_match(_PURPOSES, stack)


def hint_of(stack: Stack) -> str | None:
    own = (frame.function for frame in stack if origin(frame.file).kind == "project")
    named = next(filter(None, map(called, own)), None)
    return purpose_of(stack) or named or _first_match(_LIBRARIES, stack) or _in_module(stack)


def _in_module(stack: Stack) -> str | None:
    """Return `module` if the job's innermost line only calls a library's module."""
    for frame in reversed(stack):
        kind, _, path = origin(frame.file)
        if kind == "project" or path == "torch/nn/modules/module.py":
            return None if kind == "project" else "module"
    return None


def called(name: str) -> str | None:
    """Return `checkpoint` or `evaluation` if a function or a range is named for one."""
    plain = name.rpartition(".")[2]
    return next((what for what, pattern in _NAMES.items() if pattern.fullmatch(plain)), None)


def _first_match(patterns: dict[str, re.Pattern[str]], stack: Stack) -> str | None:
    calls = [
        f"{origin(frame.file).path}:{frame.function.rpartition('.')[2]}"
        for frame in before_imports(stack)
        if origin(frame.file).kind != "project"
    ]
    return next((what for what, one in patterns.items() if any(map(one.match, calls))), None)
