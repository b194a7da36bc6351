"""Rewrites the bodies of loops, branches and calls. FP8 operands enter them as they are."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core.primitives import dot_general_p

from jax_fp8 import compat
from jax_fp8.blocks import Block, common_size
from jax_fp8.operand import Operand
from jax_fp8.primitives.dot import Dot
from jax_fp8.rewriter.graph import Body, has_layouts
from jax_fp8.rewriter.sources import array_of, operand_or_array
from jax_fp8.rewriter.values import Step

# Rewrites a body, given an array or an Operand for each of its inputs.
Enter = Callable[[Body, Sequence[Any]], list[Array]]


def _as_function(enter: Enter, body: Body) -> Callable[..., list[Array]]:
    return lambda *args: enter(body, args)


def _entry(stack: Operand, index: Array) -> Operand:
    """One step's slice of a scanned operand. Its data is read in place, in the stack."""
    scale = stack.scale
    if scale is not None:
        position = index // (stack.block[0] or stack.shape[0])
        scale = lax.dynamic_index_in_dim(
            scale, position, keepdims=False, allow_negative_indices=False
        )
    order = tuple(axis - 1 for axis in stack.order[1:])
    return Operand(stack.data, scale, index, stack.block[1:], order, stack.dtype)


def scan(enter: Enter, step: Step) -> list[Array]:
    (body,), length = step.node.bodies, step.params["length"]
    fixed = [operand_or_array(value) for value in step.inputs[: body.carried.start]]
    scanned = [(operand_or_array if length else array_of)(step.inputs[i]) for i in body.sliced]
    stacks = {
        i: x.taken().stored_as((0, *(axis for axis in x.order if axis)))
        for i, x in enumerate(scanned)
        if isinstance(x, Operand)
    }

    def one_step(carry: list[Array], sliced: Any) -> tuple[list[Array], list[Array]]:
        index, slices = sliced
        slices = [_entry(stacks[i], index) if i in stacks else x for i, x in enumerate(slices)]
        outputs = enter(body, [*fixed, *carry, *slices])
        return outputs[: len(carry)], outputs[len(carry) :]

    indices = jnp.arange(length, dtype=jnp.int32) if stacks else None
    carry, stacked = lax.scan(
        one_step,
        [array_of(step.inputs[i]) for i in body.carried],
        (indices, [None if i in stacks else x for i, x in enumerate(scanned)]),
        length=length,
        reverse=step.params["reverse"],
        unroll=step.params["unroll"] or True,
    )
    return [*carry, *stacked]


def while_loop(enter: Enter, step: Step) -> list[Array]:
    """Binds the primitive itself, because under vmap its predicate is not a scalar."""
    params, constants = dict(step.params), []
    for part, body in zip(("cond", "body"), step.node.bodies, strict=True):
        fixed = [operand_or_array(step.inputs[i]) for i in body.args[: body.carried.start]]
        carry = [compat.struct_of(body.graph.inputs[i].aval) for i in body.carried]
        params[f"{part}_jaxpr"] = jax.make_jaxpr(_as_function(enter, body))(*fixed, *carry)
        params[f"{part}_nconsts"] = len(jax.tree.leaves(fixed))
        constants += jax.tree.leaves(fixed)
    initial = [array_of(step.inputs[body.args[i]]) for i in body.carried]
    return step.node.eqn.primitive.bind(*constants, *initial, **params)


def cond(enter: Enter, step: Step) -> list[Array]:
    index, args = array_of(step.inputs[0]), [operand_or_array(each) for each in step.inputs[1:]]
    branches = [_as_function(enter, body) for body in step.node.bodies]
    if "branches_platforms" not in step.params:
        return lax.switch(index, branches, *args)
    # The index must stay the constant that lowering makes of it, with no clamp in between.
    traced = tuple(jax.make_jaxpr(branch)(*args) for branch in branches)
    params = {**step.params, "branches": traced}
    return step.node.eqn.primitive.bind(index, *jax.tree.leaves(args), **params)


