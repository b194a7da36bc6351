"""A linear map that is known only by its transpose, as the tangent of a `custom_vjp` is.

JAX's own primitive for this cannot be batched, and so cannot appear in a `custom_jvp`'s rule.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_fp8 import compat

# From the residuals and the outputs' cotangents to the inputs' cotangents.
Backward = Callable[[Sequence[Array], Sequence[Array]], Sequence[Array]]


def tangents_of(
    backward: Backward, residuals: Sequence[Array], tangents: Sequence[Array], avals: Sequence[Any]
) -> list[Array]:
    """Output tangents of these types, which reverse mode turns into a call of `backward`."""
    return pullback_p.bind(
        *residuals, *tangents, backward=backward, count=len(residuals), avals=tuple(avals)
    )


def _refuse(*_: Any, **__: Any) -> Any:
    raise TypeError("can't apply forward-mode autodiff (jvp) to a custom_vjp function")


def _transpose(cotangents: Any, *args: Any, backward: Backward, count: int, avals: Any) -> Any:
    given = [ad.instantiate_zeros(each) for each in cotangents]
    results = zip(args[count:], backward(args[:count], given), strict=True)
    return [None] * count + [ct if ad.is_undefined_primal(arg) else None for arg, ct in results]


def _batch(
    mapped: Any, args: Any, axes: Any, *, backward: Backward, count: int, avals: Any
) -> tuple[list[Array], list[int]]:
    def batched(residuals: Sequence[Array], cotangents: Sequence[Array]) -> list[Array]:
        by_example = jax.vmap(
            backward,
            (list(axes[:count]), 0),
            axis_name=mapped.name,
            axis_size=mapped.size,
            spmd_axis_name=mapped.spmd_name,
        )(list(residuals), cotangents)
        return [
            each.sum(0).astype(each.dtype) if axis is None else jnp.moveaxis(each, 0, axis)
            for each, axis in zip(by_example, axes[count:], strict=True)
        ]

    def grown(aval: Any) -> Any:
        spec = (mapped.explicit_mesh_axis, *compat.partitions(aval))
        return compat.reshaped(aval, (mapped.size, *aval.shape), aval.dtype, spec)

    results = tangents_of(batched, args[:count], args[count:], list(map(grown, avals)))
    return results, [0] * len(results)


pullback_p = Primitive("fp8_pullback")
pullback_p.multiple_results = True
pullback_p.def_impl(_refuse)
pullback_p.def_abstract_eval(lambda *_, avals, **__: list(avals))
mlir.register_lowering(pullback_p, _refuse)
batching.fancy_primitive_batchers[pullback_p] = _batch
ad.primitive_jvps[pullback_p] = _refuse
ad.primitive_transposes[pullback_p] = _transpose
