"""Lets a GPU read a weight in the layout that `prepack` gave it. No value depends on any of this.

XLA makes a loop's arrays row-major unless something inside asks otherwise, and so would transpose
every prepacked weight on its way in.
"""

from collections.abc import Sequence

from jax import lax

from jax_fp8._src.core import compat, jax_internals
from jax_fp8._src.core.blocks import Shape, other_axes, permuted
from jax_fp8._src.core.operand import Operand
from jax_fp8._src.primitives.base import Target
from jax_fp8._src.primitives.device import Device


def _k_last(x: Operand, contracting: Sequence[int]) -> tuple[int, ...]:
    """The axes of the data, with any stack's, in the order that `prepack` gives them."""
    stack = x.data.ndim - x.ndim
    summed = sorted(stack + axis for axis in x.stored_axes(contracting))
    return (*other_axes(x.data.ndim, summed), *summed)


def with_k_last(x: Operand, contracting: Sequence[int]) -> Operand:
    """An Fp8Array's codes in that order. XLA moves nothing if they lie so."""
    axes, stack = _k_last(x, contracting), x.data.ndim - x.ndim
    if x.byte_format is None or axes == tuple(range(len(axes))):
        return x
    order = permuted(x.order, [axis - stack for axis in axes[stack:]])
    return x.replace(data=lax.transpose(x.data, axes), order=order).with_scales(x.scales)


def pinned(device: Device, x: Operand, contracting: Sequence[int]) -> Operand:
    lying = with_k_last(x, contracting)
    if x.index is not None:
        return lying.replace(data=device.row_major(lying.data))
    # It may be a slice that a `scan` took. Its stack lies right only if that axis stays outermost.
    axes = [0, *(axis + 1 for axis in _k_last(x, contracting))]
    return lying.replace(data=device.row_major(lax.transpose(x.data[None], axes))[0])


def taken_late(lhs: Operand, rhs: Operand) -> tuple[Operand, Operand]:
    """Has an entry of a stack wait for the other operand.

    Given constant indices, XLA would take all of the entries out at once, or widen the whole stack.
    """
    if lhs.index is None and rhs.index is not None:
        data, index = lax.optimization_barrier((lhs.data, rhs.index))
        return lhs.replace(data=data), rhs.replace(index=index)
    if rhs.index is None and lhs.index is not None:
        rhs, lhs = taken_late(rhs, lhs)
    return lhs, rhs


def _from_innermost(shape: Shape, axes: Sequence[int]) -> list[tuple[int, int]]:
    """For each axis longer than one, innermost first: its place from the end, and its length."""
    long_axes = [axis for axis, length in enumerate(shape) if length != 1][::-1]
    return [(long_axes.index(axis), shape[axis]) for axis in reversed(axes) if axis in long_axes]


def find(
    target: Target, operands: Sequence[Operand], contracting: Sequence[Sequence[int]]
) -> tuple[bool, ...]:
    """Whether each could be a prepacked argument of the program, or an entry or shard of one."""
    layouts = set(jax_internals.layouts_of_bytes(target.context.module_context))
    arguments = [_from_innermost(*each) for each in layouts]

    def is_prepacked(x: Operand, summed: Sequence[int]) -> bool:
        shape, axes = x.data.shape, _k_last(x, summed)
        if x.byte_format is None or compat.is_symbolic(shape) or 0 in shape:
            return False
        own = _from_innermost(shape, axes)
        return own != sorted(own) and any(
            len(whole) >= len(own)
            and all(a == b and n % m == 0 for (a, n), (b, m) in zip(whole, own, strict=False))
            for whole in arguments
        )

    return tuple(map(is_prepacked, operands, contracting))
