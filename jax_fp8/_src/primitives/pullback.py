"""A linear map with a transpose of its own, which need not be made of linear steps.

JAX's own primitive for this cannot be batched, and so cannot appear in a `custom_jvp`'s rule.
"""

import functools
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
    # The map itself. The tangent of a `custom_vjp` has none.
    forward: Callable[[PullbackArgs], list[Array]] | None = None

    def abstract_eval(self, avals: PullbackArgs) -> Sequence[Any]:
        return self.avals

    def result_avals(self, args: PullbackArgs) -> Sequence[Any]:
        return self.avals

    def lower(self, target: Target, args: PullbackArgs) -> Sequence[Array]:
        return self._forward(args)

    def _forward(self, args: PullbackArgs) -> list[Array]:
        if self.forward is None:
            raise TypeError("can't apply forward-mode autodiff (jvp) to a custom_vjp function")
        return self.forward(args)

    def jvp(self, args: PullbackArgs, tangents: Any) -> tuple[Sequence[Array], Sequence[Any]]:
        leaves, tree = jax.tree.flatten(args)
        each = [*tangents.residuals, *tangents.tangents]
        given = {i: t for i, t in enumerate(each) if t is not None}

        def of_some(some: dict[int, Array]) -> list[Array]:
            return self._forward(
                jax.tree.unflatten(tree, [some.get(*x) for x in enumerate(leaves)])
            )

        return jax.jvp(of_some, [{i: leaves[i] for i in given}], [given])

    def transpose(self, cotangents: Sequence[Any], args: PullbackArgs) -> PullbackArgs:
        given = [None if isinstance(each, ad.Zero) else each for each in cotangents]
        pairs = zip(args.tangents, self.backward(args.residuals, given), strict=True)
        linear = [ct if ad.is_undefined_primal(tangent) else None for tangent, ct in pairs]
        return PullbackArgs._make([[None] * len(args.residuals), linear])

    def batch(self, mapped: Any, args: PullbackArgs, axes: Any) -> tuple[Sequence[Array], int]:
        vmap = functools.partial(
            jax.vmap, axis_name=mapped.name, axis_size=mapped.size, spmd_axis_name=mapped.spmd_name
        )
        by_example = vmap(self.backward, (axes.residuals, 0))

        def backward(residuals: list[Array], cotangents: list[Array | None]) -> list[Array]:
            return [
                each.sum(0).astype(each.dtype) if axis is None else jnp.moveaxis(each, 0, axis)
                for each, axis in zip(by_example(residuals, cotangents), axes.tangents, strict=True)
            ]

        def grown(aval: Any) -> Any:
            spec = (mapped.explicit_mesh_axis, *compat.partitions(aval))
            return compat.reshaped(aval, (mapped.size, *aval.shape), aval.dtype, spec)

        forward = self.forward and vmap(self.forward, (axes,))
        return Pullback(backward, [grown(aval) for aval in self.avals], forward).bind(args), 0
