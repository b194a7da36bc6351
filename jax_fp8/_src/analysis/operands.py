"""Follows a function's arrays to its products and lookups, and reads each dot's operands."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jax_fp8._src.analysis import token_axes, weight_flow
from jax_fp8._src.analysis.factors import (
    Factors,
    factors_of,
    long_window_axes,
    looks_up,
    stored_axes,
)
from jax_fp8._src.analysis.sides import Choice, Evidence, contracts_last_axis, sources_of
from jax_fp8._src.analysis.token_axes import Axes, Kind, has_features
from jax_fp8._src.analysis.weight_flow import Origin, View
from jax_fp8._src.core.blocks import permuted
from jax_fp8._src.core.formats import is_floating, is_fp8
from jax_fp8._src.ir.equations import has_dots, inner_equations
from jax_fp8._src.ir.graph import Body, Node, Var
from jax_fp8._src.ir.program import Program
from jax_fp8._src.ir.propagate import Transfer, propagate
from jax_fp8._src.ir.traits import CONVOLUTION, MOVES, PRODUCTS
from jax_fp8._src.primitives.contraction import LHS, RHS


class Operands(NamedTuple):
    """One dot's."""

    factors: Factors
    origins: Sequence[Origin]
    choice: Choice

    @property
    def side(self) -> int:
        """The weight's, or else the one that is quantized as a weight would be."""
        return RHS if self.choice.weight is None else self.choice.weight

    @property
    def weights(self) -> tuple[View, ...]:
        return () if self.choice.weight is None else self.origins[self.side].views

    @property
    def is_layer(self) -> bool:
        """Whether it multiplies data by something else."""
        return self.choice.weight is not None and not self.choice.has_no_data

    @property
    def is_lookup(self) -> bool:
        return self.is_layer and bool(self.weights) and self.origins[1 - self.side].is_indicator

    @property
    def has_token_columns(self) -> bool:
        """Whether it is the `w @ x` of a model whose input has a column for each token.

        A matrix that mixes the tokens of such an input would be square, or would be masked.
        """
        data, factors = self.origins[1 - self.side], self.factors
        summed = permuted(data.axes, factors.contracted(1 - self.side))
        is_guess = summed in ((Kind.LIKELY_TOKENS,), (Kind.UNKNOWN,))
        is_input = len(data.axes) == 2 and is_guess and bool(data.views)
        is_stored = all(x.altered_by is None and not x.source.is_constant for x in self.weights)
        resizes = factors.width(self.side) != factors.depth()
        return is_input and self.choice.is_certain and bool(self.weights) and is_stored and resizes

    def sums_tokens(self) -> bool:
        """Whether it does, or cannot be shown not to."""
        if not self.is_layer:
            return not self.choice.has_no_data
        if self.is_lookup:
            # A one-hot matrix may as well send each token to its place.
            return not self.choice.is_certain
        weight, data = self.origins[self.side], self.origins[1 - self.side]
        is_computed = not weight.views or any(view.altered_by for view in weight.views)
        matrix = (*self.factors.contracted(self.side), *self.factors.free(self.side))
        contracted = self.factors.contracted(1 - self.side)
        summed = permuted(data.axes, contracted)
        # Such a matrix may be a mask's work, and what was flattened may hold a whole sequence.
        if is_computed and (
            Kind.TOKENS in permuted(weight.axes, matrix) or Kind.FLATTENED in summed
        ):
            return True
        if has_features(summed) or self.has_token_columns:
            return False
        if any(summed):
            return True
        # Nothing is known of the axis. Inputs that are stacked along their last are features.
        is_stacked_input = not data.is_activation and len(data.axes) - 1 in contracted
        return not (is_stacked_input or data.is_constant or self.factors.depth() == 1)


@dataclass
class Reading:
    """What one pass over a program finds."""

    program: Program
    evidence: Evidence
    origins: dict[Var, Origin] = field(default_factory=dict)
    dots: dict[Node, Operands] = field(default_factory=dict)