@dataclass(frozen=True)
class _PolicyForOurDot:
    """A remat policy that decides for our dot as it would have for the one that was written."""

    policy: Callable[..., Any]

    def __call__(self, primitive: Any, *avals: Any, **params: Any) -> Any:
        if primitive is not Dot.primitive or params["op"].contraction.grouped:
            return self.policy(primitive, *avals, **params)
        op, args = params["op"], params["tree"].unflatten(avals)
        return self.policy(
            dot_general_p,
            *(jax.core.ShapedArray(x.shape, x.dtype) for x in args.operands),
            dimension_numbers=(op.contraction.contracting, op.contraction.batch),
            precision=op.contraction.precision,
            preferred_element_type=op.dtype,
            out_sharding=op.contraction.out_sharding,
        )


def remat(enter: Enter, step: Step) -> list[Array]:
    """Binds the primitive itself: `jax.checkpoint` would drop a differentiated one's barrier."""
    args = [operand_or_array(value) for value in step.inputs]
    traced = jax.make_jaxpr(_as_function(enter, step.node.bodies[0]))(*args)
    jaxpr, consts = compat.with_constants_as_inputs(traced)
    guarded = step.params["prevent_cse"]
    prevent_cse = any(guarded) if isinstance(guarded, tuple) else guarded
    policy = step.params["policy"] and _PolicyForOurDot(step.params["policy"])
    params = {**step.params, "jaxpr": jaxpr, "prevent_cse": prevent_cse, "policy": policy}
    return step.node.eqn.primitive.bind(*consts, *jax.tree.leaves(args), **params)


def sharded_jit(enter: Enter, step: Step) -> list[Array] | None:
    if has_layouts(step.params):
        return None

    def placement(sharding: Any, x: Any = None) -> Any:
        if not isinstance(x, Operand):
            return sharding if isinstance(sharding, jax.sharding.Sharding) else None
        if not isinstance(sharding, jax.sharding.NamedSharding):
            return None
        stored = sharding.update(spec=jax.P(*x.stored_spec(sharding.spec)))
        return x.replace(data=stored, scale=None)

    function = _as_function(enter, step.node.bodies[0])
    function.__name__ = step.params["name"]
    args = [x.taken() if isinstance(x, Operand) else x for x in map(operand_or_array, step.inputs)]
    return jax.jit(
        function,
        in_shardings=tuple(map(placement, step.params["in_shardings"], args)),
        out_shardings=list(map(placement, step.params["out_shardings"])),
    )(*args)


def _cut_for_shards(x: Operand, spec: Any, mesh: Any) -> tuple[Operand, Operand]:
    """The operand with blocks that no shard cuts through, and the specs of its leaves."""
    x = x.taken()
    stored, scales = x.stored_spec(spec), x.stored_scales
    if scales is None:
        return x, x.replace(data=jax.P(*stored))
    local = jax.sharding.NamedSharding(mesh, jax.P(*stored)).shard_shape(x.data.shape)
    block = tuple(
        common_size(size, n) if size and axes else size
        for size, n, axes in zip(x.block, local, stored, strict=True)
    )
    # On an explicit mesh, shard_map wants its arguments placed as it will split them.
    placed = _following(compat.partitions(jax.typeof(x.data)), block)
    x = x.replace(scale=compat.placed_as(scales.refine(block).values, placed), block=block)
    return x, x.replace(data=jax.P(*stored), scale=jax.P(*_following(stored, block)))


def _following(data_spec: Sequence[Any], block: Block) -> list[Any]:
    """A scale is split like its data, but for the axes along which it is one."""
    return [axes if size else None for axes, size in zip(data_spec, block, strict=True)]


def shard_map(enter: Enter, step: Step) -> list[Array]:
    params = step.params
    pairs = [
        _cut_for_shards(x, spec, params["mesh"]) if isinstance(x, Operand) else (x, spec)
        for x, spec in zip(map(operand_or_array, step.inputs), params["in_specs"], strict=True)
    ]
    return jax.shard_map(
        _as_function(enter, step.node.bodies[0]),
        mesh=params["mesh"],
        in_specs=tuple(spec for _, spec in pairs),
        out_specs=list(params["out_specs"]),
        axis_names=params["newly_manual_axes"],
        check_vma=params["check_vma"],
    )(*(x for x, _ in pairs))


# A row for each kind of node that `Graph` gives bodies.
RULES: dict[str, Callable[[Enter, Step], list[Array] | None]] = {
    "scan": scan,
    "while": while_loop,
    "cond": cond,
    "remat2": remat,
    "jit": sharded_jit,
    "shard_map": shard_map,
}
