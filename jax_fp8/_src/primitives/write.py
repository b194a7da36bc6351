"""Writes windows into an array in place: jax_fp8_write.

XLA's CPU backend widens a whole FP8 or bf16 array to write one row. Casting to integers avoids
that, but each cast is still a pass over the array.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_fp8._src.core.blocks import broadcast_block, other_axes, replaced
from jax_fp8._src.core.formats import BYTE, E4M3FN
from jax_fp8._src.native import targets
from jax_fp8._src.primitives.batching import to_front
from jax_fp8._src.primitives.device import Device
from jax_fp8._src.primitives.kernel import Call, KernelOp
from jax_fp8._src.primitives.shards import Axes, AxisLabels, Shard


class WriteArgs(NamedTuple):
    array: Array
    # An axis for the windows, and then a window's own.
    update: Array
    # In int32: an axis for the windows, the array's axes, and one for `Write.axes`. Of the array's
    # axes each has size 1, unless the starts vary along it, as they do along a batch.
    starts: Array


@dataclass(frozen=True)
class Write(KernelOp[WriteArgs], name="fp8_write"):
    """A window fills each axis that has no start. One that does not fit is dropped."""

    axes: tuple[int, ...]
    all_fit: bool

    def result_avals(self, args: WriteArgs) -> list[Any]:
        return [jax.typeof(args.array).update(weak_type=False)]

    def reference(self, platform: str | None, args: WriteArgs) -> list[Array]:
        bits = f"uint{8 * args.array.dtype.itemsize}"
        array, update = (lax.bitcast_convert_type(x, bits) for x in (args.array, args.update))
        written = self._by_xla(WriteArgs(array, update, args.starts))
        return [lax.bitcast_convert_type(written, args.array.dtype)]

    def default(self, device: Device, args: WriteArgs) -> Sequence[Array]:
        if not device.is_accelerator:
            return self.reference(device.platform, args)
        # XLA would write in the layout that a later dot prefers, and transpose there and back.
        return [device.row_major(self._by_xla(args))]

    def _by_xla(self, args: WriteArgs) -> Array:
        array, update, starts = args
        if self.all_fit and starts.shape[:-1] == (1,) * update.ndim:
            given = dict(zip(self.axes, starts.reshape(-1), strict=True))
            corner = [given.get(axis, np.int32(0)) for axis in range(array.ndim)]
            return lax.dynamic_update_slice(array, update[0], corner, allow_negative_indices=False)
        shared = [axis for axis in range(array.ndim) if starts.shape[axis + 1] == 1]
        varying = other_axes(array.ndim, shared)
        numbers = lax.ScatterDimensionNumbers(
            update_window_dims=tuple(axis + 1 for axis in shared),
            inserted_window_dims=(),
            scatter_dims_to_operand_dims=self.axes,
            operand_batching_dims=varying,
            scatter_indices_batching_dims=tuple(range(1, 1 + len(varying))),
        )
        indices = lax.squeeze(starts, numbers.update_window_dims)
        return lax.scatter(array, indices, update, numbers, mode="drop")

    def call(self, args: WriteArgs) -> Call:
        result = jax.ShapeDtypeStruct(args.array.shape, args.array.dtype)
        attributes = {"axes": targets.int_array(self.axes)}
        # A write moves bytes, whatever their format.
        formats = [E4M3FN] * 3 if args.array.dtype == BYTE else []
        return Call(targets.WRITE, args, [result], attributes, aliases={0: 0}, formats=formats)

    def labels(self, args: WriteArgs) -> AxisLabels:
        names = tuple(f"i{axis}" for axis in range(args.array.ndim))
        filled = [None if axis in self.axes else name for axis, name in enumerate(names)]
        update = Axes((None, *filled))
        starts = Axes((None, *filled, None), broadcast_block(args.starts.shape))
        labelled = WriteArgs._make([Axes(names), update, starts])
        return AxisLabels(dict(zip(names, args.array.shape, strict=True)), labelled, [Axes(names)])

    def on_shard(self, shard: Shard, args: WriteArgs) -> Sequence[Array]:
        op = self
        for column, axis in enumerate(self.axes):
            if shard.count(f"i{axis}") > 1:
                op = dataclasses.replace(self, all_fit=False)
                args = _for_shard_along(shard, args, axis, column)
        return op.on_device(shard.device, args)

    def batch(self, mapped: Any, args: WriteArgs, axes: Any) -> tuple[Sequence[Array], int]:
        """The array's mapped axis stays where it is, because moving it would be a copy."""
        array, position = args.array, axes.array
        if position is None:
            array, position = to_front(array, None, mapped.size), 0
        update = jnp.moveaxis(to_front(args.update, axes.update, mapped.size), 0, position + 1)
        starts = jnp.moveaxis(to_front(args.starts, axes.starts), 0, position + 1)
        op = dataclasses.replace(self, axes=tuple(a + (a >= position) for a in self.axes))
        return op.bind(WriteArgs(array, update, starts)), position


def _for_shard_along(shard: Shard, args: WriteArgs, axis: int, column: int) -> WriteArgs:
    """Cuts the windows into slices along a split axis, so that each lies on one device."""
    array, update, starts = args
    label, width = f"i{axis}", update.shape[axis + 1]
    start = starts[..., column]
    fits = (start >= 0) & (start <= shard.labels.sizes[label] - width)
    first = lax.axis_index(shard.split[label]) * array.shape[axis]
    steps = lax.broadcasted_iota(jnp.int32, replaced(start.shape, axis + 1, width), axis + 1)
    starts = jnp.broadcast_to(starts, replaced(starts.shape, axis + 1, width))
    starts = starts.at[..., column].set(jnp.where(fits, start + steps - first, -1))

    def as_windows(x: Array) -> Array:
        shape = (x.shape[0] * width, *replaced(x.shape, axis + 1, 1)[1:])
        return jnp.moveaxis(x, axis + 1, 1).reshape(shape)

    return WriteArgs(array, as_windows(update), as_windows(starts))
