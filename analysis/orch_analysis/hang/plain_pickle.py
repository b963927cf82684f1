"""Loads a pickle that holds only plain data.

Python's own loader can run code. Even with that turned off, a few damaged bytes can make it
allocate gigabytes or hash a structure for ever. This one's cost follows the size of its input.
"""

import pickle
import struct
from collections.abc import Callable
from typing import Any

_Unpack = Callable[[bytes, int], tuple[Any, ...]]


def _arguments(layouts: dict[bytes, str]) -> dict[int, tuple[_Unpack, int]]:
    compiled = {code[0]: struct.Struct(layout) for code, layout in layouts.items()}
    return {code: (layout.unpack_from, layout.size) for code, layout in compiled.items()}


_GETS = {pickle.BINGET: "B", pickle.LONG_BINGET: "<I"}
_PUTS = {pickle.BINPUT: "B", pickle.LONG_BINPUT: "<I"}
_NUMBERS = {pickle.BININT1: "B", pickle.BININT2: "<H", pickle.BININT: "<i", pickle.BINFLOAT: ">d"}
_TEXTS = {pickle.SHORT_BINUNICODE: "B", pickle.BINUNICODE: "<I", pickle.LONG1: "B"}
_HEADERS = {pickle.PROTO: "B", pickle.FRAME: "<Q"}
_ARGUMENTS = _arguments(_GETS | _PUTS | _NUMBERS | _TEXTS | _HEADERS)
_GET, _PUT, _NUMBER, _TEXT = (b"".join(codes) for codes in (_GETS, _PUTS, _NUMBERS, _TEXTS))
_CONSTANTS = {pickle.NONE: None, pickle.NEWTRUE: True, pickle.NEWFALSE: False}
_TUPLES = {pickle.EMPTY_TUPLE: 0, pickle.TUPLE1: 1, pickle.TUPLE2: 2, pickle.TUPLE3: 3}


def load_plain(data: bytes) -> Any:
    """Raises ValueError, whose message completes "the pickle ..."."""
    try:
        return _run(data)
    except (IndexError, KeyError, TypeError, AttributeError, struct.error):
        raise ValueError("is cut off or damaged") from None


def _run(data: bytes) -> Any:
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[int, Any] = {}
    offset = 0
    while True:
        code = data[offset]
        offset += 1
        if code not in _ARGUMENTS:
            if code == pickle.STOP[0]:
                return stack.pop()
            _build(data[offset - 1 : offset], stack, marks, memo)
            continue
        unpack, size = _ARGUMENTS[code]
        (argument,) = unpack(data, offset)
        offset += size
        if code in _GET:
            stack.append(memo[argument])
        elif code in _NUMBER:
            stack.append(argument)
        elif code in _PUT:
            memo[argument] = stack[-1]
        elif code in _TEXT:
            raw = data[offset : offset + argument]
            offset += argument
            if code == pickle.LONG1[0]:
                stack.append(int.from_bytes(raw, "little", signed=True))
            else:
                stack.append(raw.decode(errors="replace"))


def _build(code: bytes, stack: list[Any], marks: list[int], memo: dict[int, Any]) -> None:
    match code:
        case pickle.MARK:
            marks.append(len(stack))
        case pickle.EMPTY_DICT:
            stack.append({})
        case pickle.SETITEMS | pickle.SETITEM:
            items = _pop(stack, marks.pop() if code == pickle.SETITEMS else -2)
            if not {str, int}.issuperset(map(type, items[::2])):
                raise ValueError("has a key that is not text")
            stack[-1].update(zip(items[::2], items[1::2], strict=False))
        case pickle.EMPTY_LIST:
            stack.append([])
        case pickle.APPENDS | pickle.APPEND:
            items = _pop(stack, marks.pop() if code == pickle.APPENDS else -1)
            stack[-1].extend(items)
        case pickle.MEMOIZE:
            memo[len(memo)] = stack[-1]
        case pickle.TUPLE:
            stack.append(tuple(_pop(stack, marks.pop())))
        case _ if code in _TUPLES:
            stack.append(tuple(_pop(stack, len(stack) - _TUPLES[code])))
        case _ if code in _CONSTANTS:
            stack.append(_CONSTANTS[code])
        case _:
            raise ValueError("holds more than plain data, and loading it could run code")


def _pop(stack: list[Any], start: int) -> list[Any]:
    items = stack[start:]
    del stack[start:]
    return items
