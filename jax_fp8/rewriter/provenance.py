"""Where each variable of a graph comes from. This pass traces nothing, and precedes the walk."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from jax_fp8.cache_form import CacheForm
from jax_fp8.formats import WIDE, is_floating, is_fp8, is_one_of
from jax_fp8.movement import MOVEMENTS, RESHAPES
from jax_fp8.rewriter import cache_flow
from jax_fp8.rewriter.equations import ALL_DOTS
from jax_fp8.rewriter.graph import Body, Graph, Node, Var
from jax_fp8.rewriter.program import can_translate

# Steps that may fold into a product's operand.
FOLDING_STEPS = frozenset((*MOVEMENTS, "all_gather", "mul", "div", "neg", "pad", "select_n"))
# What comes out of these is no longer the FP8 array that went in.
_CONSUMERS = frozenset(
    (
        *ALL_DOTS,
        "conv_general_dilated",
        "argmax",
        "argmin",
        "gather",
        "fp8_reduce",
        "fp8_quantize",
        "fp8_attention",
    )
)
_KEEP_ZEROS = frozenset(("convert_element_type", "broadcast_in_dim", "pvary"))
_NUMBERS = (*WIDE, *map(np.dtype, (np.int32, np.int64, np.float64)))
_VIEWS = frozenset(("convert_element_type", "transpose", "slice", *RESHAPES))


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
    # It is only some of that cache's positions, which nobody minds widening.
    is_excerpt: bool = False
    # It is a constant zero, at most cast or broadcast.
    is_zero: bool = False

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
    found: Provenances = {}
    _follow(graph, inputs, found)
    return found


def _of_input(var: Var) -> Provenance:
    return _FP8_INPUT if is_fp8(var.dtype) else _WIDE_INPUT


def _follow(graph: Graph, inputs: Sequence[Provenance], found: Provenances) -> list[Provenance]:
    found.update(zip(graph.inputs, inputs, strict=True))
    for var, value in graph.constants.items():
        is_number = not var.shape and is_one_of(var.dtype, _NUMBERS)
        is_zero = is_number and not isinstance(value, jax.Array) and bool(value == 0)
        found[var] = _of_input(var)._replace(is_zero=True) if is_zero else _of_input(var)
    for node in graph.nodes:
        given = [found[var] for var in node.inputs]
        if node.bodies:
            found.update(zip(node.outputs, _through_bodies(node, given, found), strict=True))
        elif node.name == "optimization_barrier":
            passed = [each._replace(from_product=False) for each in given]
            found.update(zip(node.outputs, passed, strict=True))
        else:
            for var in node.outputs:
                found[var] = _through_step(node, given, var)
    return [found[var] for var in graph.outputs]


def _through_step(node: Node, inputs: Sequence[Provenance], output: Var) -> Provenance:
    # One plain loop, because this runs for every equation of a model.
    is_fed, has_weight, is_tangent, has_cache, lost_at = False, False, False, False, None
    for each in inputs:
        is_fed |= each.from_fp8
        has_weight |= each.is_fp8_weight
        is_tangent |= each.is_tangent
        has_cache |= each.cache is not None
        lost_at = lost_at or each.lost_at

    if node.name == "fp8_dequantize" and node.params["op"].cache_axis is not None:
        form = CacheForm(node.params["op"].cache_axis, node.inputs[0].dtype)
        return Provenance(from_fp8=True, is_tangent=is_tangent, cache=None if is_tangent else form)
    if has_cache and not is_tangent and (cache := _of_cache(node, inputs, output)):
        return cache
    folds = node.name in FOLDING_STEPS
    from_fp8 = is_fp8(output.dtype) or node.name == "fp8_dequantize" or (folds and is_fed)
    from_product = _continues_product(node, inputs, output)
    if lost_at is None and has_weight and not folds:
        lost_at = node
    if lost_at is not None and (from_product or not _carries_values(node, output)):
        lost_at = None
    is_activation = node.name == "gather" or from_product or (is_fed and not has_weight)
    is_input = node.name in _VIEWS and inputs[0].is_input
    is_zero = node.name in _KEEP_ZEROS and inputs[0].is_zero
    return Provenance(
        from_fp8, is_activation, lost_at, from_product, is_input, is_tangent, is_zero=is_zero
    )


def _of_cache(node: Node, inputs: Sequence[Provenance], output: Var) -> Provenance | None:
    forms, zeros = [each.cache for each in inputs], [each.is_zero for each in inputs]
    form = cache_flow.form_after(node, forms, zeros, output)
    if form is None:
        return None
    is_excerpt = all(
        each.is_excerpt or cache_flow.takes_positions(var, each.cache, output, form)
        for each, var in zip(inputs, node.inputs, strict=True)
        if each.cache
    )
    return Provenance(from_fp8=True, cache=form, is_excerpt=is_excerpt)


def _continues_product(node: Node, inputs: Sequence[Provenance], output: Var) -> bool:
    if node.name in ALL_DOTS:
        return node.name == "fp8_dot" or any(each.from_fp8 for each in inputs)
    if node.name == "transpose" or node.name in RESHAPES:
        return inputs[0].from_product
    for each, var in zip(inputs, node.inputs, strict=True):
        if each.from_product and var.shape == output.shape:
            return can_translate(node)
    return False


def _carries_values(node: Node, output: Var) -> bool:
    """Whether the output still holds the elements of the node's inputs."""
    if node.name in _CONSUMERS or node.name == "fp8_dequantize" or node.name.startswith("reduce_"):
        return False
    return is_floating(output.dtype)


