"""An `Fp8Array` inside a `shard_map` whose shards cut through its blocks.

`shardings` replicates such a scale. The codes' type then says that they vary across mesh axes that
the scale does not, which no operation on both leaves can bring about.
"""

import math

import jax
from jax import Array

from jax_fp8._src.array.encoding import Encoding
from jax_fp8._src.core.blocks import Block, replaced, shard_of_blocks


def own_scales(encoding: Encoding, codes: Array, scale: Array) -> tuple[Array, Block] | None:
    """This device's part of the scale, and its smaller block. None unless the types settle both.

    They do if one mesh axis is all that differs, and only one axis of the array can be split by it.
    """
    of_codes, of_scale = (jax.typeof(x).manual_axis_type.varying for x in (codes, scale))
    names, blocking = tuple(of_codes - of_scale), encoding.by_position(codes.ndim)
    if len(names) != 1 or blocking is None or scale.ndim != codes.ndim:
        return None
    axes = list(zip(blocking, codes.shape, scale.shape, strict=True))
    cut = [axis for axis, (each, *sizes) in enumerate(axes) if not each.fits(*sizes)]
    if len(cut) != 1:
        return None
    (axis,), block = cut, tuple(each.size for each in blocking)
    (entry, length, scales), size = axes[axis], block[axis]
    if size is None or not entry.fits(length * jax.lax.axis_size(names), scales):
        return None
    if None in block:
        # The mesh axis may have split that one, and something else shortened this.
        return None
    own = shard_of_blocks(scale, axis, size, length, names)
    return own, replaced(block, axis, math.gcd(size, length))
