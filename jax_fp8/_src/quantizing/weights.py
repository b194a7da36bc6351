"""Finds a model's weights by tracing it, and rounds each to its nearest FP8 values."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jax_fp8._src.analysis.roles import Roles
from jax_fp8._src.array.fp8_array import Fp8Array, is_fp8_array
from jax_fp8._src.array.layouts import laid_out, memory_order
from jax_fp8._src.core.blocks import Block, Shape, other_axes
from jax_fp8._src.core.formats import F32, is_wide
from jax_fp8._src.core.recipes import Spec
from jax_fp8._src.ir.arguments import arguments_of
from jax_fp8._src.ir.graph import Graph
from jax_fp8._src.ir.program import Program
from jax_fp8._src.ir.tracing import Traced
from jax_fp8._src.ops.quantization import prepack, quantize
from jax_fp8._src.ops.sharding import shardings


@dataclass(frozen=True, eq=False)
class Weight:
    """A leaf that is the operand of a dot, or a table that is only looked up."""

    position: int  # Among the parameters' leaves.
    path: str
    value: Any
    uses: frozenset[str]
    # The axes that its first dot sums over, or those of a table's vectors.
    contracting: tuple[int, ...]
    # Those along which it holds separate matrices, as of layers or experts.
    stacks: tuple[int, ...] = ()
    # Why it stays wide by default, if it does.
    reason: str = ""
    # Whether it scores a vocabulary.
    is_head: bool = False

    @property
    def shape(self) -> Shape:
        return self.value.shape

    @property
    def kept(self) -> tuple[int, ...]:
        """The axes of one matrix's columns."""
        return other_axes(len(self.shape), (*self.stacks, *self.contracting))


def named_leaves(tree: Any) -> tuple[list[str], list[Any], Any]:
    """The paths, the leaves and the structure. An Fp8Array is one leaf."""
    pairs, structure = jax.tree.flatten_with_path(tree, is_leaf=is_fp8_array)
    paths = [jax.tree_util.keystr(path, simple=True, separator="/") for path, _ in pairs]
    return paths, [leaf for _, leaf in pairs], structure


def roles_of(traced: Traced, args: Any, kwargs: Any) -> Roles:
    """The first of the arguments is the parameters."""
    graph = Graph(traced.jaxpr, keeps_derivatives=False)
    return Roles(Program(graph, arguments_of(traced, args, kwargs, has_params=True)))


def find_weights(
    traced: Traced, roles: Roles, paths: Sequence[str], takes_heads: bool = False
) -> list[Weight]:
    """`paths` are those of the parameters' leaves. Weights that are Fp8Arrays already count."""
    weights = []
    for source, uses in roles.uses.items():
        if not source.is_declared or source.position is None or source.cache is not None:
            continue
        value = traced.inputs[source.position]
        if not (is_wide(source.dtype) or is_fp8_array(value)):
            continue
        leaf = source.position, paths[source.position], value, uses.kinds
        # In a function that takes a gradient, the forward dots come first.
        for dot in uses.direct[:1]:
            stacks = other_axes(len(source.shape), (*dot.kept, *dot.contracting))
            reason, is_head = roles.reasons[source], roles.is_head(source)
            if is_head and takes_heads:
                reason = roles.reason_for_a_head(source)
            weights.append(Weight(*leaf, dot.contracting, stacks, reason, is_head))
        if uses.vector_axes and uses.kinds == {"gather"}:
            weights.append(Weight(*leaf, uses.vector_axes))
    return weights


def block_of(weight: Weight, spec: Spec) -> Block:
    if "dot" not in weight.uses:
        # A scale that rows shared would cost a lookup accuracy and save it nothing.
        spec = Spec(spec.dtype, (1, spec.block[1] if spec.block else None), spec.scale_dtype)
    return spec.block_for(len(weight.shape), weight.contracting, weight.stacks)


@functools.partial(jax.jit, static_argnums=1)
def _mean_row(x: jax.Array, kept: tuple[int, ...]) -> jax.Array:
    """A row that is not finite must not spoil the others."""
    return jnp.mean(jnp.where(jnp.isfinite(x), x, 0), kept, F32, keepdims=True)


def rounded_to_nearest(weight: Weight, spec: Spec, packed: bool) -> Fp8Array:
    def rounded(x: Any) -> Fp8Array:
        # A head's rows share one large vector, and a float's error grows with its size.
        offset = _mean_row(x, weight.kept) if weight.is_head else None
        block = block_of(weight, spec)
        return quantize(x, spec.dtype, block=block, scale_dtype=spec.scale_dtype, offset=offset)

    if isinstance(weight.value, jax.ShapeDtypeStruct):
        q = _abstract_like(jax.eval_shape(rounded, weight.value), weight.value)
    else:
        q = rounded(weight.value)
    return prepack(q, weight.contracting) if packed else q


def _abstract_like(q: Fp8Array, wide: jax.ShapeDtypeStruct) -> Fp8Array:
    if wide.sharding is None:
        return q
    placed = jax.tree.broadcast(shardings(q, wide.sharding), q)
    return jax.tree.map(lambda leaf, sharding: leaf.update(sharding=sharding), q, placed)


def placed_like(array: Any, like: Any) -> jax.Array:
    """On the same devices, and as free to move, so that `jit` takes it for the same argument."""
    is_committed = isinstance(like, jax.Array) and like.committed
    return laid_out(
        jax.device_put(array, like.sharding if is_committed else None), memory_order(like)
    )
