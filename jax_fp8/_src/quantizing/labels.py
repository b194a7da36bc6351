"""Labels that say which of a weight's rows and columns an array's elements are.

On its way to a product a weight may be sliced, transposed, joined, scanned over or picked by an
index. Its labels take the same steps, as the scales of FP8 data would.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jax_fp8._src.core import compat, moves, primitive_moves
from jax_fp8._src.core.blocks import Blocks, Shape, inverse, other_axes, permuted
from jax_fp8._src.core.formats import E4M3FN
from jax_fp8._src.core.operand import Operand
from jax_fp8._src.ir.graph import Node, Var
from jax_fp8._src.quantizing.weights import Weight
from jax_fp8._src.rewrite import collectives

# The label of what is no part of the weight. A gather fills scales with it.
_ELSEWHERE = 1
_FIRST_LABEL = 2


class WeightLabels(NamedTuple):
    """Operands of which only the scales are used."""

    rows: Operand
    columns: Operand


# The weights that a value is made of.
Made = dict[Weight, WeightLabels]


def _holding(labels: Blocks) -> Operand:
    return Operand.of(jnp.zeros(labels.shape, E4M3FN)).with_scales(labels)


def _labelled(labels: Array, shape: Shape) -> Operand:
    return _holding(Blocks.broadcast(labels, shape))


def labels_of(weight: Weight) -> WeightLabels:
    def numbered(axes: Sequence[int]) -> Operand:
        grid = [size if axis in axes else 1 for axis, size in enumerate(weight.shape)]
        number = jnp.zeros(grid, jnp.int32)
        for axis in axes:
            number = number * grid[axis] + lax.broadcasted_iota(jnp.int32, grid, axis)
        return _labelled(number + _FIRST_LABEL, weight.shape)

    return WeightLabels(numbered(weight.contracting), numbered((*weight.stacks, *weight.kept)))


def after_step(node: Node, made: Sequence[Made], indices: Sequence[Any]) -> list[Made]:
    """What the outputs of a step that only moves elements are made of."""
    count, outputs = primitive_moves.data_count(node.eqn), [Made() for _ in node.outputs]
    for weight in dict.fromkeys(weight for each in made[:count] for weight in each):
        parts = [
            each.get(weight) or WeightLabels(*[_labelled(jnp.int32(_ELSEWHERE), var.shape)] * 2)
            for each, var in zip(made[:count], node.inputs, strict=False)
        ]
        try:
            rows, columns = (
                primitive_moves.move_elements(node.eqn, data, indices)
                for data in zip(*parts, strict=True)
            )
        except moves.NeedsWidening:
            continue
        for output, *labels in zip(outputs, rows, columns, strict=True):
            output[weight] = WeightLabels(*labels)
    return outputs


def _sliced(made: Made, *route: moves.Move) -> Made:
    def moved(x: Operand) -> Operand:
        return functools.reduce(lambda x, move: move.operand(x), route, x)

    return {weight: WeightLabels(*map(moved, labels)) for weight, labels in made.items()}


def of_layer(made: Made, stack: Var, index: Array) -> Made:
    starts = [index, *(jnp.int32(0) for _ in stack.shape[1:])]
    return _sliced(made, moves.DynamicSlice(starts, (1, *stack.shape[1:])), moves.DropAxis(0))


def of_shard(made: Made, local: Var, spec: Any) -> Made:
    starts = [
        lax.axis_index(axes) * size if axes else jnp.int32(0)
        for axes, size in zip(compat.padded_spec(spec, len(local.shape)), local.shape, strict=True)
    ]
    return _sliced(made, moves.DynamicSlice(starts, local.shape))


def gathered(node: Node, made: Made) -> Made:
    """After a tiled `all_gather`."""

    def whole(x: Operand) -> Operand:
        return collectives.all_gather(node.eqn, x)

    return {weight: WeightLabels(*map(whole, labels)) for weight, labels in made.items()}


def grid_of(labels: Operand) -> Array:
    grid = labels.scales_or_ones().values
    return compat.placed_as(grid, (None,) * grid.ndim)


def with_grid(labels: Operand, grid: Array) -> Operand:
    block = permuted(labels.block, inverse(labels.order))
    return _holding(Blocks(grid, block, labels.shape))


def merged(x: Array, groups: Sequence[Sequence[int]]) -> Array:
    """With an axis for each group of its axes."""
    x = compat.placed_as(x, (None,) * x.ndim)
    shape = [functools.reduce(lambda n, axis: n * x.shape[axis], axes, 1) for axes in groups]
    return x.transpose([axis for axes in groups for axis in axes]).reshape(shape)


def numbers(labels: Operand, batch: Sequence[int], axes: Sequence[int]) -> Array:
    """For each batch, the number of the row or column at each place along these axes."""
    kept = (*batch, *axes)
    grid = labels.scales_or_ones().dense_along(kept).values
    # Where the weight was joined to something else, the labels of that are the lowest.
    grid = grid.max(other_axes(grid.ndim, kept), keepdims=True, initial=_ELSEWHERE)
    grid = jnp.broadcast_to(grid, [labels.shape[i] if i in kept else 1 for i in range(grid.ndim)])
    return merged(grid, (batch, (*axes, *other_axes(grid.ndim, kept)))) - _FIRST_LABEL
