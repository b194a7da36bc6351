"""Rewrites the bodies of calls that place their arguments: `jit` with shardings, `shard_map`."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import Array

from jax_fp8._src.core import compat
from jax_fp8._src.core.blocks import Block, Blocks, common_size
from jax_fp8._src.core.operand import Operand
from jax_fp8._src.ir.graph import has_layouts
from jax_fp8._src.rewrite.lookback import operand_or_array
from jax_fp8._src.rewrite.rules.control import BodyRule, Enter, as_function
from jax_fp8._src.rewrite.values import Step


def _result_forms(step: Step) -> list[Operand | None]:
    """For each result that is a cache, an Operand of its form with nothing for leaves."""
    forms: list[Operand | None] = []
    for form, var in zip(step.caches, step.node.outputs, strict=True):
        if form is None:
            forms.append(None)
            continue
        rank, nothing = len(var.shape), cast(Array, None)
        block, order = form.block(rank), tuple(range(rank))
        forms.append(Operand(nothing, None, None, block, order, var.dtype, form.dtype))
    return forms


def sharded_jit(enter: Enter, step: Step) -> list[Any] | None:
    if has_layouts(step.params):
        return None

    def placement(sharding: Any, x: Any = None) -> Any:
        if not isinstance(x, Operand):
            return sharding if isinstance(sharding, jax.sharding.Sharding) else None
        if not isinstance(sharding, jax.sharding.NamedSharding):
            return None
        stored = sharding.update(spec=jax.P(*x.stored_spec(sharding.spec)))
        return x.replace(data=stored, scale=None, offset=None)

    function = as_function(enter, step.node.bodies[0])
    function.__name__ = step.params["name"]
    args = [x.taken() if isinstance(x, Operand) else x for x in map(operand_or_array, step.inputs)]
    return jax.jit(
        function,
        in_shardings=tuple(map(placement, step.params["in_shardings"], args)),
        out_shardings=list(map(placement, step.params["out_shardings"], _result_forms(step))),
    )(*args)


def _cut_for_shards(x: Operand, spec: Any, mesh: Any) -> tuple[Operand, Operand]:
    """The operand with blocks that no shard cuts through, and the specs of its leaves."""
    x = x.taken()
    stored, scales = x.stored_spec(spec), x.stored_scales
    offset_spec = None
    if x.offset is not None:
        offset_spec = jax.P(*x.offset_spec(spec))
        x = x.placed(compat.partitions(x.aval()))
    if scales is None:
        return x, x.replace(data=jax.P(*stored), offset=offset_spec)
    local = jax.sharding.NamedSharding(mesh, jax.P(*stored)).shard_shape(x.data.shape)
    block = tuple(
        common_size(size, n) if size and axes else size
        for size, n, axes in zip(x.block, local, stored, strict=True)
    )
    # On an explicit mesh, shard_map wants its arguments placed as it will split them.
    placed = _following(compat.partitions(jax.typeof(x.data)), block)
    x = x.replace(scale=compat.placed_as(scales.refine(block).values, placed), block=block)
    return x, _leaf_specs(spec, x).replace(offset=offset_spec)


def _leaf_specs(spec: Any, x: Operand | None) -> Any:
    if x is None:
        return spec
    stored = x.stored_spec(spec)
    scale = jax.P(*_following(stored, x.block))
    return x.replace(data=jax.P(*stored), scale=scale, offset=spec)


def _following(data_spec: Sequence[Any], block: Block) -> list[Any]:
    """A scale is split like its data, but for the axes along which it is one."""
    return [axes if size else None for axes, size in zip(data_spec, block, strict=True)]


def shard_map(enter: Enter, step: Step) -> list[Any]:
    params = step.params
    pairs = [
        _cut_for_shards(x, spec, params["mesh"]) if isinstance(x, Operand) else (x, spec)
        for x, spec in zip(map(operand_or_array, step.inputs), params["in_specs"], strict=True)
    ]

    def on_device(*args: Any) -> list[Any]:
        # The mesh axes across which each offset that came in may differ.
        split = {
            id(x.offset): _mesh_axes_of(specs.offset)
            for x, (_, specs) in zip(args, pairs, strict=True)
            if isinstance(x, Operand) and x.offset is not None
        }
        results = zip(enter(step.node.bodies[0], args), params["out_specs"], strict=True)
        return [_leaving(x, spec, split, params["check_vma"]) for x, spec in results]

    results = jax.shard_map(
        on_device,
        mesh=params["mesh"],
        in_specs=tuple(spec for _, spec in pairs),
        out_specs=list(map(_leaf_specs, params["out_specs"], _result_forms(step))),
        axis_names=params["newly_manual_axes"],
        check_vma=params["check_vma"],
    )(*(x for x, _ in pairs))
    return list(map(_with_one_copy, results))


def _mesh_axes_of(spec: Any) -> set[Any]:
    return {name for entry in spec for name in compat.mesh_axes(entry)}


def _leaving(x: Any, spec: Any, split: Mapping[int, set[Any]], has_types: bool) -> Any:
    """Devices that split an axis share one offset along it only if it is known to be the same."""
    if not isinstance(x, Operand) or x.offset is None:
        return x
    varying = jax.typeof(x.offset).manual_axis_type.varying
    differs = split.get(id(x.offset), varying if has_types else _mesh_axes_of(spec))
    shape = [
        whole if any(name in differs for name in compat.mesh_axes(entry)) else size
        for size, whole, entry in zip(
            x.offset.shape, x.shape, compat.padded_spec(spec, x.ndim), strict=True
        )
    ]
    return x.replace(offset=jnp.broadcast_to(x.offset, shape))


def _with_one_copy(x: Any) -> Any:
    """Of an offset that each device along an axis gave the same of."""
    if not isinstance(x, Operand) or x.offset is None:
        return x
    offset = x.offset
    for axis, size in enumerate(x.shape):
        if offset.shape[axis] not in (1, size):
            offset = Blocks.broadcast(offset, offset.shape).slice(axis, 0, 1).values
    return x.replace(offset=offset)


RULES: dict[str, BodyRule] = {"jit": sharded_jit, "shard_map": shard_map}
