"""`all_gather` of an FP8 operand, inside `shard_map`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_fp8._src.core import compat
from jax_fp8._src.core.blocks import common_size, replaced
from jax_fp8._src.core.formats import BYTE, E8M0, is_fp8
from jax_fp8._src.core.moves import NeedsWidening
from jax_fp8._src.core.operand import Operand
from jax_fp8._src.primitives.straight_through import is_wrapped


def all_gather(eqn: Any, x: Operand) -> Operand:
    """A wrapped operand's scale is the same on every device, if its blocks span the axis."""
    if not eqn.params["tiled"]:
        raise NeedsWidening("gather with tiled=True")
    x = x.taken()
    (axis,) = x.stored_axes([eqn.params["all_gather_dimension"]])
    names, groups = eqn.params["axis_name"], eqn.params["axis_index_groups"]

    def gather(leaf: Array) -> Array:
        if is_fp8(leaf.dtype) or leaf.dtype == E8M0:
            # XLA's CPU backend would send these as f16.
            as_bytes = lax.bitcast_convert_type(leaf, BYTE)
            return lax.bitcast_convert_type(gather(as_bytes), leaf.dtype)
        return lax.all_gather(leaf, names, axis_index_groups=groups, axis=axis, tiled=True)

    if x.offset is not None:
        x = x.replace(offset=_gathered_offset(eqn, x, x.offset))
    scales = x.stored_scales
    if scales is None or (is_wrapped(x) and x.block[axis] is None):
        return x.replace(data=gather(x.data))
    # Each device's scales stay with its part.
    block = replaced(x.block, axis, common_size(x.block[axis], x.stored_shape[axis]))
    return x.replace(data=gather(x.data), scale=gather(scales.refine(block).values), block=block)


def _gathered_offset(eqn: Any, x: Operand, offset: Array) -> Array:
    """One that is shared along the axis stays so, if the types show that the devices share it."""
    axis, names = eqn.params["all_gather_dimension"], eqn.params["axis_name"]
    of_data, of_offset = (jax.typeof(leaf).manual_axis_type.varying for leaf in (x.data, offset))
    if offset.shape[axis] == 1 and set(compat.mesh_axes(names)) <= of_data - of_offset:
        return offset
    own = jnp.broadcast_to(offset, replaced(offset.shape, axis, x.shape[axis]))
    if own.shape == x.shape:
        raise NeedsWidening("each device may have an offset of its own; leave check_vma on")
    groups = eqn.params["axis_index_groups"]
    return lax.all_gather(own, names, axis_index_groups=groups, axis=axis, tiled=True)
