"""The places where supported JAX releases differ, or where JAX's types need a helper."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.experimental.custom_partitioning import custom_partitioning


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


def partitions(aval: Any) -> tuple[Any, ...]:
    """The explicit mesh axes of each array axis."""
    return (*aval.sharding.spec.partitions, *(None,) * aval.ndim)[: aval.ndim]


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


def is_custom_vjp_tangent(eqn: Any) -> bool:
    """Whether the equation stands for a `custom_vjp`'s tangents until they are transposed."""
    return eqn.primitive.name in ("custom_lin", "call_hi_primitive_linearized")


class _DeviceMarker(tuple):
    def __repr__(self) -> str:
        return "needed"


def _device_marker() -> _DeviceMarker:
    partitioned = custom_partitioning(lambda x: x)
    partitioned.def_partition(lambda *_: None, sharding_rule="->")
    return _DeviceMarker((None, jax.make_jaxpr(partitioned)(jax.ShapeDtypeStruct((), "float32"))))


# JAX tells a lowering its devices only if it finds custom_partitioning in the program. Primitives
# that use it while they lower carry this parameter, in which JAX finds one.
NEEDS_DEVICES = _device_marker()
