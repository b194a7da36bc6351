"""Finds a model's weights by tracing it, and quantizes them."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_fp8 import recipes
from jax_fp8.array import Fp8Array, is_fp8_array
from jax_fp8.blocks import permuted
from jax_fp8.formats import is_wide
from jax_fp8.movement import MOVEMENTS, move_lineage
from jax_fp8.moves import Lineage
from jax_fp8.ops.quantization import quantize_packed
from jax_fp8.ops.sharding import shardings
from jax_fp8.primitives.contraction import DOTS, Contraction
from jax_fp8.recipes import Recipe, Spec
from jax_fp8.rewriter.graph import Body, Graph, Node, Var
from jax_fp8.rewriter.tracing import trace


@dataclass(frozen=True)
class Candidate:
    """What `quantize_params`' `where` is told about a leaf that is the operand of a dot.

    `uses` has "dot", and "gather" or "other" if the leaf is also read in those ways.
    """

    path: str
    shape: tuple[int, ...]
    uses: frozenset[str]


class _View(NamedTuple):
    """A value that is a leaf rearranged: for each of its axes, the leaf's axes in it."""

    leaf: int
    axes: Lineage
    # Computed from the leaf by a step that does not fold, so that only a lookup in it counts.
    altered: bool = False


# The leaves that a value is made of.
_Views = tuple[_View, ...]


class _DotUse(NamedTuple):
    contracting: tuple[int, ...]
    kept: frozenset[int]


def _looks_up(node: Node) -> bool:
    """Whether the node takes rows of a table, as opposed to whole matrices of a stack."""
    if node.name not in ("gather", "dynamic_slice"):
        return False
    return sum(size > 1 for size in node.params["slice_sizes"]) < 2


def _only_moves(node: Node) -> bool:
    # Trees that were stored with a reversed weight wide must still restore into what this returns.
    return node.name in MOVEMENTS and node.name != "rev"


def _entering(body: Body, views: Sequence[_Views]) -> list[_Views]:
    """The views of a body's inputs, from those of its node's."""
    entering = [views[position] for position in body.args]
    for i in body.carried:
        entering[i] = ()
    for i in body.sliced:
        entering[i] = tuple(view._replace(axes=view.axes[1:]) for view in entering[i])
    return entering


def _altered(views: _Views) -> _Views:
    return tuple(view._replace(altered=True) for view in views)


def _leaf_axes(view: _View, axes: Sequence[int]) -> frozenset[int]:
    return frozenset[int]().union(*permuted(view.axes, axes))


class _Uses:
    def __init__(self) -> None:
        self.kinds: dict[int, set[str]] = defaultdict(set)
        self.first_dot: dict[int, _DotUse] = {}

    def follow(self, graph: Graph, given: Sequence[_Views]) -> list[_Views]:
        """Notes the uses within a graph, and returns the views of its outputs."""
        known: dict[Var, _Views] = defaultdict(tuple, zip(graph.inputs, given, strict=True))
        for node in graph.nodes:
            views = [known[var] for var in node.inputs]
            if not any(views):
                continue
            if node.bodies:
                results = [self.follow(body.graph, _entering(body, views)) for body in node.bodies]
                if node.name not in ("scan", "while"):
                    for var, *each in zip(node.outputs, *results, strict=True):
                        known[var] = _altered(sum(each, ()))
            elif not self._note_dot(node, known):
                known.update(dict.fromkeys(node.outputs, self._step(node, sum(views, ()))))
        return [known[var] for var in graph.outputs]

    def _step(self, node: Node, views: _Views) -> _Views:
        """Notes a use that is not a dot, and returns the views of the node's outputs."""
        passed = []
        carries_values = node.outputs and is_wide(node.output.dtype) and not _looks_up(node)
        for view in dict.fromkeys(views):
            if carries_values and _only_moves(node):
                passed.append(view._replace(axes=move_lineage(node.eqn, view.axes)))
                continue
            self.kinds[view.leaf].add("gather" if _looks_up(node) else "other")
            # Steps with one array, such as an embedding's scaling, leave it a table.
            arrays = [var.shape for var in node.inputs if var.shape]
            if carries_values and arrays == [node.output.shape]:
                passed += _altered((view,))
        return tuple(passed)

    def _note_dot(self, node: Node, known: dict[Var, _Views]) -> bool:
        contraction, variables = None, node.inputs[:2]
        if node.name in DOTS:
            contraction = Contraction.of_equation(node.eqn)
        elif node.name == "fp8_dot":
            contraction = node.params["op"].contraction
            variables = [x.data for x in node.params["tree"].unflatten(node.inputs).operands]
        if contraction is None:
            return False
        for side, var in enumerate(variables):
            for view in known[var]:
                inner = _leaf_axes(view, contraction.contracting[side])
                kept = _leaf_axes(view, contraction.free(side, len(view.axes)))
                is_weight = inner and not view.altered
                self.kinds[view.leaf].add("dot" if is_weight else "other")
                if is_weight:
                    self.first_dot.setdefault(view.leaf, _DotUse(tuple(sorted(inner)), kept))
        return True


