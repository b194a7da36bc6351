"""Labels the axes of an op's arrays, and works out each device's part of them."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_fp8._src.core import compat
from jax_fp8._src.core.blocks import Block, replaced, shard_of_blocks
from jax_fp8._src.core.operand import Operand
from jax_fp8._src.primitives.device import Device

MeshAxes = tuple[Hashable, ...]


@dataclass(frozen=True)
class Axes:
    """An array's axes, by the label of the index that each walks; None if it is never split.

    With a `block`, the array has one element for each block of that index.
    """

    labels: tuple[str | None, ...]
    block: Block | None = None

    def steps(self) -> list[tuple[str | None, int | None]]:
        return list(zip(self.labels, self.block or (1,) * len(self.labels), strict=True))


@dataclass(frozen=True)
class AxisLabels:
    sizes: dict[str, int]
    args: Any  # The op's record, with Axes for leaves.
    results: list[Axes]


def operand_axes(operand: Operand, logical_labels: Sequence[str | None]) -> Operand:
    stored = tuple(logical_labels[axis] for axis in operand.order)
    return operand.replace(
        data=Axes(stored if operand.index is None else (None, *stored)),
        scale=None if operand.scale is None else Axes(stored, operand.block),
        index=None if operand.index is None else Axes(()),
    )


@dataclass(frozen=True)
class Shard:
    """How each label is split over a mesh."""

    device: Device
    mesh: Any
    labels: AxisLabels
    split: dict[str | None, MeshAxes]

    def mesh_axes(self, labels: Sequence[str | None]) -> MeshAxes:
        return tuple(axis for label in labels for axis in self.split.get(label, ()))

    def count(self, label: str | None) -> int:
        return compat.shard_count(self.mesh, self.split.get(label))

    def local_size(self, label: Any) -> int:
        return self.labels.sizes[label] // self.count(label)

    def cuts(self, label: str | None, size: int | None) -> bool:
        """Whether a block of this size spans devices."""
        return self.count(label) > 1 and (size is None or self.local_size(label) % size != 0)

    def fine_block(self, axes: Axes) -> Block:
        """The largest blocks that lie within both the array's blocks and the shards."""
        return tuple(
            math.gcd(size, self.local_size(label)) if size and self.cuts(label, size) else size
            for label, size in axes.steps()
        )

    def spec(self, axes: Axes) -> jax.P:
        kept = [None if self.cuts(label, size) else label for label, size in axes.steps()]
        return jax.P(*(self.split.get(label) or None for label in kept))

    def localize(self, operand: Operand, axes: Axes) -> Operand:
        """Picks this device's part of a scale that is whole because shards cut its blocks."""
        scale = operand.scale
        for axis, (label, size) in enumerate(axes.steps()):
            if scale is not None and size and self.cuts(label, size):
                scale = shard_of_blocks(
                    scale, axis, size, self.local_size(label), self.split[label]
                )
        return operand.replace(scale=scale, block=self.fine_block(axes))

    def merge(self, partial: Array, axes: Axes, reduce: Callable[[Array, Block], Array]) -> Array:
        """Finishes a reduction that this device made over `fine_block(axes)`."""
        cut = [label if self.cuts(label, size) else None for label, size in axes.steps()]
        if not any(cut):
            return partial
        # Each device fills its own place and the rest is zero, so an integer sum moves exact bits
        # and the reduction, NaN rule and order included, stays ours.
        bits = lax.bitcast_convert_type(partial, f"uint{8 * partial.dtype.itemsize}")
        spread = bits.astype(jnp.uint32)
        block: Block = (1,) * partial.ndim
        for axis, (label, fine) in enumerate(zip(cut, self.fine_block(axes), strict=True)):
            if label is not None:
                size, whole = partial.shape[axis], axes.steps()[axis][1]
                zeros = jnp.zeros(replaced(spread.shape, axis, size * self.count(label)), "uint32")
                start = lax.axis_index(self.split[label]) * size
                spread = lax.dynamic_update_slice_in_dim(zeros, spread, start, axis)
                block = replaced(block, axis, whole and whole // (fine or 1))
        everyone = lax.psum(spread, self.mesh_axes(cut)).astype(bits.dtype)
        return reduce(lax.bitcast_convert_type(everyone, partial.dtype), block)


def choose_split(
    device: Device, mesh: Any, labels: AxisLabels, specs: Sequence[Sequence[Any]]
) -> Shard:
    """Gives each mesh axis to one label. `specs` are the results', and then the arguments'."""
    arrays = [*labels.results, *jax.tree.leaves(labels.args)]
    claims = [
        (label, compat.mesh_axes(entry), axes.block is None)
        for axes, spec in zip(arrays, specs, strict=True)
        for (label, size), entry in zip(axes.steps(), spec, strict=False)
        if label is not None and size is not None and entry is not None
    ]
    # A sum over an axis that both factors split alike comes first: a weight's gradient is then
    # summed across devices, where following the result would gather the activations.
    kept = {label for axes in labels.results for label in axes.labels}
    of_data = [claim for claim in claims if claim[2] and claim[0] not in kept]
    summed = [claim for claim in of_data if of_data.count(claim) > 1]
    split: dict[str | None, MeshAxes] = {}
    for label, wanted, _ in (*summed, *claims):
        taken = {axis for used in split.values() for axis in used}
        free = tuple(axis for axis in wanted if axis not in taken)
        if (
            label not in split
            and free
            and labels.sizes[label] % compat.shard_count(mesh, free) == 0
        ):
            split[label] = free
    return Shard(device, mesh, labels, split)