def _through_bodies(
    node: Node, inputs: Sequence[Provenance], found: Provenances
) -> list[Provenance]:
    tangents = {i for i, each in enumerate(inputs) if each.is_tangent}
    # The caches among the carries that some step returns as something else.
    widened: set[int] = set()
    while True:
        results, new_tangents, newly_widened = [], set(), set()
        for body in node.bodies:
            entering = _entering(node, body, inputs, tangents, widened)
            outputs = _follow(body.graph, entering, found)
            if not body.gives_results:
                continue
            for i, each in zip(body.carried, outputs, strict=False):
                if each.is_tangent:
                    new_tangents.add(body.args[i])
                if each.cache != entering[i].cache:
                    newly_widened.add(body.args[i])
            results.append(_leaving_body(node, body, outputs, widened))
        # What a carry becomes in one step, it is in the next.
        if new_tangents <= tangents and newly_widened <= widened:
            break
        tangents |= new_tangents
        widened |= newly_widened
    return [
        each[0] if each[0].cache and len(set(each)) == 1 else _leaving(node, var, each)
        for var, *each in zip(node.outputs, *results, strict=True)
    ]


def _entering(
    node: Node, body: Body, inputs: Sequence[Provenance], tangents: set[int], widened: set[int]
) -> list[Provenance]:
    entering = []
    for i, (position, var) in enumerate(zip(body.args, body.graph.inputs, strict=True)):
        inner = inputs[position]
        form = cache_flow.form_across(inner.cache, node.inputs[position], var)
        # A carry enters as an array or a cache. Any other input may enter as FP8 data and a scale.
        if i in body.carried and (form is None or position in widened):
            inner, form = _leaving(node, var, [inner]), None
        is_tangent = position in tangents
        entering.append(
            inner._replace(from_product=False, is_input=True, is_tangent=is_tangent, cache=form)
        )
    return entering


def _leaving_body(
    node: Node, body: Body, outputs: Sequence[Provenance], widened: set[int]
) -> list[Provenance]:
    """Each that is a cache as the node's output has that output's form."""
    leaving = []
    for i, (each, inner) in enumerate(zip(outputs, body.graph.outputs, strict=True)):
        form = cache_flow.form_across(each.cache, inner, node.outputs[i])
        if form is None or (i < len(body.carried) and body.args[body.carried[i]] in widened):
            leaving.append(each._replace(cache=None))
        else:
            leaving.append(Provenance(from_fp8=True, cache=form, is_excerpt=each.is_excerpt))
    return leaving


def _leaving(node: Node, var: Var, sources: Sequence[Provenance]) -> Provenance:
    """A value that crosses a body's edge as an array, and so widened."""
    lost_at = next((each.lost_at for each in sources if each.lost_at), None)
    if lost_at is None and not is_fp8(var.dtype) and any(each.is_fp8_weight for each in sources):
        lost_at = node
    is_tangent = any(each.is_tangent for each in sources)
    return Provenance(from_fp8=is_fp8(var.dtype), lost_at=lost_at, is_tangent=is_tangent)
