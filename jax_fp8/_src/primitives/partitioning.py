"""Runs an op on each device's shard. A bare FFI call would gather its operands instead."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
from jax import Array, lax
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.experimental.xla_metadata import set_xla_metadata
from jax.interpreters import mlir
from jax.sharding import AxisType, NamedSharding

from jax_fp8._src.core import compat
from jax_fp8._src.core.formats import is_fp8
from jax_fp8._src.core.operand import Operand
from jax_fp8._src.primitives.base import Target
from jax_fp8._src.primitives.device import Device
from jax_fp8._src.primitives.shards import Axes, AxisLabels, Shard, choose_split


class Partitioned(Protocol):
    """What partitioning asks of an op. `KernelOp` says what each method does."""

    def labels(self, args: Any) -> AxisLabels: ...
    def kernel(self, platform: str | None, args: Any) -> str | None: ...
    def default(self, device: Device, args: Any) -> Sequence[Array]: ...
    def default_needs_shards(self, device: Device, args: Any) -> bool: ...
    def on_device(self, device: Device, args: Any) -> Sequence[Array]: ...
    def on_shard(self, shard: Shard, args: Any) -> Sequence[Array]: ...


def _per_device(op: Partitioned, shard: Shard, args: Any) -> list[Array]:
    def localize(arg: Any, axes: Any) -> Any:
        has_scale = isinstance(arg, Operand) and arg.scale is not None
        return shard.localize(arg, axes.scale) if has_scale else arg

    local = jax.tree.map(
        localize, args, shard.labels.args, is_leaf=lambda arg: isinstance(arg, Operand)
    )
    return list(op.on_shard(shard, local))


def _as_bytes(arrays: Any) -> Any:
    """XLA's CPU backend would send FP8 between devices as f16. If none is sent, the casts cancel.

    GSPMD may shard a cast as it pleases, and then has to gather its result.
    """
    if not jax.config.values["jax_use_shardy_partitioner"]:
        return arrays
    return jax.tree.map(
        lambda x: lax.bitcast_convert_type(x, "uint8") if is_fp8(x.dtype) else x, arrays
    )


def _as_dtypes_of(like: Any, arrays: Any) -> Any:
    def restore(old: Any, x: Array) -> Array:
        return x if x.dtype == old.dtype else lax.bitcast_convert_type(x, old.dtype)

    return jax.tree.map(restore, like, arrays)


def _with_shard_map(op: Partitioned, target: Target, mesh: Any, args: Any) -> list[Array]:
    labels, results = op.labels(args), target.context.avals_out
    specs = [compat.partitions(aval) for aval in (*results, *target.context.avals_in)]
    shard = choose_split(target.device, mesh, labels, specs)
    in_specs = jax.tree.map(shard.spec, labels.args)
    placed = jax.tree.map(
        lambda x, spec: jax.reshard(x, NamedSharding(mesh, spec)), _as_bytes(args), in_specs
    )
    outputs = jax.shard_map(
        lambda local: _per_device(op, shard, _as_dtypes_of(args, local)),
        mesh=mesh,
        in_specs=(in_specs,),
        out_specs=[shard.spec(axes) for axes in labels.results],
        check_vma=False,
    )(placed)
    return [jax.reshard(x, aval.sharding) for x, aval in zip(outputs, results, strict=True)]


def _sharding_rule(labels: AxisLabels) -> SdyShardingRule:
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


def _with_custom_partitioning(op: Partitioned, device: Device, args: Any) -> list[Array]:
    labels = op.labels(args)
    leaves, tree = jax.tree.flatten(_as_bytes(args))
    # The callbacks outlive the tracers.
    dtypes = jax.tree.map(lambda x: jax.ShapeDtypeStruct((), x.dtype), args)

    def restored(leaves: Sequence[Array]) -> Any:
        return _as_dtypes_of(dtypes, jax.tree.unflatten(tree, leaves))

    def partition(mesh: Any, operands: Any, results: Any) -> Any:
        specs = [getattr(each.sharding, "spec", ()) for each in (*results, *operands)]
        shard = choose_split(device, mesh, labels, specs)

        def body(*leaves: Array) -> list[Array]:
            with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
                return _per_device(op, shard, restored(leaves))

        def place(axes: Axes) -> NamedSharding:
            return NamedSharding(mesh, shard.spec(axes))

        placed = tuple(map(place, jax.tree.leaves(labels.args)))
        return mesh, body, list(map(place, labels.results)), placed

    def infer(mesh: Any, operands: Any, results: Any) -> list[NamedSharding]:
        """GSPMD asks this, where Shardy reads the rule. The results have no shardings yet."""
        specs = [() for _ in results] + [getattr(each.sharding, "spec", ()) for each in operands]
        shard = choose_split(device, mesh, labels, specs)
        return [NamedSharding(mesh, shard.spec(axes)) for axes in labels.results]

    def unsplit(*leaves: Array) -> list[Array]:
        return list(op.on_device(device, restored(leaves)))

    whole = custom_partitioning(unsplit)
    whole.def_partition(
        partition, infer_sharding_from_operands=infer, sharding_rule=_sharding_rule(labels)
    )
    # The compilation cache may be told to ignore the callback, which alone tells ops apart.
    with set_xla_metadata(jax_fp8=f"{op!r} {dtypes}"):
        return whole(*leaves)


def _by_default(op: Partitioned, device: Device, args: Any) -> list[Array]:
    return list(op.default(device, args))


def _needs_shards(op: Partitioned, device: Device, args: Any) -> bool:
    """XLA cannot partition a kernel."""
    return bool(op.kernel(device.platform, args)) or op.default_needs_shards(device, args)


def is_unsplit(target: Target) -> bool:
    """Whether the op's arrays are one device's, with no types that say otherwise."""
    axes = target.context.module_context.axis_context
    if isinstance(axes, mlir.SPMDAxisContext):
        alone = set(axes.manual_axes) == set(axes.mesh.axis_names)
    else:
        alone = axes.num_devices == 1
    return alone and not target.context.avals_out[0].sharding.mesh.explicit_axes


def lower(op: Partitioned, target: Target, args: Any) -> Sequence[Array]:
    device, context = target
    if is_unsplit(target):
        return op.on_device(device, args)
    axes, mesh = context.module_context.axis_context, context.avals_out[0].sharding.mesh
    kinds = set(mesh.axis_types)
    if kinds == {AxisType.Explicit}:
        return _with_shard_map(op, target, mesh, args)

    exporting = context.module_context.lowering_parameters.for_export
    has_devices = isinstance(axes, mlir.ShardingContext) and axes.device_assignment is not None
    if exporting or not has_devices or not _needs_shards(op, device, args):
        sharded = dataclasses.replace(device, takes_layouts=False)
        run: Callable[[Any], list[Array]] = functools.partial(_by_default, op, sharded)
    else:
        run = functools.partial(_with_custom_partitioning, op, device)
    if AxisType.Explicit in kinds:
        shardings = [aval.sharding for aval in context.avals_out]
        run = jax.sharding.auto_axes(run, axes=mesh.explicit_axes, out_sharding=shardings)
    return run(args)
