"""Changes that the agent makes to the job's process, and how a forked child undoes them."""

from __future__ import annotations

import functools
import inspect
import sys
import weakref
from collections.abc import Iterator
from itertools import repeat
from operator import methodcaller
from typing import Any, Callable

from orch_agent.errors import suppress_own
from orch_agent.native import posix

call = methodcaller("__call__")

in_child: dict[Any, Callable[[], Any]] = {}
"""What a forked child runs first. Each value must be native code, as a `partial` of `setattr` is.

Python drops an exception that a fork hook raises. A hook written in Python would therefore lose
the exception of any signal handler that happened to run inside it.
"""


def watch_forks() -> None:
    """Have every forked child run the values of `in_child` once."""
    batches = map(functools.partial(map, call), repeat(in_child.values()))
    posix.register_at_fork(after_in_child=functools.partial(next, map(list, batches)))
    posix.register_at_fork(after_in_child=in_child.clear)


class Patches:
    """Temporary changes, which `undo` or a fork reverts.

    Each undo is stored before its change is made, in case an exception from the job comes between.
    """

    def __init__(self) -> None:
        self._undos: list[Callable[[], Any]] = []

    def set(self, owner: Any, name: str, value: Any) -> None:
        original = inspect.getattr_static(owner, name, None)
        self.on_undo(functools.partial(setattr, owner, name, original))
        setattr(owner, name, value)

    def add_hook(self, hooks: dict[int, Any], hook: Any) -> None:
        self.on_undo(functools.partial(hooks.pop, id(self), None))
        hooks[id(self)] = hook

    def before_compile(self, action: Callable[[], None]) -> None:
        """Have `action` called when the job calls `torch.compile`."""
        torch: Any = sys.modules["torch"]
        self.set(torch, "compile", observed(torch.compile, before=lambda _: action()))

    def on_undo(self, native: Callable[[], Any]) -> None:
        self._undos.append(native)
        in_child[native] = native

    def undo(self) -> None:
        while self._undos:
            self._undos[-1]()
            in_child.pop(self._undos[-1], None)
            self._undos.pop()


def observed(
    method: Any,
    before: Callable[[Any], None] | None = None,
    after: Callable[[Any], None] | None = None,
) -> Callable[..., Any]:
    """Wrap one of torch's functions, to call `before` and `after` with its first argument."""

    # The analysis takes frames of this name out of stack samples: their time is the job's.
    @functools.wraps(method)
    def pass_through(*args: Any, **kwargs: Any) -> Any:
        self = args[0] if args else None
        if before is not None:
            with suppress_own(Exception):
                before(self)
        try:
            return method(*args, **kwargs)
        finally:
            if after is not None:
                with suppress_own(Exception):
                    after(self)

    return pass_through


class WeakMap:
    """A `WeakKeyDictionary` that runs no Python code when a key dies.

    Python drops an exception in a weak reference's callback, even one from a signal handler.
    """

    def __init__(self) -> None:
        self._values: dict[weakref.ref[Any], Any] = {}

    def add(self, key: Any, value: Any = None) -> None:
        self._values[weakref.ref(key, self._values.__delitem__)] = value

    def get(self, key: Any) -> Any:
        return self._values.get(weakref.ref(key))

    def pop(self, key: Any) -> Any:
        return self._values.pop(weakref.ref(key), None)

    def __contains__(self, key: Any) -> bool:
        return weakref.ref(key) in self._values

    def __iter__(self) -> Iterator[Any]:
        return iter([key for key in map(call, list(self._values)) if key is not None])

    def __len__(self) -> int:
        return len(self._values)
