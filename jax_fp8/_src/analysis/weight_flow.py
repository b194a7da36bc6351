"""What is known of where a variable comes from, and how a step that is no product changes that."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax.numpy as jnp

from jax_fp8._src.analysis import token_axes
from jax_fp8._src.analysis.token_axes import Axes, Kind
from jax_fp8._src.core.blocks import Shape, permuted
from jax_fp8._src.core.formats import BOOL, is_floating, is_fp8, is_wide
from jax_fp8._src.core.moves import Lineage
from jax_fp8._src.core.primitive_moves import MOVEMENTS, move_lineage
from jax_fp8._src.ir.arguments import Source, counted_size
from jax_fp8._src.ir.graph import Node, Var
from jax_fp8._src.ir.traits import FOLDS, MOVES, Trait, having

_ORDERINGS, _UPDATES = having(Trait.ORDERS), having(Trait.UPDATES)
# Of the arrays that a value is computed from. A long sum must not make each step cost more.
_MAX_ALTERED = 8


class View(NamedTuple):
    """One of the function's arrays within a value."""

    source: Source
    # For each of the value's axes, the array's axes in it.
    axes: Lineage
    # The first step that computed with it, and the first that could not take it as FP8.
    altered_by: Node | None = None
    widened_by: Node | None = None

    @classmethod
    def of(cls, source: Source) -> "View":
        return cls(source, tuple(frozenset([axis]) for axis in range(len(source.shape))))

    def source_axes(self, axes: Sequence[int]) -> tuple[int, ...]:
        return tuple(sorted(frozenset[int]().union(*permuted(self.axes, axes))))

    def altered(self, node: Node, rank: int) -> "View":
        axes = self.axes if len(self.axes) == rank else (frozenset[int](),) * rank
        return View(self.source, axes, self.altered_by or node, self.widened_by or node)

    def widened(self, node: Node) -> "View":
        return self._replace(widened_by=self.widened_by or node)


class Origin(NamedTuple):
    """A value with no views that is no activation is made of constants, indices and noise."""

    axes: Axes
    views: tuple[View, ...] = ()
    # It comes from a product with the function's data, or from a lookup.
    is_activation: bool = False
    # It is one where an index matches and zero elsewhere, as `one_hot` makes it.
    is_indicator: bool = False
    # The shape and the axes that it had before it was flattened, for a reshape back to them.
    unflattened: tuple[Shape, Axes] | None = None

    @property
    def is_constant(self) -> bool:
        return not self.views and not self.is_activation


def of_source(source: Source) -> Origin:
    if source.dtype == BOOL and len(source.shape) > 1:
        return Origin(token_axes.of_shape(source.shape, [Kind.LIKELY_TOKENS] * len(source.shape)))
    is_number = jnp.issubdtype(source.dtype, jnp.number) and source.shape
    return Origin(token_axes.by_convention(source.shape), (View.of(source),) if is_number else ())


def altered(node: Node, origins: Iterable[Origin], rank: int) -> tuple[View, ...]:
    views: dict[Source, View] = {}
    for origin in origins:
        for view in origin.views[:_MAX_ALTERED]:
            if view.source not in views and len(views) < _MAX_ALTERED:
                views[view.source] = view.altered(node, rank)
    return tuple(views.values())


def after_step(node: Node, inputs: Sequence[Origin], output: Var) -> Origin:
    axes = token_axes.after_step(node, [each.axes for each in inputs], output.shape)
    if node.name in MOVES:
        return _after_move(node, inputs, output, axes)

    # A weight stays one when a scalar scales it, even one that comes from the data.
    arrays = [(var, each) for var, each in zip(node.inputs, inputs, strict=True) if var.shape]
    is_activation = any(each.is_activation for _, each in arrays)
    is_indicator, views = _is_indicator(node, arrays), tuple[View, ...]()
    if output.dtype == BOOL:
        axes = _after_comparison(node, axes)
    elif not is_activation:
        # A bias or a gain is smaller than what it is applied to, and does not count.
        sized = [(counted_size(var.shape), each) for var, each in arrays if each.views]
        largest = max((size for size, _ in sized), default=0)
        views = altered(node, (each for size, each in sized if size == largest), len(axes))
        views = _with_codes_scaled(node, arrays) or views
    same = (each.unflattened for var, each in arrays if var.shape == output.shape)
    return Origin(axes, views, is_activation, is_indicator, next(filter(None, same), None))


def _after_move(node: Node, inputs: Sequence[Origin], output: Var, axes: Axes) -> Origin:
    data = inputs if node.name in ("concatenate", "stack") else inputs[:1]
    first, before = data[0], node.inputs[0].shape
    unflattened = first.unflattened if output.shape == before else None
    if node.name == "reshape" and output.shape != before:
        if first.unflattened and first.unflattened[0] == output.shape:
            axes = first.unflattened[1]
        elif Kind.FLATTENED in axes or not token_axes.has_features(axes):
            unflattened = first.unflattened or (before, first.axes)
    is_activation = any(each.is_activation for each in data)
    views = () if is_activation else (_moved(node, x, output) for each in data for x in each.views)
    is_indicator = all(each.is_indicator for each in data)
    return Origin(axes, tuple(dict.fromkeys(views)), is_activation, is_indicator, unflattened)


def _moved(node: Node, view: View, output: Var) -> View:
    if node.name in MOVEMENTS:
        view = view._replace(axes=move_lineage(node.eqn, view.axes))
    elif len(view.axes) != len(output.shape):
        return view.altered(node, len(output.shape))
    if not is_floating(output.dtype):
        return view.altered(node, len(output.shape))
    stays_fp8 = node.name in FOLDS and node.name != "pad" and is_wide(output.dtype)
    return view if stays_fp8 else view.widened(node)


def _with_codes_scaled(node: Node, arrays: Sequence[tuple[Var, Origin]]) -> tuple[View, ...]:
    """FP8 codes times their scale are a weight that was dequantized by hand."""
    if node.name in ("mul", "div"):
        for var, each in arrays:
            if var.shape == node.output.shape and any(is_fp8(x.source.dtype) for x in each.views):
                return each.views
    return ()


def _compares_integers(node: Node) -> bool:
    is_comparison = node.name == "eq" or node.name in _ORDERINGS
    return is_comparison and jnp.issubdtype(node.inputs[0].dtype, jnp.integer)


def _after_comparison(node: Node, axes: Axes) -> Axes:
    """Integers that are compared along several axes at once are positions, or indices."""
    if sum(map(bool, axes)) < 2 or not _compares_integers(node):
        return axes
    least = Kind.TOKENS if node.name in _ORDERINGS else Kind.LIKELY_TOKENS
    return tuple(max(kind, least) if kind else kind for kind in axes)


def _is_indicator(node: Node, arrays: Sequence[tuple[Var, Origin]]) -> bool:
    if node.name == "eq":
        return _compares_integers(node)
    if node.name not in _UPDATES and not any(each.is_indicator for _, each in arrays):
        return False
    return all(each.is_indicator or each.is_constant for x, each in arrays if is_floating(x.dtype))
