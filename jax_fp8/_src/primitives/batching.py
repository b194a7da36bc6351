"""Gives operands the axis that vmap adds."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_fp8._src.core.blocks import removed, replaced
from jax_fp8._src.core.operand import Operand


def is_batched(axes: Any) -> bool:
    return bool(jax.tree.leaves(axes))


def to_front(array: Array, axis: int | None, size: int = 1) -> Array:
    return lax.broadcast(array, (size,)) if axis is None else jnp.moveaxis(array, axis, 0)


def batched_operand(operand: Operand, axes: Any, size: int) -> Operand:
    """The operand with the mapped axis as its logical axis 0. Batched data stays as it lies."""
    data, axis = operand.data, axes.data
    if operand.index is not None and (axis is not None or axes.index is not None):
        data = jax.vmap(
            lambda stack, index: operand.replace(data=stack, index=index).taken().data,
            (axis, axes.index),
        )(data, operand.index)
        axis = 0
    elif axis is None:
        data, axis = to_front(operand.taken().data, None, size), 0
    scale = operand.scale
    if scale is not None:
        scale = jnp.moveaxis(to_front(scale, axes.scale), 0, axis)
    offset = None if operand.offset is None else to_front(operand.offset, axes.offset)
    grown = operand.replace(data=data, scale=scale, index=None, offset=offset).with_new_axis(axis)
    if axes.scale is None:
        return grown.replace(block=replaced(grown.block, axis, None))
    return grown


def loop_over(size: int, function: Callable[[Any], Any], args: Any, axes: Any) -> Any:
    """vmap as a loop, for grouped products, which have no batch axes."""
    tree: Any
    leaves, tree = jax.tree.flatten(args)
    pairs = list(zip(leaves, tree.flatten_up_to(axes), strict=True))

    def one(i: Array) -> Any:
        picked = [x if axis is None else _example(x, i, axis) for x, axis in pairs]
        return function(tree.unflatten(picked))

    return lax.map(one, jnp.arange(size))


def _example(x: Array, index: Array, axis: int) -> Array:
    if x.shape[axis] == 0:
        # A loop over an empty batch is traced, and never runs.
        return jnp.zeros(removed(x.shape, axis), x.dtype)
    return lax.dynamic_index_in_dim(x, index, axis, keepdims=False)
