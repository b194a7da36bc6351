"""Finds the activations and norms that feed dense layers, however they are spelled.

Each is a run of cheap steps that nothing else reads, and that is not linear. Two kinds of input are
known to bear rounding: a norm's, and a layer's output on its way through elementwise steps.
"""

import functools
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import jax

from jax_fp8._src.core import compat
from jax_fp8._src.core.formats import WIDE, is_one_of
from jax_fp8._src.ir.equations import inner_equations
from jax_fp8._src.ir.graph import Graph, Node, Var
from jax_fp8._src.ir.regions import Regions, inputs_of
from jax_fp8._src.ir.traits import ALL_DOTS, Trait, having

_VIEWS = having(Trait.IDLE) | {"convert_element_type", "reshape"}
_ADDS = having(Trait.ADDS)
_LINEAR = _VIEWS | _ADDS | {"broadcast_in_dim", "slice", "split", "neg", "reduce_sum"}
_CHEAP = (_LINEAR | having(Trait.EPILOGUE)) - {"scatter-add"}
_PARTS = _VIEWS | {"slice", "split"}
_EXPONENTIALS = having(Trait.EXPONENTIAL)
_ROOTS = {"sqrt", "rsqrt"}
_CALLS = ("custom_jvp_call", "jit")
# Which input of each must not be zero, for a finite derivative.
_POLES = {"div": 1, "log": 0, "sqrt": 0, "rsqrt": 0, "pow": 0, "log1p": 0}
_MOST_NODES = 64
# With shorter rows, the scales would take what the codes save.
_LEAST_FEATURES = 16


class Activation(NamedTuple):
    nodes: Sequence[Node]  # In order. The last gives its result.
    inputs: Sequence[Var]  # But for constants.
    # Those that may be kept in FP8. Each has a row of features for each token.
    rounded: Collection[Var]
    # Whether it is a norm that subtracts each row's mean, which must then stay out of the rounding.
    centres: bool


class Reader(NamedTuple):
    """A dot under a recipe, whose input at `position` is an activation after these views."""

    dot: Node
    position: int
    views: Sequence[Node]
    activation: Activation


def find_readers(graph: Graph) -> Iterator[Reader]:
    finder = _Finder(graph)
    activation_of = functools.cache(finder.activation)
    for dot in graph.nodes:
        if dot.name == "fp8_dot" and (var := _features_into(dot)) is not None:
            position, features, views = dot.inputs.index(var), var.shape[-1], list[Node]()
            while (node := finder.makers.get(var)) and _is_view(node, features):
                views.insert(0, node)
                var = node.inputs[0]
            if activation := activation_of(var):
                yield Reader(dot, position, views, activation)


def _features_into(dot: Node) -> Var | None:
    """The wide input of a dense layer, if the layer sums over its last axis."""
    op = dot.params["op"]
    if op.weight is None or op.is_derivative or op.contraction.grouped or op.contraction.batch[0]:
        return None
    side = 1 - op.weight
    x = dot.params["tree"].unflatten(dot.inputs).operands[side]
    if x.scale is not None or x.index is not None or not is_one_of(x.data.dtype, WIDE):
        return None
    sums_last = x.order[-1] in op.contraction.contracting[side]
    return x.data if sums_last and not compat.is_symbolic(x.data.shape[-1:]) else None


def _is_view(node: Node, features: int) -> bool:
    """Whether its input is the same numbers, in rows that each lie within one token's."""
    if node.name not in _VIEWS or len(node.inputs) != 1 or node.params.get("dimensions"):
        return False
    (source,) = node.inputs
    has_rows = bool(source.shape) and not compat.is_symbolic(source.shape[-1:])
    return has_rows and is_one_of(source.dtype, WIDE) and features % max(source.shape[-1], 1) == 0


def _is_cheap(node: Node) -> bool:
    if node.name in _CALLS and not node.bodies:
        return all(eqn.primitive.name in (*_CHEAP, *_CALLS) for eqn in inner_equations(node.eqn))
    if node.name == "reduce_sum":
        return tuple(node.params["axes"]) == (len(node.inputs[0].shape) - 1,)
    if node.name == "reshape":
        before, after = ([n for n in x.shape if n != 1] for x in (node.inputs[0], node.output))
        return before == after
    return node.name in _CHEAP


