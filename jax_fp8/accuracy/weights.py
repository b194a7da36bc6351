"""Finds a model's weights by tracing it, and rounds each to its nearest FP8 values."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax

from jax_fp8._src.ir.graph import Graph
from jax_fp8._src.ir.tracing import Traced
from jax_fp8.array import Fp8Array, is_fp8_array
from jax_fp8.blocks import Shape, other_axes
from jax_fp8.formats import is_wide
from jax_fp8.ops.quantization import quantize_packed
from jax_fp8.ops.sharding import shardings
from jax_fp8.recipes import Spec
from jax_fp8.rewriter import selection
from jax_fp8.rewriter.dataflow import Dataflow
from jax_fp8.rewriter.weight_uses import Uses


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
    # Whether it scores the tokens of a table, which may be itself.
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


def find_weights(traced: Traced, paths: Sequence[str], version: int) -> list[Weight]:
    """`paths` are those of the parameters, which are the traced function's first argument."""
    graph = Graph(traced.jaxpr, keeps_derivatives=False)
    positions = {
        var: i
        for i, var in traced.variables(graph).items()
        if i < len(paths) and is_wide(var.dtype) and len(var.shape) >= 2
    }
    uses = Uses(graph, list(positions))
    reasons, weights = selection.kept_wide(Dataflow(graph), uses, version), []
    vocabularies = {table.shape[0] for table in uses.vector_axes}
    for var in (*uses.dots, *selection.lookup_tables(uses)):
        i = positions[var]
        leaf = i, paths[i], traced.inputs[i], frozenset(uses.kinds[var])
        if var in uses.dots:
            dot = uses.dots[var][0]
            stacks = other_axes(len(var.shape), (*dot.kept, *dot.contracting))
            width = dot.factors.width(dot.side)
            is_head = var in uses.vector_axes or (
                width in vocabularies and width > dot.factors.depth()
            )
            weights.append(Weight(*leaf, dot.contracting, stacks, reasons.get(var, ""), is_head))
        else:
            weights.append(Weight(*leaf, uses.vector_axes[var]))
    return weights


def rounded_to_nearest(weight: Weight, spec: Spec, prepack: bool) -> Fp8Array:
    if "dot" not in weight.uses:
        # A scale that rows shared would cost a lookup accuracy and save it nothing.
        spec = Spec(spec.dtype, (1, spec.block[1] if spec.block else None), spec.scale_dtype)
    block = spec.block_for(len(weight.shape), weight.contracting, weight.stacks)
    last = weight.contracting if prepack else ()

    def quantize(x: Any) -> Fp8Array:
        return quantize_packed(x, spec.dtype, block, None, spec.scale_dtype, last)

    if not isinstance(weight.value, jax.ShapeDtypeStruct):
        return quantize(weight.value)
    abstract = jax.eval_shape(quantize, weight.value)
    if weight.value.sharding is None:
        return abstract
    placed = jax.tree.broadcast(shardings(abstract, weight.value.sharding), abstract)
    return jax.tree.map(lambda leaf, sharding: leaf.update(sharding=sharding), abstract, placed)


def placed_like(array: Any, like: Any) -> jax.Array:
    """On the same devices, and as free to move, so that `jit` takes it for the same argument."""
    is_committed = isinstance(like, jax.Array) and like.committed
    return jax.device_put(array, like.sharding if is_committed else None)
