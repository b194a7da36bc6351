"""Runs an op on each device's shard. A bare FFI call would gather its operands instead."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.experimental.xla_metadata import set_xla_metadata
from jax.interpreters import mlir
from jax.sharding import AxisType, NamedSharding

from jax_fp8 import compat
from jax_fp8.blocks import Block, replaced
from jax_fp8.operand import Operand
from jax_fp8.primitives.base import Target
from jax_fp8.primitives.device import Device

if TYPE_CHECKING:
    from jax_fp8.primitives.kernel import KernelOp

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
class Labels:
    sizes: dict[str, int]
    args: Any  # The op's arguments, with Axes for leaves.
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
    labels: Labels
    split: dict[str | None, MeshAxes]

    def mesh_axes(self, labels: Sequence[str | None]) -> MeshAxes:
        return tuple(axis for label in labels for axis in self.split.get(label, ()))

    def count(self, label: str | None) -> int:
        return math.prod(self.mesh.shape[axis] for axis in self.mesh_axes([label]))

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
        scale, fine = operand.scale, self.fine_block(axes)
        for axis, ((label, size), step) in enumerate(zip(axes.steps(), fine, strict=True)):
            if scale is not None and size and self.cuts(label, size):
                local = self.local_size(label)
                starts = lax.axis_index(self.split[label]) * local + jnp.arange(0, local, step)
                scale = jnp.take(scale, starts // size, axis, mode="clip")
        return operand.replace(scale=scale, block=fine)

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


def _choose_split(
    device: Device, mesh: Any, labels: Labels, specs: Sequence[Sequence[Any]]
) -> Shard:
    """Follows the results' `specs`, then the arguments', giving each mesh axis to one label."""
    split: dict[str | None, MeshAxes] = {}
    for axes, spec in zip([*labels.results, *jax.tree.leaves(labels.args)], specs, strict=True):
        for (label, size), entry in zip(axes.steps(), spec, strict=False):
            if label is None or label in split or size is None or entry is None:
                continue
            taken = {axis for used in split.values() for axis in used}
            free = tuple(
                a for a in (entry if isinstance(entry, tuple) else (entry,)) if a not in taken
            )
            if free and labels.sizes[label] % math.prod(mesh.shape[axis] for axis in free) == 0:
                split[label] = free
    return Shard(device, mesh, labels, split)


def _per_device(op: "KernelOp", shard: Shard, *args: Any) -> list[Array]:
    local = [
        shard.localize(arg, axes.scale) if isinstance(arg, Operand) and axes.scale else arg
        for arg, axes in zip(args, shard.labels.args, strict=True)
    ]
    return list(op.on_shard(shard, *local))


def _with_shard_map(op: "KernelOp", target: Target, mesh: Any, args: Any) -> list[Array]:
    labels, results = op.labels(*args), target.context.avals_out
    specs = [compat.partitions(aval) for aval in (*results, *target.context.avals_in)]
    shard = _choose_split(target.device, mesh, labels, specs)
    in_specs = jax.tree.map(shard.spec, labels.args)
    outputs = jax.shard_map(
        functools.partial(_per_device, op, shard),
        mesh=mesh,
        in_specs=in_specs,
        out_specs=[shard.spec(axes) for axes in labels.results],
        check_vma=False,
    )(*jax.tree.map(lambda x, spec: jax.reshard(x, NamedSharding(mesh, spec)), args, in_specs))
    return [jax.reshard(x, aval.sharding) for x, aval in zip(outputs, results, strict=True)]


def _sharding_rule(labels: Labels) -> SdyShardingRule:
    """An axis that is not a whole index gets a factor of its own."""
    arrays = [*jax.tree.leaves(labels.args), *labels.results]
    mappings = [
        ArrayMapping(
            *(
                label if label and size == 1 else f"own{i}_{axis}"
                for axis, (label, size) in enumerate(axes.steps())
            )
        )
        for i, axes in enumerate(arrays)
    ]
    count = len(arrays) - len(labels.results)
    return SdyShardingRule(tuple(mappings[:count]), tuple(mappings[count:]))


def _with_custom_partitioning(op: "KernelOp", device: Device, *args: Any) -> list[Array]:
    labels = op.labels(*args)
    leaves, tree = jax.tree.flatten(args)

    def partition(mesh: Any, operands: Any, results: Any) -> Any:
        specs = [getattr(each.sharding, "spec", ()) for each in (*results, *operands)]
        shard = _choose_split(device, mesh, labels, specs)

        def body(*leaves: Array) -> list[Array]:
            with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
                return _per_device(op, shard, *jax.tree.unflatten(tree, leaves))

        def place(axes: Axes) -> NamedSharding:
            return NamedSharding(mesh, shard.spec(axes))

        placed = tuple(map(place, jax.tree.leaves(labels.args)))
        return mesh, body, list(map(place, labels.results)), placed

    def unsplit(*leaves: Array) -> list[Array]:
        return list(op.on_device(device, *jax.tree.unflatten(tree, leaves)))

    whole = custom_partitioning(unsplit)
    whole.def_partition(partition, sharding_rule=_sharding_rule(labels))
    # The compilation cache may be told to ignore the callback, which alone tells ops apart.
    with set_xla_metadata(jax_fp8=f"{op!r} {tree}"):
        return whole(*leaves)


def lower(op: "KernelOp", target: Target, args: Any) -> Sequence[Array]:
    device, context = target
    axes = context.module_context.axis_context
    if isinstance(axes, mlir.SPMDAxisContext):
        alone = set(axes.manual_axes) == set(axes.mesh.axis_names)
    else:
        alone = axes.num_devices == 1
    mesh = context.avals_out[0].sharding.mesh
    kinds = set(mesh.axis_types)
    if alone and AxisType.Explicit not in kinds:
        return op.on_device(device, *args)
    if kinds == {AxisType.Explicit}:
        return _with_shard_map(op, target, mesh, args)

    exporting = context.module_context.lowering_parameters.for_export
    if exporting or isinstance(axes, mlir.SPMDAxisContext) or not op.kernel(device.platform, *args):
        sharded = dataclasses.replace(device, takes_layouts=False)
        run: Callable[..., Any] = lambda *args: list(op.default(sharded, *args))  # noqa: E731
    else:
        run = functools.partial(_with_custom_partitioning, op, device)
    if AxisType.Explicit in kinds:
        shardings = [aval.sharding for aval in context.avals_out]
        run = jax.sharding.auto_axes(run, axes=mesh.explicit_axes, out_sharding=shardings)
    return run(*args)
