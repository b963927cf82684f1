"""Tells from file names whose code a frame is, and what a stack is doing."""

import re
import sys
from collections.abc import Iterable
from functools import lru_cache
from itertools import pairwise
from typing import Literal, NamedTuple

from orch_analysis.schema.stacks import Frame, Stack

Activity = Literal[
    "communication", "compilation", "data_loading", "backward", "forward", "optimizer", "python"
]
Framework = Literal["trainer", "lightning", "deepspeed"]

# Only libraries that launch a job or that torch calls back need be here: any other
# installed package is a library already.
KNOWN_LIBRARIES = frozenset(
    """
    PIL accelerate albumentations apex bitsandbytes click datasets deepspeed diffusers einops
    fairscale fire flash_attn horovod hydra keras lightning lightning_fabric lightning_utilities
    litdata numpy orch orch_agent pandas peft pytorch_lightning ray scipy sklearn streaming
    tensorflow timm torch torch_geometric torchao torchaudio torchdata torchmetrics torchrec
    torchvision tqdm transformer_engine transformers triton trl typer typing_extensions
    webdataset xformers
    """.split()  # noqa: SIM905
)

_INSTALLED = re.compile(r".*/(?:site|dist)-packages/(([^/.]+).*)")
_STDLIB = re.compile(r"/lib(?:64)?/python\d\.\d+t?/(.*)|/Python\d+/Lib/(.*)")
_CHECKOUT = re.compile(
    r"/(torch/(?:nn|autograd|optim|distributed|utils|cuda|amp|profiler|_\w+)[/.].*|orch_agent/.*)"
)
_GENERATED = re.compile(
    r"^<(?!ipython-input|stdin>)|/torchinductor_|/\.triton/|/torch_compile_debug/"
    r"|\.(?:so[.\d]*|dylib|dll|pyd|c|cc|cpp|cu|cuh|h|hpp|rs)$"
)
_CONSOLE_SCRIPT = re.compile(r"/bin/[^/.]+$")

_COMMUNICATION_FILES = (
    "torch/distributed/distributed_c10d.py",
    "torch/distributed/c10d_logger.py",
    "torch/distributed/_functional_collectives.py",
)
# These wait in native code, with no frame of the files above.
_COMMUNICATION_FUNCTIONS = frozenset(
    {
        "_distributed_broadcast_coalesced",
        "_sync_params_and_buffers",
        "_verify_param_shape_across_processes",
        "_wait_batch_p2p",
        "foreach_all_gather_copy_out",
    }
)
_ENGINE_FILES = ("torch/autograd/__init__.py", "torch/autograd/graph.py")
# In order of precedence: a transform is a module, checkpointing runs forward inside backward,
# and an optimizer's closure runs both.
_PHASE_FILES: tuple[tuple[Activity, tuple[str, ...]], ...] = (
    ("compilation", ("torch/_dynamo/convert_frame.py", "torch/_inductor/compile_fx.py")),
    ("data_loading", ("torch/utils/data/", "torchdata/")),
    ("backward", _ENGINE_FILES),
    ("forward", ("torch/nn/modules/module.py",)),
    ("optimizer", ("torch/optim/",)),
)

# The files that run each framework's loop. Trainer and Lightning can both drive DeepSpeed.
_FRAMEWORK_FILES: tuple[tuple[Framework, tuple[str, ...]], ...] = (
    ("trainer", ("transformers/trainer.py",)),
    ("lightning", ("lightning/pytorch/", "pytorch_lightning/")),
    ("deepspeed", ("deepspeed/",)),
)
_LOOP_FILES = tuple(file for _, files in _FRAMEWORK_FILES[:2] for file in files)

_COMPREHENSIONS = frozenset({"<genexpr>", "<listcomp>", "<setcomp>", "<dictcomp>"})
_ENGINE_CALLS = ("backward", "grad", "_engine_run_backward")
_PYTHON_ROOTS = ("<module>", "_bootstrap", "_run_module_as_main")


class Origin(NamedTuple):
    kind: Literal["project", "installed", "python"]
    """`python` is the standard library, generated code and native code."""
    package: str
    path: str
    """The path from the folder that the file is imported from, where that is known."""


@lru_cache(maxsize=1 << 14)
def origin(file: str) -> Origin:
    """Return whether a file belongs to the project, an installed package or Python itself."""
    path = file.replace("\\", "/")
    if not path or (_GENERATED.search(path) and not path.startswith("<injected>/")):
        return Origin("python", "", path)
    if installed := _INSTALLED.match("/" + path):
        return Origin("installed", installed[2], installed[1])
    if stdlib := _STDLIB.search(path):
        return Origin("python", "", stdlib[1] or stdlib[2])
    if checkout := _CHECKOUT.search(path):
        return Origin("installed", checkout[1].partition("/")[0], checkout[1])
    # Without --full-filenames, py-spy starts a path at its top package.
    top = path.partition("/")[0].removesuffix(".py")
    if top in KNOWN_LIBRARIES:
        return Origin("installed", top, path)
    return Origin("python" if top in sys.stdlib_module_names else "project", "", path)


