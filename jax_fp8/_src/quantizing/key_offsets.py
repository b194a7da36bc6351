"""Estimates the vector that a head's keys share, from the keys of one step.

In some models that vector is far larger than the keys' spread around it. A float's error grows with
its size, so rounding would drown the spread, which is all that attention reads.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_fp8._src.analysis.cache_reads import Read
from jax_fp8._src.array.fp8_array import is_fp8_array, to_operand
from jax_fp8._src.core import compat
from jax_fp8._src.core.blocks import Shape, inverse, other_axes
from jax_fp8._src.core.formats import F32
from jax_fp8._src.core.operand import Operand
from jax_fp8._src.ir.graph import Graph, Var
from jax_fp8._src.primitives.cache_form import CacheForm
from jax_fp8._src.primitives.contraction import Contraction
from jax_fp8._src.primitives.dot import Dot, DotArgs
from jax_fp8._src.rewrite.api import rewrite
from jax_fp8._src.rewrite.interpreter import Rules, evaluate

_AS_WRITTEN = Rules({}, keep_derivatives=False, enters=lambda *_: False)
# The step runs on an FP8 cache, so that no wide one is needed. Its first keys are rounded around
# zero, and a second run takes that error out.
_RUNS = 2


class Keys(NamedTuple):
    """An input of the step that holds keys."""

    var: Var
    form: CacheForm
    read: Read

    @property
    def offset_shape(self) -> Shape:
        """Each sequence of a batch has its own, so that `vmap` and beams can take them apart."""
        sizes = enumerate(self.var.shape)
        return tuple(1 if axis in self.read.positions else size for axis, size in sizes)

    def no_offset(self) -> Array:
        return jnp.zeros(self.offset_shape, F32)


def find_offsets(
    graph: Graph, keys: Sequence[Keys], inputs_with: Callable[[Mapping[Var, Array]], list[Any]]
) -> dict[Var, Array]:
    """`inputs_with` gives the graph's inputs, with FP8 caches that have these offsets."""
    if not keys:
        return {}
    # Nothing after the last key is needed, and so the head is not run.
    graph.outputs = [each.read.latest or each.var for each in keys]
    graph.replace_nodes({})
    step = rewrite(lambda *inputs: evaluate(_AS_WRITTEN, graph, inputs))

    @jax.jit
    def mean_keys(inputs: list[Any]) -> list[Array]:
        return list(map(_mean_key, keys, step(*lax.stop_gradient(inputs))))

    offsets = {each.var: each.no_offset() for each in keys}
    for _ in range(_RUNS):
        offsets = dict(zip(offsets, mean_keys(inputs_with(offsets)), strict=True))
    return offsets


def _mean_key(keys: Keys, cache: Any) -> Array:
    if not is_fp8_array(cache) or cache.offset is None:
        return keys.no_offset()  # The step does not keep it in FP8.
    x, positions = to_operand(cache), sorted(keys.read.positions)
    assert x.scale is not None and x.offset is not None
    # A slot that is still empty has the very scale that zeros get.
    empty = keys.form.zeros(x.offset.shape, x.dtype, x.offset)
    is_key = jnp.isfinite(x.scale) & (x.scale != empty.scale)
    kept = x.centred().replace(
        data=jnp.where(is_key, x.data, 0), scale=jnp.where(is_key, x.scale, 0)
    )
    counts = is_key.sum(positions, F32, keepdims=True)
    sums = _summed(kept, positions, keys.form.axis) + counts * x.offset
    # A step may write only some sequences of a batch. The others take their mean.
    for axis in other_axes(x.ndim, (*positions, keys.form.axis)):
        sums, counts = (
            jnp.where(counts == 0, y.sum(axis, keepdims=True), y) for y in (sums, counts)
        )
    mean = sums / jnp.maximum(counts, 1)
    return compat.placed_as(mean, (None,) * mean.ndim)


def _summed(x: Operand, positions: Sequence[int], vectors: int) -> Array:
    """As a product with ones, which reads the codes where they lie."""
    batch = other_axes(x.ndim, (*positions, vectors))
    order, count = (*batch, *positions, vectors), len(batch)
    x = x.transpose(order).replace(dtype=F32)
    aval, summed = x.aval(), tuple(range(count, x.ndim - 1))
    ones = compat.placed_as(jnp.ones(x.shape[:-1], F32), compat.partitions(aval)[:-1])
    sharding = aval.sharding.update(spec=jax.P()) if compat.is_sharded(aval) else None
    contraction = Contraction((summed, summed), (tuple(range(count)),) * 2, out_sharding=sharding)
    (sums,) = Dot(contraction, F32).bind(DotArgs(Operand.of(ones), x))
    return lax.transpose(lax.expand_dims(sums, summed), inverse(order))