class _Finder:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.regions = graph, Regions(graph)
        self.makers = self.regions.makers
        self.in_sigmoids = set(map(self._exponential_in, self.makers))

    def activation(self, result: Var) -> Activation | None:
        if result not in self.makers or len(self.makers[result].outputs) != 1:
            return None
        curved: set[Var] = set()
        residual_sums = set()
        for node in self._steps_to(result):
            if not curved.isdisjoint(node.inputs) or not self._is_linear(node):
                curved.update(node.outputs)
            elif node.name in _ADDS and self._adds_two_arrays(node):
                residual_sums.add(node)
        if result not in curved:
            return None
        # Keeping a sum takes half as much as keeping its terms.
        nodes = self._steps_to(result, residual_sums)
        inputs = [var for var in inputs_of(nodes) if var not in self.graph.constants]
        rows = {var for var in inputs if var.shape[:-1] == result.shape[:-1]}
        floats = {var for var in rows if var.shape and is_one_of(var.dtype, WIDE)}
        # A statistic that was taken from an exact row would not fit the rounded one.
        if not all(map(_is_long, floats)):
            return None
        names = {node.name for node in nodes}
        if "reduce_sum" not in names:
            rounded = set(filter(self._is_layer_output, floats))
        else:
            rounded = floats if len(floats) == 1 and names & _ROOTS else set()
        return (
            Activation(nodes, inputs, rounded, {"reduce_sum", "sub"} <= names) if rounded else None
        )

    def _is_layer_output(self, var: Var) -> bool:
        """A part of one, or a sum such as LoRA's. Anything else may hold a mask's infinities."""
        ahead = [var]
        for _ in range(_MOST_NODES):
            node = self.makers.get(ahead.pop())
            if node is None or node.name not in (*_PARTS, *_ADDS, *ALL_DOTS):
                return False
            ahead += [] if node.name in ALL_DOTS else node.inputs
            if not ahead:
                return True
        return False

    def _is_linear(self, node: Node) -> bool:
        is_scaling = node.name in ("mul", "div") and any(not var.shape for var in node.inputs)
        return node.name in _LINEAR or is_scaling

    def _adds_two_arrays(self, node: Node) -> bool:
        def is_whole(var: Var) -> bool:
            is_repeated = var in self.makers and self.makers[var].name == "broadcast_in_dim"
            return var.shape == node.output.shape and not is_repeated

        return all(map(is_whole, node.inputs))

    def _steps_to(self, result: Var, left_out: Collection[Node] = ()) -> list[Node]:
        def takes(node: Node) -> bool:
            return node not in left_out and _is_cheap(node) and self._bears_rounding(node)

        return self.regions.ending(self.makers[result], takes, _MOST_NODES)

    def _bears_rounding(self, node: Node) -> bool:
        """Rounding would flip a comparison, such as dropout's, and make a tiny divisor zero.

        An exponential would magnify it, except within a sigmoid's `1 + exp(x)`.
        """
        if node.name in _EXPONENTIALS:
            return node in self.in_sigmoids
        if node.name == "integer_pow" and node.params["y"] < 0:
            return False
        if node.name in _POLES:
            x = node.inputs[_POLES[node.name]]
            return x.shape[-1:] in ((), (1,)) or self._exponential_in(x) is not None
        return all(var.dtype != bool for var in node.outputs)

    def _exponential_in(self, var: Var) -> Node | None:
        """If the variable is `1 + exp(x)`."""
        node = self.makers.get(var)
        if node is None or node.name != "add":
            return None
        for one, other in node.inputs, node.inputs[::-1]:
            is_one = one in self.graph.constants and not one.shape and self._literal(one) == 1
            if is_one and other in self.makers and self.makers[other].name in _EXPONENTIALS:
                return self.makers[other]
        return None

    def _literal(self, var: Var) -> Any:
        value = self.graph.constants[var]
        return None if isinstance(value, jax.core.Tracer) else value


def _is_long(var: Var) -> bool:
    return not compat.is_symbolic(var.shape[-1:]) and var.shape[-1] >= _LEAST_FEATURES
