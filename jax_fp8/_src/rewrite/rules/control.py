"""Rewrites the bodies of loops, branches and remat. FP8 operands enter them as they are."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core.primitives import dot_general_p

from jax_fp8._src.core import compat
from jax_fp8._src.core.operand import Operand
from jax_fp8._src.ir.graph import Body
from jax_fp8._src.primitives.dot import Dot
from jax_fp8._src.rewrite import recentring
from jax_fp8._src.rewrite.lookback import array_of, operand_or_array
from jax_fp8._src.rewrite.rules.writes import held_as
from jax_fp8._src.rewrite.values import Entry, Step

# Rewrites a body, given an array, an Operand or an Entry for each of its inputs. A result that is a
# cache is an Operand.
Enter = Callable[[Body, Sequence[Any]], list[Any]]
# Gives the outputs of a step that runs bodies, or None to bind it again as it is.
BodyRule = Callable[[Enter, Step], list[Any] | None]
Branch = Callable[..., list[Any]]


def as_function(enter: Enter, body: Body) -> Branch:
    return lambda *args: enter(body, args)


def _traced(function: Callable[..., Any], *args: Any) -> tuple[Any, Any]:
    """The jaxpr, and the tree of its results."""
    jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
    return jaxpr, jax.tree.structure(shapes)


def _without_tracers(closed: Any) -> tuple[Any, Sequence[Any]]:
    """If a rule has closed over a tracer, the constants become the first inputs."""
    if not any(isinstance(x, jax.core.Tracer) for x in compat.open_jaxpr(closed)[1]):
        return closed, ()
    jaxpr, consts = compat.with_constants_as_inputs(closed)
    inputs = [compat.struct_of(var.aval) for var in jaxpr.invars]
    return jax.make_jaxpr(lambda *args: jax.core.eval_jaxpr(jaxpr, (), *args))(*inputs), consts


def _initial_carry(step: Step, body: Body) -> list[Array | Operand]:
    values = (step.inputs[body.args[i]] for i in body.carried)
    return [held_as(value, form) for value, form in zip(values, step.caches, strict=False)]


def _next_carry(step: Step, new: Sequence[Any], old: Sequence[Any]) -> list[Any]:
    return list(map(recentring.carried, step.caches, new, old))


def scan(
    enter: Enter,
    step: Step,
    written: Mapping[int, int] = MappingProxyType({}),
    enter_at: Callable[[Array], Enter] | None = None,
) -> list[Any]:
    """The results in `written` are those inputs after writes, and are carried to be so in place.

    `enter_at` gives what takes the place of `enter`, from the index of the step.
    """
    (body,), length = step.node.bodies, step.params["length"]
    fixed = [operand_or_array(value) for value in step.inputs[: body.carried.start]]
    scanned = {
        i: (operand_or_array if length else array_of)(step.inputs[i])
        for i in body.sliced
        if i not in written.values()
    }
    stacks = {
        i: x.taken().stored_as((0, *(axis for axis in x.order if axis)))
        for i, x in scanned.items()
        if isinstance(x, Operand)
    }

    def one_step(carries: Any, sliced: Any) -> tuple[Any, dict[int, Any]]:
        (carry, changing), (index, slices) = carries, sliced
        slices |= {i: Entry(stack, index).operand() for i, stack in stacks.items()}
        slices |= {written[i]: Entry(stack, index) for i, stack in changing.items()}
        args = [*fixed, *carry, *(slices[i] for i in body.sliced)]
        outputs = dict(enumerate((enter_at(index) if enter_at else enter)(body, args)))
        carry = _next_carry(step, [outputs.pop(i) for i in range(len(carry))], carry)
        changing = {i: outputs.pop(i).stack for i in changing}
        return (carry, changing), outputs

    def whole_stack(result: int) -> Operand:
        held = held_as(step.inputs[written[result]], step.caches[result])
        return held if isinstance(held, Operand) else Operand.of(jnp.asarray(held))

    indices = jnp.arange(length, dtype=jnp.int32) if stacks or written or enter_at else None
    (carry, changed), stacked = lax.scan(
        one_step,
        (_initial_carry(step, body), {i: whole_stack(i) for i in written}),
        (indices, {i: x for i, x in scanned.items() if i not in stacks}),
        length=length,
        reverse=step.params["reverse"],
        unroll=step.params["unroll"] or True,
    )
    results = {i: x.with_new_axis(0) if step.caches[i] else x for i, x in stacked.items()}
    results |= {i: x if step.caches[i] else x.data for i, x in changed.items()}
    return [*carry, *(results[i] for i in sorted(results))]


def while_loop(enter: Enter, step: Step) -> list[Any]:
    """Binds the primitive itself, because under vmap its predicate is not a scalar."""
    params, constants = dict(step.params), []
    initial = _initial_carry(step, step.node.bodies[1])

    def run(body: Body, *args: Any) -> list[Any]:
        outputs = enter(body, args)
        return (
            _next_carry(step, outputs, args[body.carried.start :])
            if body.gives_results
            else outputs
        )

    for part, body in zip(("cond", "body"), step.node.bodies, strict=True):
        fixed = [operand_or_array(step.inputs[i]) for i in body.args[: body.carried.start]]
        carry = [
            x if isinstance(x, Operand) else compat.struct_of(body.graph.inputs[i].aval)
            for i, x in zip(body.carried, initial, strict=True)
        ]
        traced = jax.make_jaxpr(functools.partial(run, body))(*fixed, *carry)
        params[f"{part}_jaxpr"], captured = _without_tracers(traced)
        params[f"{part}_nconsts"] = len(captured) + len(jax.tree.leaves(fixed))
        constants += [*captured, *jax.tree.leaves(fixed)]
    leaves, tree = jax.tree.flatten(initial)
    return jax.tree.unflatten(tree, step.node.eqn.primitive.bind(*constants, *leaves, **params))


def cond(enter: Enter, step: Step) -> list[Any]:
    index, args = array_of(step.inputs[0]), [operand_or_array(each) for each in step.inputs[1:]]
    branches = [as_function(enter, body) for body in step.node.bodies]
    if any(step.caches):
        branches = _with_offsets_alike(branches, args)
    if "branches_platforms" not in step.params:
        return lax.switch(index, branches, *args)
    # The index must stay the constant that lowering makes of it, with no clamp in between.
    traced, trees = zip(*(_traced(branch, *args) for branch in branches), strict=True)
    params = {**step.params, "branches": traced}
    return trees[0].unflatten(step.node.eqn.primitive.bind(index, *jax.tree.leaves(args), **params))


def _with_offsets_alike(branches: Sequence[Branch], args: Sequence[Any]) -> list[Branch]:
    """The branches must give one type, though only some may move or replace a cache's offset."""
    traced = [jax.make_jaxpr(branch, return_shape=True)(*args) for branch in branches]
    offsets = map(recentring.offset_for_all, zip(*(results for _, results in traced), strict=True))
    types = list(offsets)

    def run(closed: Any, results: Any, *args: Any) -> list[Any]:
        leaves = jax.core.eval_jaxpr(*compat.open_jaxpr(closed), *jax.tree.leaves(args))
        outputs = jax.tree.unflatten(jax.tree.structure(results), leaves)
        return list(map(recentring.with_offset_of_type, outputs, types))

    return [functools.partial(run, *each) for each in traced]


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


def remat(enter: Enter, step: Step) -> list[Any]:
    """Binds the primitive itself: `jax.checkpoint` would drop a differentiated one's barrier."""
    args = [operand_or_array(value) for value in step.inputs]
    traced, tree = _traced(as_function(enter, step.node.bodies[0]), *args)
    jaxpr, consts = compat.with_constants_as_inputs(traced)
    guarded = step.params["prevent_cse"]
    prevent_cse = any(guarded) if isinstance(guarded, tuple) else guarded
    policy = step.params["policy"] and _PolicyForOurDot(step.params["policy"])
    params = {**step.params, "jaxpr": jaxpr, "prevent_cse": prevent_cse, "policy": policy}
    return tree.unflatten(step.node.eqn.primitive.bind(*consts, *jax.tree.leaves(args), **params))


# With those of meshes.py, a row for each kind of node that `Graph` gives bodies.
RULES: dict[str, BodyRule] = {
    "scan": scan,
    "while": while_loop,
    "cond": cond,
    "remat2": remat,
}
