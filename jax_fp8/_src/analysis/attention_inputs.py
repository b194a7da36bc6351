"""Finds attention whose keys or values are arguments, and so look like a layer's weights.

Any other attention has activations on both sides of each dot, and needs no search.
"""

from jax_fp8._src.analysis.operands import Reading
from jax_fp8._src.analysis.token_axes import has_features
from jax_fp8._src.ir.arguments import counted_size
from jax_fp8._src.ir.graph import Node
from jax_fp8._src.ir.program import Program, nearby
from jax_fp8._src.ir.traits import ALL_DOTS, Trait, having

_EXPONENTIALS = having(Trait.EXPONENTIAL)
_MASKINGS = ("select_n", "mul", "add", "sub")
_REACH = 64


def find_attention(reading: Reading, others: set[Node]) -> set[Node]:
    """The dots on either side of a softmax, and those whose result is masked as scores are.

    `others` are known to score something else, such as experts.
    """
    found: set[Node] = set()
    for node in reading.program.nodes:
        if is_softmax(reading.program, node):
            scorers, mixers = _scorers(reading, node), _mixers(reading, node)
            if scorers and mixers and others.isdisjoint(scorers):
                found.update(scorers, mixers)
        elif node.name in _MASKINGS and _shows_tokens(reading, node):
            found.update(_scorers(reading, node))
    return found - others


def _keeps_scores(node: Node, scores: Node) -> bool:
    size = counted_size(scores.output.shape)
    return node.name not in ALL_DOTS and any(
        counted_size(var.shape) == size for var in node.outputs
    )


def _scorers(reading: Reading, scores: Node) -> list[Node]:
    behind = reading.program.upstream(
        scores.outputs, lambda node: node.inputs if _keeps_scores(node, scores) else ()
    )
    dots = (node for node in nearby(behind, _REACH) if node.name in ALL_DOTS)
    return [
        dot for dot in dots if counted_size(dot.output.shape) == counted_size(scores.output.shape)
    ]


def _mixers(reading: Reading, weights: Node) -> list[Node]:
    """A loss's softmax reaches only the dots of the backward pass."""
    program = reading.program
    after = program.downstream(weights.outputs, lambda node: _keeps_scores(node, weights))
    return [x for x in nearby(after, _REACH) if x.name in ALL_DOTS and x not in program.backward]


def is_softmax(program: Program, exponential: Node) -> bool:
    """Whether the step is an exponential that is summed."""
    if exponential.name not in _EXPONENTIALS:
        return False
    masks_or_casts = ("select_n", "mul", "convert_element_type")
    users = program.downstream(exponential.outputs, lambda x: x.name in masks_or_casts)
    return any(
        node.name == "reduce_sum" and node not in program.backward for node in nearby(users, _REACH)
    )


def _shows_tokens(reading: Reading, node: Node) -> bool:
    """Whether what was taken for a layer's features meets a mask that runs over tokens."""
    if has_features(reading.origins[node.output].axes) or node in reading.program.backward:
        return False
    inputs = (reading.origins[var] for var in node.inputs)
    return any(each.is_activation and has_features(each.axes) for each in inputs)
