"""Finds the dots that score a vocabulary.

A head's rows share one large vector, and a float's error grows with its size. So rounding a head
can cost a hundred times what all of the layers do, whether or not it is tied to its table.
"""

from collections.abc import Iterable, Mapping

from jax_fp8._src.analysis.operands import Reading
from jax_fp8._src.analysis.token_axes import has_features
from jax_fp8._src.analysis.uses import Uses
from jax_fp8._src.core.blocks import other_axes, permuted
from jax_fp8._src.ir.arguments import Source, counted_size
from jax_fp8._src.ir.graph import Node, Var
from jax_fp8._src.ir.program import floating, nearby
from jax_fp8._src.ir.traits import ALL_DOTS, CONVOLUTION, MOVES, Trait, having

# Fewer rows are a table of segments or of types. Any language model has at least the larger count.
_SMALLEST_VOCABULARY, _LARGE_VOCABULARY = 8, 1 << 14
# Outputs for each input. A last layer that makes queries, keys and values has fewer.
_WIDENING = 4
_SUMS, _SCORING = having(Trait.ADDS), having(Trait.EXPONENTIAL | Trait.CHOOSES)
_AFFINE = MOVES | having(Trait.SCALES | Trait.ADDS)


def find_heads(reading: Reading, uses: Mapping[Source, Uses]) -> set[Node]:
    tables = {source: each.vector_axes for source, each in uses.items() if each.vector_axes}
    vocabularies, vectors = set(), set()
    for table, axes in tables.items():
        rows = permuted(table.shape, other_axes(len(table.shape), axes))
        vocabularies |= {n for n in rows if counted_size([n]) >= _SMALLEST_VOCABULARY}
        vectors.add(counted_size(permuted(table.shape, axes)))

    layers = {
        node: each
        for node, each in reading.dots.items()
        if each.is_layer and not each.is_lookup and node not in reading.program.backward
    }
    heads = {node for node, x in layers.items() if any(v.source in tables for v in x.weights)}
    hidden = _feeding(reading, layers.keys() - heads)
    for node, each in layers.items():
        factors, side = each.factors, each.side
        width, free = factors.width(side), factors.free(side)
        # The vocabulary may be cut into chunks, or lie beside an axis of several heads.
        sizes = {v.source.shape[axis] for v in each.weights for axis in v.source_axes(free)}
        has_table = not vocabularies.isdisjoint({width, *sizes})
        is_large = width >= _LARGE_VOCABULARY and width > factors.depth()
        if node in hidden:
            is_head = has_table and is_large and _is_scored(reading, node)
        elif has_table:
            # A table of positions may be square, and then the last layer is as wide as it is long.
            is_head = width not in vectors or not _joins_a_residual(reading, node)
        else:
            is_deep = each.origins[1 - side].is_activation
            # A head may be padded, or score another language than the table's.
            is_wide = is_large or (bool(vocabularies) and width >= _WIDENING * factors.depth())
            is_head = is_wide and (is_deep or _is_scored(reading, node))
        if is_head:
            heads.add(node)
    return heads


def _feeding(reading: Reading, layers: set[Node]) -> set[Node]:
    """The steps whose values reach one of these layers. A token that was chosen is no value."""
    program = reading.program
    inputs = [reading.dots[node].factors.operands[1 - reading.dots[node].side] for node in layers]
    inputs += [node.inputs[0] for node in program.nodes if node.name == CONVOLUTION]

    def follows(node: Node) -> Iterable[Var]:
        return () if node in program.backward else floating(node.inputs)

    return set(program.upstream(inputs, follows))


def _is_scored(reading: Reading, dot: Node) -> bool:
    """Whether its result goes to a softmax or to a choice."""
    steps = reading.program.downstream(dot.outputs, lambda node: node.name not in ALL_DOTS)
    return any(node.name in _SCORING for node in nearby(steps, 16))


def _joins_a_residual(reading: Reading, dot: Node) -> bool:
    steps = reading.program.downstream(dot.outputs, lambda node: node.name in _AFFINE)
    return any(
        node.name in _SUMS
        and all(
            reading.origins[x].is_activation and x.shape == node.output.shape for x in node.inputs
        )
        for node in nearby(steps, 16)
    )


def logits_axis(reading: Reading, heads: set[Node], output: Var) -> int | None:
    """The vocabulary's axis, if the output is a head's scores, at most shifted or capped."""

    def follows(node: Node) -> Iterable[Var]:
        keeps_scores = node.name in _AFFINE or node.name in ("tanh", "clamp", "min", "max")
        is_sum = node.name in _SUMS
        inputs = floating(node.inputs) if keeps_scores else ()
        return [var for var in inputs if not is_sum or var.shape == node.output.shape]

    behind = nearby(reading.program.upstream(floating([output]), follows))
    kinds = reading.origins[output].axes
    features = [axis for axis, kind in enumerate(kinds) if has_features([kind])]
    return features[-1] if features and not heads.isdisjoint(behind) else None
