"""Works out what an operator must compute and move, from its shapes and types.

Operations are counted as `torch.utils.flop_counter` does: two for each multiply and add of a
product or a convolution, with no discount for a causal mask.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import msgspec

from orch_analysis.read.trace.model import Arguments, Inputs
from orch_analysis.reduce.digest import Shape, Sort

_SORTS: dict[Sort, re.Pattern[str]] = {
    "product": re.compile(r"aten::(?:mm|addmm|bmm|baddbmm|_scaled_mm|_addmm_activation)"),
    "convolution": re.compile(r"aten::convolution(?:_backward)?"),
    "attention": re.compile(
        r"aten::_scaled_dot_product_(?:flash|efficient|cudnn)_attention(?:_for_cpu)?(?:_backward)?"
        r"|flash_attn::_flash_attn_(?:forward|backward)"
    ),
    "batch_norm": re.compile(r"aten::(?:native|cudnn|miopen)_batch_norm(?:_backward)?"),
    "lookup": re.compile(r"aten::(?:embedding|_embedding_bag)"),
    # All that a compiler can fuse: these read each element a fixed number of times.
    "pointwise": re.compile(
        r"triton_(?:poi|per|red)_.*|aten::(?:_|native_|_fused_(?=rms))?(?:"
        r"r?sub|add|mul|div|neg|pow|r?sqrt|exp|log|log1p|abs|sin|cos|erf|reciprocal|lerp|addc\w+"
        r"|clamp(?:_min|_max)?|where|masked_(?:fill|scale)|copy|fill|cat|[gl][te]|eq|ne|maximum"
        r"|relu|threshold|leaky_relu|gelu|silu|elu|mish|sigmoid|tanh|hard\w+?|softplus|dropout"
        r"|sum|mean|amax|max|var|(?:log_|safe_)?softmax|(?:layer|group|rms)_norm|nll_loss|mse_loss"
        r")(?:_forward|_backward(?:_data)?)?_?"
    ),
}
_REDUCES = re.compile(r"aten::(?:sum|mean|amax|max|var|nll_loss_forward|copy_|fill_)")
ELEMENT_BYTES = {
    **dict.fromkeys(("byte", "char", "bool", "unsigned char", "signed char"), 1),
    **dict.fromkeys(("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz"), 1),
    **dict.fromkeys(("half", "bfloat16", "short", "short int"), 2),
    **dict.fromkeys(("float", "int"), 4),
    **dict.fromkeys(("double", "long", "long int", "complexfloat"), 8),
}
# Fused attention computes its scores again in backward: five products, against two in forward.
_ATTENTION_BACKWARD = 2.5


class Cost(NamedTuple):
    """One call's. All is zero or empty where the trace has no shapes."""

    shapes: tuple[Shape, ...] = ()
    """Of its tensors."""
    dtype: str = ""
    flops: float = 0
    bytes: float = 0
    elements: int = 0
    """In its largest tensor."""
    widths: tuple[int, int] = (0, 0)
    """The fewest and the most bytes in an element of its largest tensors."""
    is_channels_first: bool = False


class _Tensor(NamedTuple):
    shape: Shape
    dtype: str

    @property
    def bytes(self) -> int:
        return prod(self.shape) * ELEMENT_BYTES[self.dtype]


@lru_cache(maxsize=4096)
def sort_of(name: str) -> Sort:
    return next((sort for sort, pattern in _SORTS.items() if pattern.fullmatch(name)), "other")


@lru_cache(maxsize=4096)  # Ranks share their shapes.
def cost_of(name: str, inputs: Inputs | None, arguments: Arguments | None = None) -> Cost:
    if not (tensors := _tensors(inputs) if inputs else []):
        return Cost()
    largest = max(tensors, key=lambda tensor: prod(tensor.shape))
    widths = [ELEMENT_BYTES[t.dtype] for t in tensors if prod(t.shape) == prod(largest.shape)]
    cost = Cost(
        shapes=tuple(tensor.shape for tensor in tensors),
        dtype=largest.dtype,
        bytes=sum(tensor.bytes for tensor in tensors),
        elements=prod(largest.shape),
        widths=(min(widths), max(widths)),
    )
    # A trace can hold anything, and an operator's arguments differ between torch's releases.
    with suppress(ValueError, IndexError, TypeError, ZeroDivisionError, msgspec.DecodeError):
        return _MODELS.get(sort_of(name), _pointwise)(name, cost, arguments)
    return cost


