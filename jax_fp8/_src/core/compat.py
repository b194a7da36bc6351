"""The places where supported JAX releases differ, or where JAX's types need a helper."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax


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


def where_they_vary(avals: Sequence[Any], trace: Callable[[], Any]) -> Any:
    """Calls `trace` inside a `shard_map` like the one that these types come from, if any.

    Only there does JAX cast a constant to vary as the array that it meets does.
    """
    varying = [aval for aval in avals if aval.manual_axis_type.varying]
    mesh = varying[0].sharding.mesh if varying else None
    entered = jax.sharding.get_abstract_mesh().manual_axes
    if mesh is None or not (axes := set(mesh.manual_axes) - set(entered)):
        return trace()
    outer = mesh.update_axis_types(dict.fromkeys(axes, jax.sharding.AxisType.Auto))
    found: list[Any] = []
    with jax.sharding.use_abstract_mesh(outer):
        inside = jax.shard_map(
            lambda: found.append(trace()), mesh=outer, in_specs=(), out_specs=None, axis_names=axes
        )
        jax.eval_shape(inside)
    return found[0]