def read_operands(program: Program) -> Reading:
    """A second pass is made if later dots show that an earlier one was misread."""
    evidence = Evidence(list(program.sources.values()))
    first = _Pass(Reading(program, evidence)).run()
    layers = [x for node, x in first.dots.items() if x.is_layer and node not in program.backward]
    for each in layers:
        if each.origins[1 - each.side].is_activation:
            held = (x.source for x in each.weights if x.source.is_held or x.source.is_constant)
            evidence.containers.update(x.argument for x in held if x not in evidence.data)

    # What was taken for data may be a misread weight. It stays data if it was read both ways, or
    # if a parameter multiplies it.
    shown = {view.source for each in layers for view in each.weights}
    for each in layers:
        if any(evidence.is_parameter(view.source) for view in each.weights):
            shown.update(sources_of(each.origins[1 - each.side]))
    data = {x for x in evidence.data & shown if not evidence.is_parameter(x)}
    evidence.data = set(data)
    if all(
        _choose(first, node, x.factors, x.origins) == x.choice for node, x in first.dots.items()
    ):
        return first
    evidence.data = data
    return _Pass(Reading(program, evidence)).run()


def _choose(reading: Reading, node: Node, factors: Factors, given: Sequence[Origin]) -> Choice:
    """What a layer takes as its input is data from then on."""
    evidence = reading.evidence
    choice = evidence.choose(factors, given)
    if node not in reading.program.backward and not choice.has_no_data:
        inputs = (
            x for side in (LHS, RHS) if side != choice.weight for x in sources_of(given[side])
        )
        evidence.data.update(x for x in inputs if not evidence.is_parameter(x))
    return choice


class _Pass(Transfer[Origin]):
    reads_definitions = True

    def __init__(self, reading: Reading) -> None:
        self._reading, self._program = reading, reading.program

    def run(self) -> Reading:
        graph = self._program.graph
        inputs = [self.constant(var, None) for var in graph.inputs]
        self._reading.origins = propagate(graph, self, inputs)
        return self._reading

    def constant(self, var: Var, value: Any) -> Origin:
        source = self._program.sources.get(var)
        if source is None:
            return Origin(token_axes.by_convention(var.shape))
        # An Fp8Array's data may lie in another order, and gets its axes as it is dequantized.
        return weight_flow.of_source(source)

    def step(self, node: Node, inputs: Sequence[Origin]) -> Sequence[Origin]:
        if node.name in PRODUCTS:
            results = self._product(node, inputs)
        elif node.name in ("optimization_barrier", "device_put"):
            is_barrier = node.name == "optimization_barrier"
            return inputs if is_barrier else [_widened(node, each) for each in inputs]
        elif node.name in ("fp8_quantize", "fp8_prequantize", "fp8_dequantize"):
            return self._conversion(node, inputs)
        elif inputs and inputs[0].views and looks_up(node):
            return [self._lookup(node, inputs)]
        elif node.params and has_dots(inner_equations(node.eqn)):
            results = [_activation(token_axes.by_convention(var.shape)) for var in node.outputs]
        else:
            results = [weight_flow.after_step(node, inputs, var) for var in node.outputs]
        if node in self._program.backward and node.name not in MOVES:
            # A gradient may be added to a weight, which does not make that an activation.
            return [Origin(each.axes) for each in results]
        return results

    def _product(self, node: Node, inputs: Sequence[Origin]) -> list[Origin]:
        shape, factors = node.output.shape, factors_of(node)
        if node.name == CONVOLUTION:
            axis = node.params["dimension_numbers"].out_spec[1]
            return [_activation(token_axes.features_along(shape, axis, is_certain=True))]
        axes = token_axes.by_convention(shape)
        if factors is not None:
            given = [inputs[node.inputs.index(var)] for var in factors.operands]
            operands = Operands(factors, given, _choose(self._reading, node, factors, given))
            self._reading.dots[node] = operands
            if len(kinds := _result_axes(operands)) == len(shape):
                axes = token_axes.of_shape(shape, kinds)
            if operands.choice.has_no_data:
                return [Origin(axes, weight_flow.altered(node, given, len(axes)))] * len(
                    node.outputs
                )
        return [
            _activation(axes if var.shape == shape else token_axes.by_convention(var.shape))
            for var in node.outputs
        ]

    def _lookup(self, node: Node, inputs: Sequence[Origin]) -> Origin:
        shape, source = node.output.shape, inputs[0].views[0].source
        if not is_floating(node.output.dtype):
            return weight_flow.after_step(node, inputs, node.output)
        is_table = source.is_held or source.is_declared
        if node.name == "gather" and is_table and long_window_axes(node):
            offsets = node.params["dimension_numbers"].offset_dims
            axis = next(axis for axis in offsets if shape[axis] != 1)
            return _activation(token_axes.features_along(shape, axis, is_certain=True))
        return _activation(token_axes.after_step(node, [each.axes for each in inputs], shape))

    def _conversion(self, node: Node, inputs: Sequence[Origin]) -> list[Origin]:
        """To FP8 and back are casts, whose data lies in an order of its own."""
        op, args = node.params["op"], node.params["tree"].unflatten(node.inputs)
        operand = args.operand if node.name == "fp8_prequantize" else args
        given = inputs[node.inputs.index(operand.data)]
        if node.name == "fp8_dequantize":
            shape = node.output.shape
            if op.cache_axis is not None:
                return [_activation(token_axes.features_along(shape, op.cache_axis))]
            if len(given.axes) == len(shape) and any(is_fp8(x.dtype) for x in sources_of(given)):
                # Its views are along the axes of the Fp8Array, and not of that one's data.
                return [given]
            return [_transposed(given, stored_axes(operand))]
        given = _widened(node, _transposed(given, stored_axes(operand)))
        orders = [form.order for form in op.forms] if node.name == "fp8_prequantize" else [op.order]
        results = [Origin(token_axes.unknown(var.shape)) for var in node.outputs]
        results[::2] = [_transposed(given, order) for order in orders]
        return results

    def enter(self, node: Node, body: Body, index: int, outer: Origin) -> Origin:
        if index in body.sliced:
            return _transposed(outer, range(1, len(outer.axes)))
        return _widened(node, outer) if index in body.carried else outer

    def leave(self, node: Node, body: Body, index: int, inner: Origin) -> Origin:
        if len(node.outputs[index].shape) > len(inner.axes):
            views = tuple(x._replace(axes=(frozenset(), *x.axes)) for x in inner.views)
            inner = inner._replace(axes=(Kind.TOKENS, *inner.axes), views=views, unflattened=None)
        # A call with a derivative rule is inlined wherever FP8 is followed.
        return _widened(node, inner) if node.bodies else inner

    def join(self, node: Node, first: Origin, second: Origin) -> Origin:
        """A weight that a loop trains is still that weight."""
        is_activation = first.is_activation or second.is_activation
        views = first.views or second.views
        if node.name == "cond":
            views = tuple(dict.fromkeys((*first.views, *second.views)))
        axes = token_axes.joined([first.axes, second.axes])
        is_indicator = first.is_indicator and second.is_indicator
        return Origin(axes, () if is_activation else views, is_activation, is_indicator)