def _tensors(inputs: Inputs) -> list[_Tensor]:
    with suppress(msgspec.DecodeError):
        shapes = msgspec.json.decode(inputs.dims, type=list[list[Any]])
        types = msgspec.json.decode(inputs.types, type=list[str])
        return [
            _Tensor(tuple(shape), dtype)
            for shape, dtype in zip(
                shapes, (t.lower().removeprefix("c10::") for t in types), strict=False
            )
            if shape
            and dtype in ELEMENT_BYTES
            and all(type(n) is int and 0 <= n < 2**40 for n in shape)
        ]
    return []


def _pointwise(name: str, cost: Cost, arguments: Arguments | None) -> Cost:
    """Add its result, unless that is small or is one of its arguments."""
    has_result = not _REDUCES.fullmatch(name) and name.startswith("aten::")
    return cost._replace(bytes=cost.bytes + cost.elements * cost.widths[1] * has_result)


def _batch_norm(name: str, cost: Cost, arguments: Arguments | None) -> Cost:
    """It reads its input twice, for the statistics and for the result."""
    return cost._replace(bytes=2 * cost.bytes + cost.elements * cost.widths[1])


def _product(name: str, cost: Cost, arguments: Arguments | None) -> Cost:
    skipped = "add" in name  # The first is a bias.
    left, right = cost.shapes[skipped : skipped + 2]
    *batch, rows, inner = left
    result = prod(batch) * rows * right[-1]
    moved = (prod(left) + prod(right) + result) * cost.widths[1]
    return cost._replace(shapes=(left, right), flops=2 * result * inner, bytes=moved)


def _attention(name: str, cost: Cost, arguments: Arguments | None) -> Cost:
    is_backward = name.endswith("backward")
    query, key, value = cost.shapes[is_backward : is_backward + 3]
    keys = key[1] if name.startswith("flash_attn") else key[-2]
    flops = 2 * prod(query[:-1]) * keys * (query[-1] + value[-1])
    return cost._replace(
        shapes=(query, key, value),
        flops=flops * (_ATTENTION_BACKWARD if is_backward else 1),
        bytes=cost.bytes * (2 if is_backward else 4 / 3),
    )


def _convolution(name: str, cost: Cost, arguments: Arguments | None) -> Cost:
    """The backward pass is one more convolution for each gradient that it makes."""
    is_backward = name.endswith("backward")
    data, weight = cost.shapes[is_backward : is_backward + 2]
    if arguments is None or not arguments.values:
        return cost._replace(shapes=(data, weight))
    values = msgspec.json.decode(arguments.values, type=list[str])[3 + is_backward :]
    stride, padding, dilation, is_transposed, *_, last = (
        msgspec.json.decode(value.lower() or "null") for value in values[: 6 + is_backward]
    )
    if is_transposed:
        places = prod(data[2:])
    else:
        sides = zip(
            data[2:],
            weight[2:],
            *(_each(v, data) for v in (stride, padding, dilation)),
            strict=True,
        )
        places = prod(
            (n + 2 * pad - gap * (k - 1) - 1) // step + 1 for n, k, step, pad, gap in sides
        )
    passes = sum(last[:2]) if is_backward else 1
    strides = msgspec.json.decode(arguments.strides or b"[]")[is_backward : is_backward + 1]
    result = data[0] * weight[0] * places
    return cost._replace(
        shapes=(data, weight),
        flops=2 * data[0] * places * prod(weight) * passes,
        bytes=(prod(data) + prod(weight) + result) * cost.widths[1] * passes,
        is_channels_first=bool(strides) and len(data) > 3 and data[1] > 1 and strides[0][1] > 1,
    )


def _each(values: Sequence[int], data: Shape) -> Sequence[int]:
    """Return a value for each of the data's sides, where one may stand for all."""
    return list(values) * ((len(data) - 2) // len(values))


_MODELS: dict[Sort, Callable[[str, Cost, Arguments | None], Cost]] = {
    "product": _product,
    "convolution": _convolution,
    "attention": _attention,
    "batch_norm": _batch_norm,
}
