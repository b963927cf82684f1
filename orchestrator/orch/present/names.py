"""Shortens the names of C++ kernels to the parts that tell them apart."""

import re
from collections import Counter
from collections.abc import Iterable

_NAMESPACES = re.compile(
    r"^void |\b(?:at::native|at|c10|binary_internal|detail)::|\(anonymous namespace\)::"
)
_PLUMBING = re.compile(
    r"::(?:\{lambda#\d+\}|operator const)|, (?:std::array|TrivialOffsetCalculator|OffsetCalculator"
    r"|memory::)[^>]*(?:>|$)"
)
# A list of parameters follows a name directly, where a cast follows a space or a bracket.
_PARAMETERS = re.compile(r"(?<=[\w>)])\((?:[^()]|\([^()]*\))*\)")
_CUT_PARAMETERS = re.compile(r"(?<=[\w>])\([^()]*(?:\([^()]*)?$")


def short_names(names: Iterable[str]) -> dict[str, str]:
    """Return a short form of each name. Names that would then read alike keep more."""
    short = {name: _shortened(name) for name in names}
    uses = Counter(short.values())
    return {
        name: text if uses[text] == 1 else _NAMESPACES.sub("", name) for name, text in short.items()
    }


def _shortened(name: str) -> str:
    if not name.startswith("void "):
        return _NAMESPACES.sub("", name)
    text, count = _NAMESPACES.sub("", name), 1
    while count:
        text, count = _PARAMETERS.subn("", text)
    text = _PLUMBING.sub("", _CUT_PARAMETERS.sub("", text)).replace(" >", ">")
    # A very long name is recorded without its end.
    return text + "...>" * (text.count("<") > text.count(">"))
