"""An operand as the primitives see it: data as it lies in memory, with any scale."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_fp8._src.core import compat
from jax_fp8._src.core.blocks import (
    Block,
    Blocks,
    Shape,
    inserted,
    inverse,
    permuted,
    reshape_groups,
)
from jax_fp8._src.core.formats import BYTE, F32, is_fp8


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Operand:
    """Stands for `data * scale + offset` as an array of `dtype`.

    Axis i of `data`, `scale` and `block` is logical axis `order[i]`, so transposing moves nothing.
    With an `index`, `data` has one more leading axis, and the operand is that entry of the stack.
    Methods take and give logical axes.
    """

    data: Array
    scale: Array | None
    index: Array | None
    block: Block = field(metadata={"static": True})
    order: tuple[int, ...] = field(metadata={"static": True})
    dtype: np.dtype = field(metadata={"static": True})
    # If the data is FP8 codes held as bytes, their format. XLA's CPU backend widens FP8 to move it
    # and copies an array to bitcast it, so bytes stay bytes all the way to a kernel.
    byte_format: np.dtype | None = field(default=None, metadata={"static": True})
    # Wide, along the logical axes, and it broadcasts. No kernel takes one: see offsets.py.
    offset: Array | None = None

    @classmethod
    def of(cls, array: Any) -> "Operand":
        return cls(array, None, None, (None,) * array.ndim, tuple(range(array.ndim)), array.dtype)

    def replace(self, **changes: Any) -> "Operand":
        return dataclasses.replace(self, **changes)

    @property
    def ndim(self) -> int:
        return len(self.order)

    @property
    def _stack_rank(self) -> int:
        """How many leading axes of `data` the index takes away."""
        return 0 if self.index is None else 1

    @property
    def stored_shape(self) -> Shape:
        return self.data.shape[self._stack_rank :]

    @property
    def shape(self) -> Shape:
        return permuted(self.stored_shape, inverse(self.order))

    @property
    def format(self) -> np.dtype:
        """The dtype of the data's elements, however they are held."""
        return self.data.dtype if self.byte_format is None else self.byte_format

    @property
    def is_fp8(self) -> bool:
        return is_fp8(self.format)

    def stored_axes(self, axes: Sequence[int]) -> tuple[int, ...]:
        return tuple(self.order.index(axis) for axis in axes)

    def stored_spec(self, spec: Any) -> tuple[Any, ...]:
        """The mesh axes of each stored axis, from those of the leading logical ones."""
        return permuted(compat.padded_spec(spec, self.ndim), self.order)

    @property
    def stored_scales(self) -> Blocks | None:
        return None if self.scale is None else Blocks(self.scale, self.block, self.stored_shape)

    @property
    def scales(self) -> Blocks | None:
        stored = self.stored_scales
        return stored and stored.transpose(inverse(self.order))

    def scales_or_ones(self) -> Blocks:
        return self.scales or Blocks.broadcast(jnp.ones((), F32), self.shape)

    def with_scales(self, scales: Blocks | None) -> "Operand":
        if scales is None:
            return self.replace(scale=None, block=(None,) * self.ndim)
        stored = scales.transpose(self.order)
        return self.replace(scale=stored.values, block=stored.block)

    def scale_varies_along(self, axes: Sequence[int]) -> bool:
        stored = self.stored_scales
        return stored is not None and stored.varies_along(self.stored_axes(axes))

    @property
    def offsets(self) -> Blocks | None:
        return None if self.offset is None else Blocks.broadcast(self.offset, self.shape)

    @property
    def has_dense_offset(self) -> bool:
        """Whether the offset is as large as a wide copy would be."""
        return self.offset is not None and self.offset.shape == self.shape

    def with_offsets(self, offsets: Blocks | None) -> "Operand":
        return self.replace(offset=None if offsets is None else offsets.broadcastable())

    def centred(self) -> "Operand":
        """Without its offset."""
        return self if self.offset is None else self.replace(offset=None)

    def offset_spec(self, spec: Any) -> tuple[Any, ...]:
        """The offset is split as the array is, but for the axes along which it is shared."""
        assert self.offset is not None
        entries = zip(compat.padded_spec(spec, self.ndim), self.offset.shape, strict=True)
        return tuple(None if size == 1 else entry for entry, size in entries)

    def scaled_by(self, factor: Blocks, *, divide: bool = False) -> "Operand":
        scales, offsets = self.scales, self.offsets
        apply = jnp.divide if divide else jnp.multiply
        x = self if offsets is None else self.with_offsets(offsets.combine(factor, apply))
        if scales is not None:
            return x.with_scales(scales.combine(factor, apply))
        return x.with_scales(factor.map(lambda x: 1 / x.astype(F32)) if divide else factor)

    def taken(self) -> "Operand":
        """Without an index: copies the entry out of its stack."""
        if self.index is None:
            return self
        data = lax.dynamic_index_in_dim(
            self.data, self.index, keepdims=False, allow_negative_indices=False
        )
        return self.replace(data=data, index=None)

    def as_bytes(self) -> "Operand":
        """The same operand. Any FP8 data is held as bytes."""
        if not is_fp8(self.data.dtype):
            return self
        return self.replace(data=lax.bitcast_convert_type(self.data, BYTE), byte_format=self.format)

    def typed(self) -> "Operand":
        """The reverse of that, and without an index, so that no whole stack is cast."""
        x = self.taken()
        if x.byte_format is None:
            return x
        return x.replace(data=lax.bitcast_convert_type(x.data, x.byte_format), byte_format=None)

    def stored_as(self, order: Sequence[int]) -> "Operand":
        """Copies the data into another order, unless it lies so already."""
        if tuple(order) == self.order:
            return self
        data = lax.transpose(self.taken().data, self.stored_axes(order))
        return self.replace(data=data, index=None, order=tuple(order)).with_scales(self.scales)

    def codes(self) -> Array:
        """The data in logical order, and in its format."""
        return lax.transpose(self.typed().data, inverse(self.order))

    def widened(self) -> Array:
        """The value in f32, in plain JAX."""
        values, scales = self.codes().astype(F32), self.scales
        values = values if scales is None else values * scales.broadcastable().astype(F32)
        return values if self.offset is None else values + self.offset.astype(F32)

    def transpose(self, permutation: Sequence[int]) -> "Operand":
        offset = None if self.offset is None else lax.transpose(self.offset, permutation)
        return self.replace(order=permuted(inverse(permutation), self.order), offset=offset)

    def reshape(self, shape: Shape) -> "Operand":
        """Copies the data only if axes that merge do not lie side by side."""
        if shape == self.shape:
            return self
        if (offsets := self.offsets) is not None:
            return self.centred().reshape(shape).with_offsets(offsets.reshape(shape))
        groups = list(reshape_groups(self.shape, shape))
        lying = [axis for axis in self.order if self.shape[axis] != 1]
        groups.sort(key=lambda group: lying.index(group[0][0]))
        if 0 not in shape and [axis for sources, _ in groups for axis in sources] != lying:
            return self.stored_as(range(self.ndim)).reshape(shape)
        moved = [axis for _, targets in groups for axis in targets]
        rest = [axis for axis in range(len(shape)) if axis not in moved]
        order = tuple(range(len(shape))) if moved == sorted(moved) else (*rest, *moved)
        stack = self.data.shape[: self._stack_rank]
        data = self.data.reshape(stack + permuted(shape, order))
        if (scales := self.stored_scales) is None:
            return self.replace(data=data, order=order).with_scales(None)
        scales = scales.reshape(permuted(shape, order))
        return self.replace(data=data, order=order, scale=scales.values, block=scales.block)

    def with_new_axis(self, position: int) -> "Operand":
        """For leaves that have gained an axis, stored at this position: makes it logical axis 0."""
        return self.replace(
            order=inserted([axis + 1 for axis in self.order], position, 0),
            block=inserted(self.block, position, None if self.scale is None else 1),
        )

    def varied(self, mesh_axes: Sequence[Any]) -> "Operand":
        """Typed as varying across these manual mesh axes."""

        def vary(leaf: Array) -> Array:
            missing = set(mesh_axes) - jax.typeof(leaf).manual_axis_type.varying
            return lax.pcast(leaf, tuple(missing), to="varying") if missing else leaf

        return jax.tree.map(vary, self)

    def placed(self, spec: Sequence[Any]) -> "Operand":
        """With the data split across these explicit mesh axes."""
        x = self
        if x.offset is not None:
            x = x.replace(offset=compat.placed_as(x.offset, x.offset_spec(spec)))
        if compat.partitions(x.aval()) == tuple(spec):
            return x
        x = x.taken()
        return x.replace(data=compat.placed_as(x.data, x.stored_spec(spec)))

    def aval(self) -> Any:
        """The abstract value of the array that this stands for."""
        stored = jax.typeof(self.data)
        spec = permuted(compat.partitions(stored)[self._stack_rank :], inverse(self.order))
        aval = compat.reshaped(stored, self.shape, self.dtype, spec)
        return compat.varying_as(aval, [jax.typeof(leaf) for leaf in jax.tree.leaves(self)])
