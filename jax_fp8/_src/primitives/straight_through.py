"""A dtype for FP8 codes whose tangents are wide.

The tangent of an FP8 array is FP8, which would flush most of a second derivative to zero. An array
of this dtype has the tangent of the wide array that it was quantized from. It is held as bytes,
which XLA's CPU backend stacks and sends as they are, where it would widen FP8.
"""

import functools
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
from jax import Array, lax
from jax.experimental import primal_tangent_dtype

from jax_fp8._src.core import jax_internals
from jax_fp8._src.core.formats import BYTE, E8M0, short_name
from jax_fp8._src.core.operand import Operand

# JAX cannot shard a dtype whose elements have no axis of their own.
_ELEMENT = SimpleNamespace(shape=(1,), dtype=BYTE)
_PrimalTangentDType: Any = type(primal_tangent_dtype(BYTE, np.float32))


@dataclass(frozen=True, repr=False)
class StraightThrough(_PrimalTangentDType):
    """JAX's dtype with a tangent of another, and what that lacks to leave a `jit` or a branch."""

    format: np.dtype
    # Whether the scale is laid out for groups of rows, as in row_groups.py.
    by_group: bool
    itemsize = 1

    @classmethod
    @functools.cache
    def of(cls, format: np.dtype, wide: np.dtype, by_group: bool = False) -> Any:
        name = f"{short_name(format)}_for_{short_name(wide)}"
        return cls(BYTE, wide, name, format, by_group)

    @property
    def _rules(self) -> SimpleNamespace:
        return SimpleNamespace(
            physical_element_aval=lambda _: _ELEMENT,
            tangent_dtype=lambda _: self.tangent_dtype,
            allow_conversion=True,
            full=_full,
            zero=functools.partial(_full, (), 0),
            global_sharded_result_handler=_result_handler,
        )


def _from_bytes(codes: Array, dtype: Any) -> Array:
    return lax.convert_element_type(lax.expand_dims(codes, [-1]), dtype)


def _to_bytes(data: Array) -> Array:
    return lax.squeeze(lax.convert_element_type(data, BYTE), [-1])


def _full(shape: Any, code: Any, dtype: Any) -> Array:
    return _from_bytes(lax.full(shape, code, BYTE), dtype)


def _result_handler(aval: Any, sharding: Any, committed: bool) -> Any:
    held = aval.update(shape=(*aval.shape, *_ELEMENT.shape), dtype=BYTE)
    return jax_internals.result_handler(held, sharding, committed, functools.partial(_Array, aval))


def _index(array: Any, index: Any) -> Array:
    return _from_bytes(_to_bytes(array)[index], array.dtype)


# Users index it to take one example's residuals from a `vmap` of `jax.vjp`.
_Array = jax_internals.array_class(_index)


def is_wrapped(x: Operand) -> bool:
    return isinstance(x.data.dtype, StraightThrough)


def is_by_group(x: Operand) -> bool:
    return isinstance(x.data.dtype, StraightThrough) and x.data.dtype.by_group


def format_of(x: Operand) -> np.dtype:
    """The dtype of its data, once that is unwrapped."""
    return x.data.dtype.format if isinstance(x.data.dtype, StraightThrough) else x.format


def held_scale_dtype(dtype: np.dtype) -> np.dtype:
    return BYTE if dtype == E8M0 else dtype


def wrapped(x: Operand, by_group: bool = False) -> Operand:
    """For a lowering: the bitcasts have no derivative."""
    assert x.scale is not None
    dtype = StraightThrough.of(x.data.dtype, x.dtype, by_group)
    return x.replace(
        data=_from_bytes(lax.bitcast_convert_type(x.data, BYTE), dtype),
        scale=lax.bitcast_convert_type(x.scale, held_scale_dtype(x.scale.dtype)),
    )


def unwrapped(x: Operand) -> Operand:
    """An ordinary operand. Any other is returned as it is."""
    if not is_wrapped(x):
        return x
    assert x.scale is not None
    return x.replace(
        data=lax.bitcast_convert_type(_to_bytes(x.data), format_of(x)),
        scale=lax.bitcast_convert_type(x.scale, E8M0) if x.scale.dtype == BYTE else x.scale,
    )
