"""Brings caches under one offset, where a step mixes their vectors or puts zeros among them."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_fp8._src.core.blocks import Blocks
from jax_fp8._src.core.operand import Operand
from jax_fp8._src.core.scale_checks import broadcasts
from jax_fp8._src.primitives.cache_form import CacheForm
from jax_fp8._src.rewrite import masking


def first_offset(parts: Sequence[Any]) -> Array | None:
    offsets = (x.offset for x in parts if isinstance(x, Operand))
    return next((offset for offset in offsets if offset is not None), None)


def for_joining(form: CacheForm, parts: Sequence[Operand | Array], axis: int) -> list[Operand]:
    """Along the positions all take the first offset. Along any other axis each keeps its own."""
    offset = first_offset(parts)
    is_shared = offset is not None and offset.shape[axis] == 1
    if not (is_shared and any(_lacks_own_offsets(x, axis) for x in parts)):
        return [x if isinstance(x, Operand) else form.quantize(x) for x in parts]
    return [
        form.around(x, offset) if isinstance(x, Operand) else form.quantize(x, offset)
        for x in parts
    ]


def _lacks_own_offsets(x: Operand | Array, axis: int) -> bool:
    if not isinstance(x, Operand):
        return True
    return x.offset is not None and x.offset.shape[axis] != x.shape[axis]


def select(mask: Blocks, if_false: Operand, if_true: Operand) -> Operand:
    """Whole vectors, from two caches under one offset."""
    assert if_false.scale is not None and if_true.scale is not None
    which = mask.broadcastable()
    data = jnp.where(which, if_true.data, if_false.data)
    return if_true.replace(data=data, scale=jnp.where(which, if_true.scale, if_false.scale))


def pad_with_zeros(form: CacheForm, x: Operand, config: Sequence[tuple[int, int, int]]) -> Operand:
    assert x.offset is not None
    pairs = zip(x.offset.shape, config, strict=True)
    widths = [(0, 0, 0) if size == 1 else each for size, each in pairs]
    offset = lax.pad(x.offset, jnp.zeros((), x.offset.dtype), widths)
    padded = form.holding(masking.pad_with_zeros(x.centred(), config)).replace(offset=offset)
    sizes = [size if any(each) else 1 for size, each in zip(x.shape, config, strict=True)]
    is_old = lax.pad(jnp.ones(sizes, bool), False, config)
    zeros = form.zeros(padded.shape, x.dtype, offset)
    return select(Blocks.broadcast(is_old, padded.shape), zeros, padded)


def carried(form: CacheForm | None, new: Any, old: Any) -> Any:
    """A loop's new carry, with an offset of the old one's type."""
    if form is None or new.offset is old.offset:
        return new
    if old.offset is not None and new.offset is not None:
        if broadcasts(new.offset.shape, old.offset.shape):
            new = new.replace(offset=new.offset + jnp.zeros_like(old.offset))
        if jax.typeof(new.offset) == jax.typeof(old.offset):
            return new
    return form.around(new, old.offset)


def offset_for_all(results: Sequence[Any]) -> Any:
    """The type of an offset that holds that of any branch's result. None if none has one."""
    offsets = [x.offset for x in results if isinstance(x, Operand) and x.offset is not None]
    if not offsets:
        return None
    return jax.eval_shape(lambda offsets: sum(offsets[1:], offsets[0]), offsets)


def with_offset_of_type(x: Any, like: Any) -> Any:
    if like is None:
        return x
    zeros = jnp.zeros_like(like)
    offset = zeros if x.offset is None else x.offset + zeros
    return x.centred().replace(offset=Operand.of(offset).varied(_varying(like)).data)


def _varying(like: Any) -> tuple[Any, ...]:
    return tuple(jax.typeof(like).manual_axis_type.varying)
