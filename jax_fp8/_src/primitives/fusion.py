"""Ops that are one call on a lone CPU, where each call costs time, and elsewhere their parts."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array

from jax_fp8._src.core import compat
from jax_fp8._src.primitives import partitioning
from jax_fp8._src.primitives.base import Args, Op, Target, transpose_of
from jax_fp8._src.primitives.kernel import Call


def may_fuse(*avals: Any) -> bool:
    """A fusion knows nothing of meshes or of symbolic shapes."""
    return all(x.sharding.mesh.empty and not compat.is_symbolic(x.shape) for x in avals)


class Fusion(Op[Args]):
    @abstractmethod
    def parts(self, args: Args) -> Sequence[Array]:
        """The op as other ops and plain JAX, which is its specification."""

    @abstractmethod
    def call(self, args: Args) -> Call | None:
        """None if the target does not take these arguments."""

    def lower(self, target: Target, args: Args) -> Sequence[Array]:
        if target.device.platform == "cpu" and partitioning.is_unsplit(target):
            call = self.call(args)
            if call is not None and call.request().kernel("cpu"):
                return call.run("cpu")
        return self.parts(args)

    def transpose(self, cotangents: Sequence[Any], args: Args) -> Args:
        return transpose_of(self.parts, cotangents, args)

    def batch(self, mapped: Any, args: Args, axes: Any) -> tuple[Sequence[Array], int]:
        return jax.vmap(self.parts, (axes,))(args), 0
