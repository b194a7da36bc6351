"""The arrays that a function is given, or closes over."""

import math
from dataclasses import dataclass
from typing import Any

import jax

from jax_fp8._src.array.fp8_array import cache_form, held_by, is_fp8_array
from jax_fp8._src.core.blocks import Shape
from jax_fp8._src.ir.graph import Var
from jax_fp8._src.ir.tracing import Traced
from jax_fp8._src.primitives.cache_form import CacheForm


@dataclass(frozen=True, eq=False)
class Source:
    """It holds no value, which might be a tracer."""

    # Within its argument. A bare array's is its place, and a constant has none.
    path: str
    shape: Shape
    dtype: Any  # Of an Fp8Array's codes.
    nbytes: int
    # Which argument holds it, and its position among the leaves of them all. None for a constant.
    argument: int | None = None
    position: int | None = None
    # Whether that argument is a container. Parameters nearly always are in one.
    is_held: bool = False
    # Whether the caller has said that it is a parameter.
    is_declared: bool = False
    cache: CacheForm | None = None

    @property
    def is_constant(self) -> bool:
        return self.argument is None


def counted_size(shape: Any) -> int:
    """A symbolic size counts as one."""
    return math.prod(1 if jax.export.is_symbolic_dim(size) else size for size in shape)


def _nbytes(x: Any) -> int:
    return counted_size(x.shape) * getattr(x.dtype, "itemsize", 0)


def closed_over(var: Var) -> Source:
    return Source("", var.shape, var.dtype, _nbytes(var))


def arguments_of(
    traced: Traced, args: Any, kwargs: Any, *, has_params: bool = False
) -> list[Source | None]:
    """For each input of the jaxpr. With `has_params`, the first argument is the parameters."""
    leaves = jax.tree.leaves_with_path((args, kwargs), is_leaf=is_fp8_array)
    numbers: dict[Any, int] = {}
    found: list[Source | None] = []
    for position, value in sorted(traced.inputs.items()):
        kind, key, *inner = leaves[position][0]
        path = jax.tree_util.keystr(tuple(inner), simple=True, separator="/")
        data, *scale = jax.tree.leaves(traced.held[position])
        dtype = held_by(value).encoding.format if is_fp8_array(value) else data.dtype
        source = Source(
            path or f"argument {jax.tree_util.keystr((key,), simple=True)}",
            value.shape,
            jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True),
            sum(map(_nbytes, (data, *scale))),
            numbers.setdefault((kind, key), len(numbers)),
            position,
            is_held=bool(inner),
            is_declared=has_params and kind.idx == 0 and key.idx == 0,
            cache=cache_form(value) if is_fp8_array(value) else None,
        )
        found += [source, *(None for _ in scale)]
    return found