class UserCode:
    """Decides which frames are the user's own, from all the stacks that it is given.

    Files outside Python's library folders are the user's. So is an installed package that the job
    was started from, or that torch calls back, as it does a model or a dataset.
    """

    def __init__(self, stacks: Iterable[Stack]) -> None:
        found = {package for stack in stacks for package in _entered_packages(stack)}
        self._packages = found - KNOWN_LIBRARIES

    def owns(self, frame: Frame) -> bool:
        kind, package, _ = origin(frame.file)
        return kind == "project" or package in self._packages

    def deepest(self, stack: Stack) -> Frame | None:
        """Return the user's innermost frame. A comprehension counts as the function around it."""
        own = [frame for frame in reversed(stack) if self.owns(frame)]
        return next((f for f in own if f.name not in _COMPREHENSIONS), own[0] if own else None)

    def reported_frame(self, stack: Stack) -> Frame | None:
        """Return the frame to name for the stack's time, with its file as it should be shown.

        That is the user's deepest frame, unless it only starts a framework's loop, as
        `trainer.train()` does. Then it is the deepest frame in a package other than torch, whose
        frames mostly pass calls on.
        """
        own = self.deepest(stack)
        below = stack[len(stack) - stack[::-1].index(own) :] if own else stack
        if any(origin(frame.file).path.startswith(_LOOP_FILES) for frame in below):
            plumbing = ("", "torch", "orch_agent")
            frame = next(
                f
                for f in reversed(below)
                if origin(f.file).package not in plumbing and f.name not in _COMPREHENSIONS
            )
            return frame._replace(file=origin(frame.file).path)
        if own is None:
            return None
        # py-spy often loses a running generator's callers, but its name may still hold one.
        around = own.function.rpartition(".<locals>.")[0] if own.name in _COMPREHENSIONS else ""
        # Drop the folder, since nodes can keep the same code in different places.
        return Frame(around or own.function, own.file_name, own.line)


def framework_of(frames: Iterable[Frame]) -> Framework | None:
    paths = {origin(frame.file).path for frame in frames}
    found = (name for name, files in _FRAMEWORK_FILES if any(p.startswith(files) for p in paths))
    return next(found, None)


def _entered_packages(stack: Stack) -> Iterable[str]:
    """Yield the installed packages that the stack starts in, or that torch calls back."""
    origins = [origin(frame.file) for frame in stack]
    if stack and (stack[0].function == "<module>" or "runpy" in stack[0].file):
        for entry in origins:
            launches = entry.package in KNOWN_LIBRARIES or _CONSOLE_SCRIPT.search(entry.path)
            if entry.kind != "python" and not launches:
                if entry.package:
                    yield entry.package
                break
    for caller, callee in pairwise(origins):
        if callee.package and caller.path.startswith(("torch/nn/modules/", "torch/utils/data/")):
            yield callee.package


def is_orch(stack: Stack) -> bool:
    """Return whether orch's agent is doing the work, as opposed to wrapping the user's."""
    for frame in reversed(stack):
        kind, package, _ = origin(frame.file)
        if package == "orch_agent" or kind == "project":
            return package == "orch_agent"
    return False


def communication_call(stack: Stack) -> Frame | None:
    """Return the torch.distributed call that the stack is in. DDP's wait in backward shows none."""
    calls = [
        frame
        for frame in stack
        if origin(frame.file).path in _COMMUNICATION_FILES
        or (
            frame.function.rpartition(".")[2] in _COMMUNICATION_FUNCTIONS
            and origin(frame.file).package == "torch"
        )
    ]
    named = (frame for frame in calls if not frame.function.endswith("wrapper"))
    return next(named, calls[0] if calls else None)


def activity_of(stack: Stack) -> Activity:
    if communication_call(stack):
        return "communication"
    paths = [origin(frame.file).path for frame in before_imports(stack)]
    for activity, prefixes in _PHASE_FILES:
        if any(path.startswith(prefixes) for path in paths):
            return activity
    return "python"


def is_in_module_call(stack: Stack) -> bool:
    return any(
        frame.function.endswith(("_call_impl", "__call__"))
        and origin(frame.file).path == "torch/nn/modules/module.py"
        for frame in stack
    )


def before_imports(stack: Stack) -> Stack:
    """Return the frames above a library's import, whose code defines things and runs none."""
    for depth, frame in enumerate(stack):
        is_imported = depth > 0 and "importlib" in stack[depth - 1].file
        if frame.function == "<module>" and is_imported and origin(frame.file).kind != "project":
            return stack[:depth]
    return stack


def loader_part(stack: Stack) -> Stack | None:
    """Return the frames from a DataLoader worker's loop down, or None for any other stack.

    Above the loop, a forked worker still has the frames that its parent had at the fork.
    """
    for depth, frame in enumerate(stack):
        if frame.function == "_worker_loop" and frame.file_name == "worker.py":
            return stack[depth:]
    return None


def loader_is_idle(part: Stack) -> bool:
    """Return whether a worker, given from its loop down, is waiting to be asked for a batch."""
    return len(part) > 1 and origin(part[1].file).path == "multiprocessing/queues.py"


def training_thread_score(name: str, stack: Stack) -> int:
    """Return a score that is highest for the thread that most likely runs the training loop.

    That is usually the main thread, but Ray Train runs the loop on another.
    """
    helper = any(frame.file_name == "pin_memory.py" for frame in stack)
    trains = not helper and activity_of(stack) != "python"
    return 2 * trains + (name == "MainThread")


def waits_for_autograd(stack: Stack) -> bool:
    """Return whether the stack ends in the call into autograd's engine."""
    return (
        bool(stack)
        and stack[-1].name in _ENGINE_CALLS
        and origin(stack[-1].file).path in _ENGINE_FILES
    )


def is_called_from_native(stack: Stack) -> bool:
    """Return whether the stack's thread was started by native code, as autograd's threads are."""
    if not stack or origin(stack[0].file).package == "orch_agent":
        return False
    return stack[0].name not in _PYTHON_ROOTS
