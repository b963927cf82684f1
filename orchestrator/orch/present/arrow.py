"""Turns a result's lists into Arrow tables.

The columns come from the result's types, so a table has them all even if it has no rows.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import pyarrow as pa
from msgspec import Struct
from msgspec import inspect as types

from orch.errors import InputError

_SCALARS = {
    types.BoolType: pa.bool_(),
    types.IntType: pa.int64(),
    types.FloatType: pa.float64(),
    types.StrType: pa.string(),
    types.LiteralType: pa.string(),
    types.DateTimeType: pa.timestamp("us", "UTC"),
}

Path = tuple[str, ...]


class _Column(NamedTuple):
    path: Path
    type: pa.DataType


class _Rows(NamedTuple):
    """A list of records, or a dictionary of them, within a result or within another's rows."""

    path: Path
    record: types.StructType
    is_named: bool
    parent: "_Rows | None"

    @property
    def name(self) -> str:
        return ".".join((self.parent.name, *self.path) if self.parent else self.path)

    @property
    def keys(self) -> list[_Column]:
        """The columns that say where a row is from: each outer row's first field, and its name."""
        outer = [*self.parent.keys, next(_columns(self.parent.record))] if self.parent else []
        return outer + [_Column(("name",), pa.string())] * self.is_named

    def of(self, result: Struct) -> Iterator[tuple[tuple[object, ...], Struct | None]]:
        """Yield each row's keys and its record."""
        owners = self.parent.of(result) if self.parent else [((), result)]
        for keys, owner in owners:
            if self.parent:
                keys = (*keys, _at(owner, (self.parent.record.fields[0].name,)))
            records = _at(owner, self.path) or ()
            for one in records:
                yield ((*keys, one), records[one]) if self.is_named else (keys, one)


def table_names(result: Struct) -> list[str]:
    return list(_tables(type(result)))


def table(result: Struct, name: str) -> pa.Table:
    tables = _tables(type(result))
    if name not in tables:
        raise InputError(f"There is no table {name!r}. Choose from: {', '.join(tables)}.")
    rows, columns = list(tables[name].of(result)), {}
    for at, key in enumerate(tables[name].keys):
        columns[".".join(key.path)] = pa.array([keys[at] for keys, _ in rows], key.type)
    outer = set(columns)
    for path, kind in _columns(tables[name].record):
        # A row's own `name` must not replace that of the row which it is in.
        title = ".".join((tables[name].path[-1], *path) if path[0] in outer else path)
        columns[title] = pa.array([_at(record, path) for _, record in rows], kind)
    return pa.table(columns)


@cache
def _tables(kind: type[Struct]) -> dict[str, _Rows]:
    return {rows.name: rows for rows in _lists(types.type_info(kind), (), None)}


def _lists(kind: types.Type, path: Path, parent: _Rows | None) -> Iterator[_Rows]:
    """Yield every list or dictionary of records within a type."""
    if record := _record(kind):
        for field in record.fields:
            yield from _lists(field.type, (*path, field.name), parent)
    elif record := _listed(kind):
        yield (rows := _Rows(path, record, isinstance(_bare(kind), types.DictType), parent))
        yield from _lists(record, (), rows)


def _columns(record: types.StructType, path: Path = ()) -> Iterator[_Column]:
    """Yield a record's values, with those of the records in it, but not its lists of records."""
    for field in record.fields:
        if inner := _record(field.type):
            yield from _columns(inner, (*path, field.name))
        elif not _listed(field.type):
            yield _Column((*path, field.name), _arrow_type(field.type))


def _arrow_type(kind: types.Type) -> pa.DataType:
    match kind := _bare(kind):
        case types.ListType(item_type=item) | types.TupleType(item_types=(item, *_)):
            return pa.list_(_arrow_type(item))
        case types.DictType(key_type=key, value_type=value):
            return pa.map_(_arrow_type(key), _arrow_type(value))
    return _SCALARS[type(kind)]


def _record(kind: types.Type) -> types.StructType | None:
    """Return the type if it is a record. One that holds its own kind is a tree, and is left out."""
    if not isinstance(kind := _bare(kind), types.StructType):
        return None
    is_tree = any(getattr(field.type, "item_type", None) is kind for field in kind.fields)
    return None if is_tree else kind


def _listed(kind: types.Type) -> types.StructType | None:
    match _bare(kind):
        case types.ListType(item_type=item) | types.DictType(value_type=item):
            return _record(item)
    return None


def _bare(kind: types.Type) -> types.Type:
    """Return a type without its `| None`."""
    if isinstance(kind, types.UnionType):
        return next(one for one in kind.types if not isinstance(one, types.NoneType))
    return kind


def _at(value: Any, path: Path) -> Any:
    for name in path:
        value = None if value is None else getattr(value, name)
    return value
