"""Callers see two errors: `OrchError`, and `InputError` where the request itself is at fault."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from orch_analysis.errors import InputError, OrchError
from orch_storage.errors import NotFoundError, StoreError

__all__ = ["InputError", "OrchError", "invalid_fields", "public_errors"]


@contextlib.contextmanager
def public_errors() -> Iterator[None]:
    """Also works as a decorator."""
    try:
        yield
    except NotFoundError as error:
        raise InputError(str(error)) from error
    except StoreError as error:
        raise OrchError(str(error)) from error


def invalid_fields(problems: Sequence[Any]) -> InputError:
    """From pydantic's `errors()`."""
    lines = []
    for problem in problems:
        field = ".".join(str(part) for part in problem["loc"] if part != "body")
        message = problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "extra_forbidden":
            message = "there is no such option"
        lines.append(f"{field}: {message}" if field else message)
    return InputError("; ".join(lines) + ".")
