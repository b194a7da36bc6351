"""The places where supported JAX releases differ, or where JAX's types need a helper."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core.primitives import remat_p
from jaxlib import xla_client


def struct_of(aval: Any) -> jax.ShapeDtypeStruct:
    """A stand-in that traces to `aval`."""
    return jax.ShapeDtypeStruct(
        aval.shape,
        aval.dtype,
        weak_type=aval.weak_type,
        sharding=None if aval.sharding.mesh.empty else aval.sharding,
        manual_axis_type=aval.manual_axis_type,
    )


def varying_as(aval: Any, sources: Sequence[Any]) -> Any:
    """`aval`, varying across just the manual mesh axes that one of `sources` varies across."""
    axes = frozenset().union(*(each.manual_axis_type.varying for each in sources))
    return aval.update(manual_axis_type=aval.manual_axis_type.update(varying=axes))


def padded_spec(spec: Any, ndim: int) -> tuple[Any, ...]:
    """An entry for each of `ndim` axes. A spec may leave out the last ones."""
    return (*spec, *(None,) * ndim)[:ndim]


def partitions(aval: Any) -> tuple[Any, ...]:
    """The explicit mesh axes of each array axis."""
    return padded_spec(aval.sharding.spec.partitions, len(aval.shape))


def mesh_axes(entry: Any) -> tuple[Any, ...]:
    """The names in one entry of a PartitionSpec."""
    if entry is None or entry is jax.P.UNCONSTRAINED:
        return ()
    return entry if isinstance(entry, tuple) else (entry,)


def shard_count(mesh: Any, entry: Any) -> int:
    """Into how many parts one entry of a PartitionSpec splits its axis."""
    return math.prod(mesh.shape[name] for name in mesh_axes(entry))


def mapped_axis(x: Any, whole_shape: Sequence[int]) -> int | None:
    """If `x` is vmap's view of one entry of an array of that shape, the axis that is mapped."""
    axis = getattr(x, "batch_dim", None)
    return axis if isinstance(axis, int) and np.shape(x.val) == whole_shape else None


def is_sharded(aval: Any) -> bool:
    return any(each is not None for each in partitions(aval))


def defers_sums(sharding: Any) -> bool:
    """Whether a spec is `unreduced`, or is `reduced` and so has cotangents that are."""
    return sharding is not None and bool(sharding.spec.unreduced or sharding.spec.reduced)


def placed_as(x: jax.Array, spec: Sequence[Any]) -> jax.Array:
    """`x`, split across these explicit mesh axes."""
    aval = jax.typeof(x)
    if partitions(aval) == tuple(spec):
        return x
    return jax.reshard(x, aval.sharding.update(spec=jax.P(*spec)))


def is_symbolic(*shapes: Sequence[Any]) -> bool:
    return any(jax.export.is_symbolic_dim(size) for shape in shapes for size in shape)


def reshaped(aval: Any, shape: Sequence[int], dtype: Any, spec: Sequence[Any]) -> Any:
    sharding = aval.sharding.update(spec=jax.P(*spec))
    return aval.update(shape=tuple(shape), dtype=dtype, sharding=sharding, weak_type=False)


class Closed(NamedTuple):
    """A jaxpr with other constants, as `open_jaxpr` reads it."""

    jaxpr: Any
    consts: Sequence[Any]


def open_jaxpr(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """A jaxpr and its constants. Jaxpr and ClosedJaxpr are one class from JAX 0.11."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def with_constants_as_inputs(closed: Any) -> tuple[Any, Sequence[Any]]:
    """An open jaxpr whose first inputs are the constants, and their values."""
    jaxpr, consts = open_jaxpr(closed)
    if not consts:
        return jaxpr, consts

    def call(*inputs: Any) -> list[Any]:
        return jax.core.eval_jaxpr(jaxpr, inputs[: len(consts)], *inputs[len(consts) :])

    avals = [struct_of(var.aval) for var in (*jaxpr.constvars, *jaxpr.invars)]
    return open_jaxpr(jax.make_jaxpr(call)(*avals))[0], consts


def with_outputs(closed: Any, positions: Sequence[int]) -> Any:
    """The same jaxpr with only these of its outputs. Nothing is traced again."""
    jaxpr = open_jaxpr(closed)[0]
    outvars = [jaxpr.outvars[position] for position in positions]
    fewer = jaxpr.replace(outvars=outvars, debug_info=jaxpr.debug_info.with_unknown_names())
    return fewer if jaxpr is closed else closed.replace(jaxpr=fewer)


def array_result_handler(aval: Any, sharding: Any, committed: bool) -> Any:
    """What makes an array of a program's result. Older releases must be told not to check it."""
    make: Any = xla_client.array_result_handler
    options = {"_skip_checks": True} if "_skip_checks" in make.__doc__ else {}
    return make(aval, sharding, committed, **options)


def bind_again(eqn: Any, inputs: Sequence[Any]) -> list[Any]:
    outputs = eqn.primitive.bind(*inputs, **eqn.primitive.get_bind_params(eqn.params))
    return list(outputs) if eqn.primitive.multiple_results else [outputs]


def scan_counts(eqn: Any) -> tuple[int, int]:
    """A scan's numbers of constants and of carries. Its parameters differ between JAX releases."""
    body = open_jaxpr(eqn.params["jaxpr"])[0]

    def rank(var: Any) -> int:
        return len(getattr(var.aval, "shape", ()))

    def unscanned(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(rank(a) == rank(b) for a, b in zip(outer, inner, strict=True))

    carries = unscanned(eqn.outvars, body.outvars)
    return unscanned(eqn.invars, body.invars) - carries, carries


def expansion(eqn: Any) -> Any:
    """The jaxpr that a hijax primitive on plain arrays stands for, and else None.

    Under `jax_remat3` and its like, `jax.checkpoint` and custom derivatives are such primitives.
    """
    if eqn.primitive.name != "call_hi_primitive":
        return None
    if not all(isinstance(var.aval, jax.core.ShapedArray) for var in (*eqn.invars, *eqn.outvars)):
        return None
    primitive = eqn.params["_prim"]

    def expand(*leaves: Any) -> list[Any]:
        return jax.tree.leaves(primitive.expand(*primitive.in_tree.unflatten(leaves)))

    try:
        with eqn.ctx.manager:
            return jax.make_jaxpr(expand)(*(struct_of(var.aval) for var in eqn.invars))
    except NotImplementedError:
        return None


def is_new_remat(eqn: Any) -> bool:
    """Whether the equation is a `jax.checkpoint` that was traced under `jax_remat3`."""
    return type(eqn.params.get("_prim")).__name__ == "RematTraced"


def as_classic_remat(eqn: Any) -> Any:
    """The new form no longer recomputes once it has been through `jvp`. The classic one does."""
    params = {"prevent_cse": True, "differentiated": False, **eqn.params["_prim"].params}
    return eqn.replace(primitive=remat_p, params=params)


def is_custom_vjp_tangent(eqn: Any) -> bool:
    """Whether the equation stands for a `custom_vjp`'s tangents until they are transposed."""
    return eqn.primitive.name in ("custom_lin", "call_hi_primitive_linearized")


def holds_backward_rule(eqn: Any) -> bool:
    """Whether the equation is a `custom_vjp`, before or after it is differentiated."""
    is_call = eqn.primitive.name in ("custom_vjp_call", "call_hi_primitive")
    return is_call or is_custom_vjp_tangent(eqn)