def _quantized(weight: Any, spec: Spec, dot: _DotUse, prepack: bool) -> Fp8Array:
    stacks = [axis for axis in range(weight.ndim) if axis not in dot.kept]
    block = spec.block_for(weight.ndim, dot.contracting, stacks)
    last = dot.contracting if prepack else ()

    def quantize(x: Any) -> Fp8Array:
        return quantize_packed(x, spec.dtype, block, None, spec.scale_dtype, last)

    if not isinstance(weight, jax.ShapeDtypeStruct):
        return quantize(weight)
    abstract = jax.eval_shape(quantize, weight)
    if weight.sharding is None:
        return abstract
    placed = jax.tree.broadcast(shardings(abstract, weight.sharding), abstract)
    return jax.tree.map(lambda leaf, sharding: leaf.update(sharding=sharding), abstract, placed)


def quantize_params(
    fn: Callable[..., Any],
    params: Any,
    /,
    *args: Any,
    recipe: Recipe | str = "rowwise",
    where: Callable[[Candidate], bool] | None = None,
    prepack: bool = True,
    **kwargs: Any,
) -> Any:
    """`params` with each weight of a dot in `fn(params, *args, **kwargs)` quantized and prepacked.

    By default a table that is also gathered from, such as a tied embedding, stays wide. `where`
    gets each candidate's `.path`, `.shape` and `.uses`, and decides instead.

    With `prepack=False` the leaves keep the weights' own axes, for code that maps or shards them.
    Abstract parameters, such as `jax.eval_shape`'s, give an abstract tree.
    """
    spec = recipes.resolve(recipe).weight
    pairs, tree = jax.tree.flatten_with_path(params, is_leaf=is_fp8_array)
    leaves = [leaf for _, leaf in pairs]
    traced = trace(fn, (params, *args), kwargs)
    views: list[_Views] = []
    for i, leaf in traced.inputs.items():
        if is_fp8_array(leaf):
            views += [(), ()]
        elif i < len(leaves) and is_wide(jnp.result_type(leaf)) and leaf.ndim >= 2:
            views.append((_View(i, tuple(frozenset([axis]) for axis in range(leaf.ndim))),))
        else:
            views.append(())
    uses = _Uses()
    uses.follow(Graph(traced.jaxpr, keeps_derivatives=False), views)

    for i, dot in uses.first_dot.items():
        path = jax.tree_util.keystr(pairs[i][0], simple=True, separator="/")
        candidate = Candidate(path, leaves[i].shape, frozenset(uses.kinds[i]))
        if where(candidate) if where else "gather" not in candidate.uses:
            leaves[i] = _quantized(leaves[i], spec, dot, prepack)
    return jax.tree.unflatten(tree, leaves)
