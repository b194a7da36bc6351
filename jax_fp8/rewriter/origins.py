"""What lies behind each variable, as far as that tells weights from activations and masks."""

import enum
import functools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np

from jax_fp8._src.ir.equations import has_dots, inner_equations
from jax_fp8._src.ir.graph import Body, Graph, Node, Var
from jax_fp8._src.ir.traits import ALL_DOTS
from jax_fp8.formats import is_floating, is_wide
from jax_fp8.movement import MOVEMENTS


class Origin(enum.Flag):
    """An argument or a constant has none of these."""

    PRODUCT = enum.auto()
    # A product of something computed, which a weight's two factors are not.
    DEEP_PRODUCT = enum.auto()
    # More than what models do to a weight on the way to its dot.
    COMPUTED = enum.auto()
    # Since the last product.
    TRANSPOSE = enum.auto()
    IOTA = enum.auto()
    CAUSAL_MASK = enum.auto()


_GIVEN = Origin(0)
_ACTIVATION = Origin.PRODUCT | Origin.DEEP_PRODUCT | Origin.COMPUTED
_INHERITED = Origin.PRODUCT | Origin.DEEP_PRODUCT | Origin.TRANSPOSE
# A weight may be gathered, masked, scaled, or have an adapter added.
_KEEP_WEIGHTS = frozenset(
    (
        *MOVEMENTS,
        *("all_gather", "device_put", "fp8_dequantize", "optimization_barrier", "pad"),
        *("add", "sub", "mul", "div", "neg", "select_n"),
    )
) - {"gather"}
_ORDERINGS = ("lt", "le", "gt", "ge")
# An adapter's rank is at most this fraction of each side of its weight.
_LOW_RANK = 1 / 4

Origins = dict[Var, Origin]


def find_origins(graph: Graph) -> Origins:
    found: Origins = {}
    _follow(found, graph, [_GIVEN] * len(graph.inputs))
    return found


def is_transposed(name_stack: str) -> bool:
    """Whether a step belongs to a backward pass, and is not one that remat repeats there."""
    return "transpose(" in name_stack and "rematted_computation" not in name_stack


def size_of(var: Var) -> int:
    """Symbolic sizes cannot be ordered, so each counts as one."""
    return math.prod(n for n in var.shape if isinstance(n, int))


def _union(origins: Iterable[Origin]) -> Origin:
    return functools.reduce(operator.or_, origins, _GIVEN)


def _follow(found: Origins, graph: Graph, inputs: Sequence[Origin]) -> list[Origin]:
    found |= zip(graph.inputs, inputs, strict=True)
    for var, value in graph.constants.items():
        found[var] = Origin.CAUSAL_MASK if _is_triangular(var, value) else _GIVEN
    for node in graph.nodes:
        if node.bodies:
            outputs = [(body, _through_body(found, node, body)) for body in node.bodies]
            results = (each for body, each in outputs if body.gives_results)
            found |= zip(node.outputs, map(_union, zip(*results, strict=True)), strict=True)
        elif node.name in ALL_DOTS:
            found[node.output] = _through_dot(found, node)
        elif node.name == "fp8_attention" or has_dots(inner_equations(node.eqn)):
            found |= dict.fromkeys(node.outputs, _ACTIVATION)
        else:
            found |= dict.fromkeys(node.outputs, _through_step(found, node))
    return [found[var] for var in graph.outputs]


def _through_body(found: Origins, node: Node, body: Body) -> list[Origin]:
    """A loop's carry is also what any earlier step made of it."""
    entering = [found[node.inputs[position]] for position in body.args]
    while True:
        outputs, before = _follow(found, body.graph, entering), list(entering)
        for carry, output in zip(body.carried, outputs if body.gives_results else (), strict=False):
            entering[carry] |= output
        if entering == before:
            return outputs


def _through_dot(found: Origins, dot: Node) -> Origin:
    """A gradient may be added to a weight, and so may an adapter: `a @ b` of a low rank."""
    if is_transposed(str(dot.name_stack)):
        return _GIVEN
    lhs, rhs = dot.inputs[:2]
    if dot.name != "dot_general" or Origin.COMPUTED in found[lhs] | found[rhs]:
        return _ACTIVATION
    is_adapter = max(size_of(lhs), size_of(rhs)) <= _LOW_RANK * size_of(dot.output)
    return _GIVEN if is_adapter else Origin.PRODUCT | Origin.COMPUTED


def _through_step(found: Origins, node: Node) -> Origin:
    inputs = [found[var] for var in node.inputs]
    if node.name == "iota":
        return Origin.IOTA | Origin.COMPUTED
    if node.name in _ORDERINGS and all(Origin.IOTA in each for each in inputs):
        return Origin.CAUSAL_MASK | Origin.COMPUTED

    data = [var for var in node.inputs if is_floating(var.dtype)]
    # A weight stays one when a scalar scales it, even if that is a product, as a spectral norm is.
    arrays = [var for var in data if var.shape]
    origin = _union(found[var] for var in arrays) & _INHERITED
    if node.name == "transpose":
        origin |= Origin.TRANSPOSE
    if any(Origin.CAUSAL_MASK in found[var] and _keeps_axes(node, var) for var in node.inputs):
        origin |= Origin.CAUSAL_MASK
    if not data and node.name != "gather":
        origin |= _union(inputs) & Origin.IOTA
    if Origin.PRODUCT in origin or not _keeps_a_weight(found, node, data):
        origin |= Origin.COMPUTED
    return origin


def _keeps_axes(node: Node, var: Var) -> bool:
    """What is summed over a mask, or looked up in it, no longer has a row and a column a token."""
    is_move = node.name in (*MOVEMENTS, "pad") and node.name != "gather"
    return is_move or any(size_of(var) > 1 and _fits(var, output) for output in node.outputs)


def _fits(var: Var, output: Var) -> bool:
    pairs = zip(var.shape, output.shape, strict=False)
    return len(var.shape) == len(output.shape) and all(own in (1, other) for own, other in pairs)


def _keeps_a_weight(found: Origins, node: Node, data: Sequence[Var]) -> bool:
    if node.name not in _KEEP_WEIGHTS:
        return False
    if node.name == "broadcast_in_dim" and size_of(node.inputs[0]) < size_of(node.output):
        return False
    # A bias or a norm's gain is smaller than what it is applied to, and does not count.
    largest = max(map(size_of, data), default=0)
    return any(Origin.COMPUTED not in found[var] and size_of(var) == largest for var in data)


def _is_triangular(var: Var, value: Any) -> bool:
    """Whether a constant is square, with one value on just one side of its diagonal."""
    if len(var.shape) < 2 or var.shape[-1] != var.shape[-2] or size_of(var) < 9:
        return False
    if isinstance(value, jax.core.Tracer) or not getattr(value, "is_fully_addressable", True):
        return False
    if not (is_wide(var.dtype) or getattr(var.dtype, "kind", "O") in "biuf"):
        return False
    matrix = np.asarray(value)[(0,) * (len(var.shape) - 2)]
    # The edges tell a mask from a weight, and are quick to read.
    for each in matrix, matrix.T:
        hidden = np.concatenate([each[0, 1:], each[:-1, -1]])
        if (hidden == hidden[0]).all() and each[1, 0] != hidden[0]:
            return True
    return False
