"""The order in which a leaf's axes lie in a device's memory, which changes no shape or value."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.layout import Format, Layout

from jax_fp8._src.core import compat
from jax_fp8._src.core.blocks import inverse, permuted

# A GPU's FP8 products need the contracted axes last. The CPU's kernels read either order, but a
# lowering cannot tell which it has been given, so there any other than row-major would be copied.
PLATFORMS = ("gpu",)


def takes_layouts(leaf: Any) -> bool:
    if isinstance(leaf, jax.core.Tracer) or not isinstance(leaf, jax.Array | jax.ShapeDtypeStruct):
        return False
    return any(device.platform in PLATFORMS for device in _devices(leaf.sharding)[:1])


def _devices(sharding: Any) -> list[Any]:
    if isinstance(sharding, jax.sharding.NamedSharding):
        is_concrete = isinstance(sharding.mesh, jax.sharding.Mesh)
        return list(sharding.mesh.devices.flat) if is_concrete else []
    return list(sharding.device_set) if isinstance(sharding, jax.sharding.Sharding) else []


def memory_order(leaf: Any) -> tuple[int, ...]:
    """The leaf's axes, from the outermost in memory."""
    layout = leaf.format.layout if takes_layouts(leaf) else None
    return tuple(layout.major_to_minor if isinstance(layout, Layout) else range(len(leaf.shape)))


def laid_out(leaf: Any, order: Sequence[int]) -> Any:
    """The same leaf with its axes in this order in memory, if its device gains by that."""
    if not takes_layouts(leaf) or memory_order(leaf) == tuple(order):
        return leaf
    placement = Format(Layout(major_to_minor=tuple(order)), leaf.sharding)
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return leaf.update(sharding=placement)
    return jax.device_put(leaf, placement)


def keeping_layout(leaf: Any, sharding: Any) -> Any:
    """This sharding, with the leaf's layout. JAX cannot keep one on the way to other devices."""
    order = memory_order(leaf)
    if order == tuple(range(len(order))) or _devices(sharding) != _devices(leaf.sharding):
        return sharding
    return Format(Layout(major_to_minor=order), sharding)


def permuted_sharding(sharding: Any, axes: Sequence[int]) -> Any:
    if not isinstance(sharding, jax.sharding.NamedSharding):
        return sharding
    entries = permuted(compat.padded_spec(sharding.spec, len(axes)), axes)
    return sharding.update(spec=sharding.spec.update(partitions=entries))


def in_logical_order(leaf: Any, order: Sequence[int]) -> Any:
    """From a leaf whose axis i is logical axis `order[i]`. It keeps its order in memory."""
    axes = inverse(order)
    if axes == tuple(range(len(axes))):
        return leaf
    if isinstance(leaf, jax.ShapeDtypeStruct):
        sharding = permuted_sharding(leaf.sharding, axes)
        moved = leaf.update(shape=permuted(leaf.shape, axes), sharding=sharding)
    else:
        moved = leaf.transpose(axes)
    return laid_out(moved, permuted(order, memory_order(leaf)))


def viewed_as(leaf: Any, dtype: np.dtype) -> Any:
    """The same bytes as another dtype."""
    if leaf.dtype == dtype:
        return leaf
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return leaf.update(dtype=dtype)
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.view(dtype)
    return laid_out(jax.lax.bitcast_convert_type(leaf, dtype), memory_order(leaf))
