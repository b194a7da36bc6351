"""A linear map that is known only by its transpose, as the tangent of a `custom_vjp` is.

JAX's own primitive for this cannot be batched, and so cannot appear in a `custom_jvp`'s rule.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters import ad

from jax_fp8._src.core import compat
from jax_fp8._src.primitives.base import Op, Target


class PullbackArgs(NamedTuple):
    residuals: list[Array]
    tangents: list[Array]


@dataclass(frozen=True, eq=False)
class Pullback(Op[PullbackArgs], name="fp8_pullback"):
    # From the residuals and the results' cotangents, with None for zeros, to the tangents'.
    backward: Callable[[list[Array], list[Array | None]], list[Array]]
    avals: Sequence[Any]

    def abstract_eval(self, avals: PullbackArgs) -> Sequence[Any]:
        return self.avals

    def result_avals(self, args: PullbackArgs) -> Sequence[Any]:
        return self.avals

    def lower(self, target: Target, args: PullbackArgs) -> Sequence[Array]:
        raise TypeError("can't apply forward-mode autodiff (jvp) to a custom_vjp function")

    def transpose(self, cotangents: Sequence[Any], args: PullbackArgs) -> PullbackArgs:
        given = [None if isinstance(each, ad.Zero) else each for each in cotangents]
        pairs = zip(args.tangents, self.backward(args.residuals, given), strict=True)
        linear = [ct if ad.is_undefined_primal(tangent) else None for tangent, ct in pairs]
        return PullbackArgs._make([[None] * len(args.residuals), linear])

    def batch(self, mapped: Any, args: PullbackArgs, axes: Any) -> tuple[Sequence[Array], int]:
        by_example = jax.vmap(
            self.backward,
            (axes.residuals, 0),
            axis_name=mapped.name,
            axis_size=mapped.size,
            spmd_axis_name=mapped.spmd_name,
        )

        def backward(residuals: list[Array], cotangents: list[Array | None]) -> list[Array]:
            return [
                each.sum(0).astype(each.dtype) if axis is None else jnp.moveaxis(each, 0, axis)
                for each, axis in zip(by_example(residuals, cotangents), axes.tangents, strict=True)
            ]

        def grown(aval: Any) -> Any:
            spec = (mapped.explicit_mesh_axis, *compat.partitions(aval))
            return compat.reshaped(aval, (mapped.size, *aval.shape), aval.dtype, spec)

        return Pullback(backward, [grown(aval) for aval in self.avals]).bind(args), 0
