"""Gives results their short `repr`, their view in a notebook and their tables.

A verdict is worded in the `orch` package, which this one may not import. So `orch` hands in its
views when it is imported.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

if TYPE_CHECKING:
    import pyarrow as pa


class Views(Protocol):
    def headline(self, result: Any) -> str: ...
    def as_html(self, result: Any) -> str: ...
    def table_names(self, result: Any) -> list[str]: ...
    def table(self, result: Any, name: str) -> "pa.Table": ...


class Viewable:
    """A base class of the results that the SDK returns."""

    __slots__ = ()
    _views: ClassVar[Callable[[], Views] | None] = None

    def __repr__(self) -> str:
        if Viewable._views is None:
            return super().__repr__()
        return f"<{type(self).__name__}: {_views().headline(self)}>"

    def _repr_html_(self) -> str:
        return _views().as_html(self)

    @property
    def table_names(self) -> list[str]:
        """The names that `table` takes."""
        return _views().table_names(self)

    def table(self, name: str) -> "pa.Table":
        """Return one of the result's lists, such as `findings`, as an Arrow table."""
        return _views().table(self, name)


def provide(load: Callable[[], Views]) -> None:
    Viewable._views = load


def _views() -> Views:
    if Viewable._views is None:
        raise RuntimeError("A result's views need `import orch`.")
    return Viewable._views()
