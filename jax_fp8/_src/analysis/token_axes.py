"""Which axes of an array run over tokens, and which over features.

A token is any entry of a batch or a sequence. Nothing in a jaxpr names an axis, so each gets the
strongest evidence that reaches it: from the layer or the lookup that made it, from a mask that
compares positions along it, or else from the convention that an input's features come last.
"""

import enum
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from jax_fp8._src.core.blocks import Shape, inserted, other_axes, permuted, removed, reshape_groups
from jax_fp8._src.ir.graph import Node
from jax_fp8._src.ir.traits import Trait, having
from jax_fp8._src.ir.windows import update_axes, update_position


class Kind(enum.IntEnum):
    """Where two meet, the greater holds."""

    # Of size 1, broadcast, or random.
    UNKNOWN = 0
    LIKELY_FEATURES = 1
    # Features merged with other axes, as by a classifier's flattening.
    FLATTENED = 2
    LIKELY_TOKENS = 3
    FEATURES = 4
    TOKENS = 5


Axes = tuple[Kind, ...]
_FEATURES = frozenset((Kind.LIKELY_FEATURES, Kind.FLATTENED, Kind.FEATURES))


def has_features(kinds: Iterable[Kind]) -> bool:
    return not _FEATURES.isdisjoint(kinds)


def of_shape(shape: Shape, kinds: Iterable[Kind]) -> Axes:
    return tuple(Kind.UNKNOWN if n == 1 else kind for n, kind in zip(shape, kinds, strict=True))


def unknown(shape: Shape) -> Axes:
    return (Kind.UNKNOWN,) * len(shape)


def features_along(shape: Shape, axis: int, *, is_certain: bool = False) -> Axes:
    features = Kind.FEATURES if is_certain else Kind.LIKELY_FEATURES
    tokens = Kind.TOKENS if is_certain else Kind.LIKELY_TOKENS
    return of_shape(shape, (features if i == axis else tokens for i in range(len(shape))))


def by_convention(shape: Shape) -> Axes:
    return features_along(shape, len(shape) - 1)


def beside_features(axes: Axes) -> Axes:
    """Once the features are known to lie elsewhere, an axis that might have held them does not."""
    guesses = Kind.LIKELY_FEATURES, Kind.FLATTENED
    return tuple(Kind.LIKELY_TOKENS if kind in guesses else kind for kind in axes)


def joined(all_axes: Sequence[Axes]) -> Axes:
    first = all_axes[0]
    return first if all_axes.count(first) == len(all_axes) else tuple(map(max, *all_axes))


def after_step(node: Node, inputs: Sequence[Axes], shape: Shape) -> Axes:
    """For the node's output of this shape, if the node is not a product."""
    if not shape:
        return ()
    if rule := _RULES.get(node.name):
        return of_shape(shape, rule(node, inputs))
    alike = [axes for axes in inputs if len(axes) == len(shape)]
    if not alike:
        return by_convention(shape)
    axes = joined(alike)
    # An outer product, such as `x[..., None] * frequencies`, gives each entry features of its own.
    if _count_features(axes) > max(map(_count_features, alike)) > 0 and axes[-1] in _FEATURES:
        return (*beside_features(axes[:-1]), axes[-1])
    return axes


def _count_features(axes: Axes) -> int:
    return sum(kind in _FEATURES for kind in axes)


def _reshape(node: Node, inputs: Sequence[Axes]) -> Sequence[Kind]:
    old, axes = node.inputs[0].shape, inputs[0]
    if node.name == "reshape" and (order := node.params["dimensions"]) is not None:
        old, axes = permuted(old, order), permuted(axes, order)
    new = list(unknown(node.output.shape))
    for sources, targets in reshape_groups(old, node.output.shape):
        kinds = [axes[i] for i in sources if axes[i]] or [Kind.UNKNOWN]
        is_pure = Kind.FLATTENED not in kinds and len({kind in _FEATURES for kind in kinds}) == 1
        for target in targets:
            new[target] = max(kinds) if is_pure else Kind.TOKENS
        # Of a mixture that is cut up again, only the last part may be said to hold features.
        ends_in_features = kinds[-1] in _FEATURES and kinds[-1] is not Kind.FLATTENED
        if not is_pure and (len(targets) == 1 or ends_in_features):
            new[targets[-1]] = Kind.FLATTENED
    return new


def _broadcast(node: Node, inputs: Sequence[Axes]) -> Sequence[Kind]:
    known = dict(zip(node.params["broadcast_dimensions"], inputs[0], strict=True))
    return [known.get(axis, Kind.UNKNOWN) for axis in range(len(node.output.shape))]


def _iota(node: Node, inputs: Sequence[Axes]) -> Sequence[Kind]:
    """It may count either. The weakest evidence marks the axis for a comparison to come."""
    rank, counted = len(node.output.shape), node.params["dimension"]
    return [Kind.LIKELY_FEATURES if axis == counted else Kind.UNKNOWN for axis in range(rank)]


def _gather(node: Node, inputs: Sequence[Axes]) -> Sequence[Kind]:
    """An axis of the indices stands for the axes that they index."""
    axes, numbers, rank = inputs[0], node.params["dimension_numbers"], len(node.output.shape)
    windows = other_axes(len(axes), (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims))
    known = dict(zip(numbers.offset_dims, permuted(axes, windows), strict=True))
    counted = other_axes(rank, numbers.offset_dims)
    batch = permuted(counted, numbers.start_indices_batching_dims)
    known |= zip(batch, permuted(axes, numbers.operand_batching_dims), strict=True)
    indexed = max(permuted(axes, numbers.start_index_map), default=Kind.UNKNOWN)
    return [known.get(axis, indexed) for axis in range(rank)]


def _update(node: Node, inputs: Sequence[Axes]) -> Sequence[Kind]:
    update, places = inputs[update_position(node)], update_axes(node)
    return [max(x, update[places[i]]) if i in places else x for i, x in enumerate(inputs[0])]


def _reduce(node: Node, inputs: Sequence[Axes]) -> Sequence[Kind]:
    return permuted(inputs[0], other_axes(len(inputs[0]), node.params["axes"]))


def _all_gather(node: Node, inputs: Sequence[Axes]) -> Sequence[Kind]:
    axis = node.params["all_gather_dimension"]
    return inputs[0] if node.params["tiled"] else inserted(inputs[0], axis, Kind.UNKNOWN)


_RULES: dict[str, Callable[[Node, Sequence[Axes]], Sequence[Any]]] = {
    **dict.fromkeys(("reshape", "squeeze"), _reshape),
    **dict.fromkeys(having(Trait.REDUCES), _reduce),
    **dict.fromkeys(having(Trait.UPDATES), _update),
    "transpose": lambda node, inputs: permuted(inputs[0], node.params["permutation"]),
    "stack": lambda node, inputs: inserted(joined(inputs), node.params["axis"], Kind.UNKNOWN),
    "unstack": lambda node, inputs: removed(inputs[0], node.params["axis"]),
    "random_bits": lambda node, inputs: unknown(node.output.shape),
    "broadcast_in_dim": _broadcast,
    "iota": _iota,
    "gather": _gather,
    "all_gather": _all_gather,
}
