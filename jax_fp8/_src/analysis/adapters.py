"""Finds low-rank adapters. They are too small for FP8 to save anything, and they are trained."""

from collections.abc import Iterable

from jax_fp8._src.analysis.operands import Reading
from jax_fp8._src.ir.graph import Node, Var
from jax_fp8._src.ir.program import floating, nearby
from jax_fp8._src.ir.traits import CONVOLUTION, MOVES, Trait, having
from jax_fp8._src.primitives.contraction import LHS, RHS

# Moves, an adapter's scale, and dropout.
_LINEAR = MOVES | having(Trait.SCALES)
_SUMS = having(Trait.ADDS)
_AFFINE = _LINEAR | _SUMS
_REACH = 32


def find_adapters(reading: Reading) -> set[Node]:
    """`a @ b`, and both dots of `x @ a @ b` where that is added to another product of `x`."""
    adapters = set()
    for up, each in reading.dots.items():
        factors = each.factors
        if each.choice.has_no_data:
            if _is_low_rank(factors.width(LHS), factors.depth(), factors.width(RHS)):
                adapters.add(up)
        elif each.is_layer and (down := _first_factor(reading, up)):
            first = reading.dots[down]
            # One dot may serve several adapters, or hold one for each head.
            rank = min(first.factors.width(first.side), factors.depth())
            is_low_rank = _is_low_rank(first.factors.depth(), rank, factors.width(each.side))
            if is_low_rank and _has_base(reading, down, up):
                adapters |= {down, up}
    return adapters


def _is_low_rank(rows: int, rank: int, columns: int) -> bool:
    return rank < min(rows, columns) and 2 * rank <= max(rows, columns)


def _input_of(reading: Reading, product: Node) -> Var | None:
    if product.name == CONVOLUTION:
        return product.inputs[LHS]
    each = reading.dots.get(product)
    return each.factors.operands[1 - each.side] if each and each.is_layer else None


def _before(reading: Reading, var: Var | None, steps: frozenset[str]) -> Node | Var | None:
    """What makes the variable, behind such steps as have one input that is data.

    A step with two, such as SwiGLU's gate or a residual's sum, makes something new.
    """
    if var is None:
        return None

    def data(node: Node) -> list[Var]:
        inputs = floating(node.inputs) if node.name in steps else []
        found = [x for x in inputs if x.shape and reading.evidence.is_data(reading.origins[x])]
        return found if len(found) == 1 else []

    behind = nearby(reading.program.upstream([var], data), _REACH)
    if not behind:
        return var
    return next(iter(data(behind[-1])), behind[-1])


def _first_factor(reading: Reading, up: Node) -> Node | None:
    """The layer whose result is the dot's input, if that is only scaled or shifted on the way."""
    down = _before(reading, _input_of(reading, up), _AFFINE)
    is_layer = isinstance(down, Node) and down in reading.dots and reading.dots[down].is_layer
    return down if isinstance(down, Node) and is_layer else None


def _has_base(reading: Reading, down: Node, up: Node) -> bool:
    """Without one, the pair is a factorized layer. A residual's products have other inputs."""
    program = reading.program

    def follows(node: Node) -> Iterable[Var]:
        return floating(node.inputs) if node.name in _AFFINE else ()

    after = nearby(program.downstream(up.outputs, lambda node: node.name in _AFFINE), _REACH)
    terms = [var for node in after if node.name in _SUMS for var in node.inputs]
    shared = _before(reading, _input_of(reading, down), _LINEAR)
    return any(
        node is not down and _before(reading, _input_of(reading, node), _LINEAR) is shared
        for node in nearby(program.upstream(terms, follows))
    )
