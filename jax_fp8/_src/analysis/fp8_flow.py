"""Where each variable of a graph comes from. This pass traces nothing, and precedes the walk."""

from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from jax_fp8._src.analysis import cache_flow
from jax_fp8._src.core.blocks import other_axes
from jax_fp8._src.core.formats import BOOL, FLOATS, is_floating, is_fp8, is_one_of
from jax_fp8._src.core.primitive_moves import RESHAPES
from jax_fp8._src.ir.graph import Body, Graph, Node, Var, is_zero_literal
from jax_fp8._src.ir.propagate import Transfer, propagate
from jax_fp8._src.ir.traits import ALL_DOTS, FOLDS, Trait, having
from jax_fp8._src.primitives.cache_form import CacheForm

# What comes out of these is no longer the FP8 array that went in.
_CONSUMERS = having(Trait.PRODUCT | Trait.REDUCES) | {
    "gather",
    "fp8_reduce",
    "fp8_quantize",
    "fp8_dequantize",
}
_EPILOGUE, _KEEP_ZERO, _VIEWS = map(having, (Trait.EPILOGUE, Trait.KEEPS_ZERO, Trait.VIEWS))
_IDLE = having(Trait.IDLE)


class Provenance(NamedTuple):
    # It is FP8, or comes from FP8 by steps that may fold into a product.
    from_fp8: bool = False
    # That FP8 is an activation, which nobody minds widening: a table's rows, or a product.
    is_activation: bool = False
    # It comes from FP8, but through this step, which cannot fold.
    lost_at: Node | None = None
    # It comes from an FP8 product by steps that an epilogue can take.
    from_product: bool = False
    # It is an input of its jaxpr, at most cast, sliced or rearranged.
    is_input: bool = False
    # It must stay linear, so that it can be transposed.
    is_tangent: bool = False
    # It is a cache, after any writes and moves, and stays FP8 through loops and as a result.
    cache: CacheForm | None = None
    # How many of that cache's positions it has, as a share.
    positions: Fraction = Fraction(1)
    # It is a constant zero, at most cast or moved.
    is_zero: bool = False
    # It was just broadcast along these axes.
    repeated: tuple[int, ...] = ()

    @property
    def is_excerpt(self) -> bool:
        """Whether it is only some of a cache's positions, which nobody minds widening."""
        return self.positions < 1

    @property
    def is_fp8_weight(self) -> bool:
        return self.from_fp8 and not self.is_activation


Provenances = dict[Var, Provenance]

_WIDE_INPUT = Provenance(is_input=True)
_FP8_INPUT = Provenance(from_fp8=True, is_input=True)


def find_provenances(graph: Graph, tangents: int) -> Provenances:
    """Of every variable, those of bodies too. The last `tangents` inputs are tangents."""
    first_tangent = len(graph.inputs) - tangents
    inputs = [
        _of_input(var)._replace(is_tangent=True) if i >= first_tangent else _of_input(var)
        for i, var in enumerate(graph.inputs)
    ]
    return propagate(graph, _Flow(), inputs)


def fits_an_epilogue(node: Node) -> bool:
    if node.name not in _EPILOGUE or node.params.get("accuracy") is not None:
        return False
    if node.name == "select_n" and (len(node.inputs) != 3 or node.inputs[0].dtype != BOOL):
        return False
    return is_one_of(node.output.dtype, (*FLOATS, BOOL))


def _of_input(var: Var) -> Provenance:
    return _FP8_INPUT if is_fp8(var.dtype) else _WIDE_INPUT


class _Flow(Transfer[Provenance]):
    def constant(self, var: Var, value: Any) -> Provenance:
        fact = _of_input(var)
        return fact._replace(is_zero=True) if is_zero_literal(var, value) else fact

    def step(self, node: Node, inputs: Sequence[Provenance]) -> list[Provenance]:
        if node.name == "optimization_barrier":
            return [each._replace(from_product=False) for each in inputs]
        return [_through_step(node, inputs, var) for var in node.outputs]

    def enter(self, node: Node, body: Body, index: int, outer: Provenance) -> Provenance:
        var = body.graph.inputs[index]
        form = cache_flow.form_across(outer.cache, node.inputs[body.args[index]], var)
        # A carry enters as an array or a cache. Any other input may enter as FP8 data and a scale.
        if index in body.carried and form is None:
            outer = _as_array(node, outer, is_fp8(var.dtype))
        return outer._replace(from_product=False, is_input=True, cache=form, repeated=())

    def join(self, node: Node, first: Provenance, second: Provenance) -> Provenance:
        if first.cache is not None and first.cache == second.cache:
            return first if second.is_excerpt else first._replace(positions=Fraction(1))
        # Of what crosses a body's edge, only a cache is FP8 without having that dtype.
        holds_codes = first.from_fp8 and first.cache is None
        a, b = (_as_array(node, each, holds_codes) for each in (first, second))
        return a._replace(
            lost_at=a.lost_at or b.lost_at,
            is_input=first.is_input,
            is_tangent=a.is_tangent or b.is_tangent,
        )

    def leave(self, node: Node, body: Body, index: int, inner: Provenance) -> Provenance:
        var = node.outputs[index]
        form = cache_flow.form_across(inner.cache, body.graph.outputs[index], var)
        if form is None:
            return _as_array(node, inner, is_fp8(var.dtype))
        return Provenance(from_fp8=True, cache=form, positions=inner.positions)