def _activation(axes: Axes) -> Origin:
    return Origin(axes, is_activation=True)


def _widened(node: Node, origin: Origin) -> Origin:
    return origin._replace(views=tuple(view.widened(node) for view in origin.views))


def _transposed(origin: Origin, axes: Sequence[int]) -> Origin:
    """With just these of its axes, in this order."""
    views = tuple(view._replace(axes=permuted(view.axes, axes)) for view in origin.views)
    return origin._replace(axes=permuted(origin.axes, axes), views=views, unflattened=None)


def _result_axes(operands: Operands) -> list[Kind]:
    factors, given, side = operands.factors, operands.origins, operands.side
    batch = [permuted(given[each].axes, factors.batch(each)) for each in (LHS, RHS)]
    free = [permuted(given[each].axes, factors.free(each)) for each in (LHS, RHS)]
    if not operands.is_layer or not factors.contracted(side):
        return [*token_axes.joined(batch), *free[LHS], *free[RHS]]

    if operands.is_lookup or operands.has_token_columns:
        free[1 - side] = (Kind.TOKENS,) * len(free[1 - side])
    if not operands.sums_tokens() or operands.is_lookup:
        # Keys look like a weight that lies in PyTorch's order, until a mask shows their tokens.
        may_be_keys = contracts_last_axis(factors, side, given[side])
        is_certain = operands.choice.is_certain and not may_be_keys
        free[side] = (Kind.FEATURES if is_certain else Kind.LIKELY_FEATURES,) * len(free[side])
        if operands.choice.is_certain:
            free[1 - side] = token_axes.beside_features(free[1 - side])
    elif has_features(free[1 - side]):
        # The features pass through, and new tokens take the place of those that were summed.
        free[side] = (Kind.TOKENS,) * len(free[side])
    return [*batch[1 - side], *free[LHS], *free[RHS]]