def _as_array(node: Node, value: Provenance, holds_codes: bool) -> Provenance:
    """A value that crosses a body's edge as an array, which widens it unless its dtype is FP8."""
    is_widened = value.is_fp8_weight and not holds_codes
    lost_at = value.lost_at or (node if is_widened else None)
    return Provenance(from_fp8=holds_codes, lost_at=lost_at, is_tangent=value.is_tangent)


def _through_step(node: Node, inputs: Sequence[Provenance], output: Var) -> Provenance:
    # One plain loop, because this runs for every equation of a model.
    is_fed, has_weight, is_tangent, has_cache, lost_at = False, False, False, False, None
    for each in inputs:
        is_fed |= each.from_fp8
        has_weight |= each.is_fp8_weight
        is_tangent |= each.is_tangent
        has_cache |= each.cache is not None
        lost_at = lost_at or each.lost_at

    if node.name == "fp8_dequantize" and (form := cache_flow.form_of_stand_in(node)):
        return Provenance(from_fp8=True, is_tangent=is_tangent, cache=None if is_tangent else form)
    if has_cache and not is_tangent and (cache := _of_cache(node, inputs, output)):
        return cache
    folds = node.name in FOLDS
    from_fp8 = is_fp8(output.dtype) or node.name == "fp8_dequantize" or (folds and is_fed)
    from_product = _continues_product(node, inputs, output)
    if lost_at is None and has_weight and not folds:
        lost_at = node
    if lost_at is not None and (from_product or not _carries_values(node, output)):
        lost_at = None
    is_activation = node.name == "gather" or from_product or (is_fed and not has_weight)
    is_input = node.name in _VIEWS and inputs[0].is_input
    is_zero = node.name in _KEEP_ZERO and inputs[0].is_zero
    facts = from_fp8, is_activation, lost_at, from_product, is_input, is_tangent
    repeated = inputs[0].repeated if node.name in _IDLE else _repeated_axes(node)
    return Provenance(*facts, is_zero=is_zero, repeated=repeated)


def _repeated_axes(node: Node) -> tuple[int, ...]:
    if node.name != "broadcast_in_dim":
        return ()
    own = zip(node.params["broadcast_dimensions"], node.inputs[0].shape, strict=True)
    return other_axes(len(node.output.shape), [axis for axis, size in own if size != 1])


def _of_cache(node: Node, inputs: Sequence[Provenance], output: Var) -> Provenance | None:
    forms, zeros = [each.cache for each in inputs], [each.is_zero for each in inputs]
    pairs = zip(inputs, node.inputs, strict=True)
    repeated = [each.repeated if var.shape else range(len(output.shape)) for each, var in pairs]
    form = cache_flow.form_after(node, forms, zeros, repeated, output)
    if form is None:
        return None
    positions = max(
        each.positions * cache_flow.growth(node, var, each.cache, output, form)
        for each, var in zip(inputs, node.inputs, strict=True)
        if each.cache
    )
    return Provenance(from_fp8=True, cache=form, positions=positions)


def _continues_product(node: Node, inputs: Sequence[Provenance], output: Var) -> bool:
    if node.name in ALL_DOTS:
        return node.name == "fp8_dot" or any(each.from_fp8 for each in inputs)
    if node.name == "transpose" or node.name in RESHAPES:
        return inputs[0].from_product
    for each, var in zip(inputs, node.inputs, strict=True):
        if each.from_product and var.shape == output.shape:
            return fits_an_epilogue(node)
    return False


def _carries_values(node: Node, output: Var) -> bool:
    """Whether the output still holds the elements of the node's inputs."""
    return node.name not in _CONSUMERS and is_floating(output.dtype)
