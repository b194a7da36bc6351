"""Finds the steps that a cache reaches, and respells those that would widen or copy it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jax_fp8._src.analysis import cache_flow
from jax_fp8._src.analysis.axes import Makers, Seen, new_view, origin
from jax_fp8._src.core import compat
from jax_fp8._src.ir.graph import Body, Graph, Node, Var, is_zero_literal
from jax_fp8._src.ir.propagate import Transfer, propagate
from jax_fp8._src.ir.traits import WRITES
from jax_fp8._src.primitives.cache_form import CacheForm
from jax_fp8._src.rewrite.respelling import masks, scatters
from jax_fp8._src.rewrite.respelling.site import Site, Spelling

Forms = Mapping[Var, CacheForm | None]


def _tiled(site: Site, node: Node) -> Spelling:
    reps, shape = node.params["reps"], node.inputs[0].shape

    def tile(x: Array) -> Array:
        grown = [size for pair in zip(reps, shape, strict=True) for size in pair]
        return lax.broadcast_in_dim(x, grown, range(1, len(grown), 2)).reshape(node.output.shape)

    return Spelling(tile, node.inputs)


_RULES: dict[str, Callable[[Site, Node], Spelling | None]] = {
    "mul": masks.cleared,
    "add": masks.blended,
    "dot_general": masks.looked_up,
    "tile": _tiled,
    **dict.fromkeys(WRITES, scatters.written),
}


def respell(graph: Graph, caches: Forms | None = None) -> None:
    """In the graph and its bodies. `caches` has inputs that are not caches yet, but will be."""
    if caches or _has_a_cache(graph):
        inputs = [(caches or {}).get(var) for var in graph.inputs]
        _respell(graph, propagate(graph, _Reach(), inputs))


def _has_a_cache(graph: Graph) -> bool:
    return any(
        cache_flow.form_of_stand_in(node)
        if node.name == "fp8_dequantize"
        else any(_has_a_cache(body.graph) for body in node.bodies)
        for node in graph.nodes
    )


def _respell(graph: Graph, forms: Forms) -> None:
    site, found = Site(graph, graph.makers(), forms), {}
    for node in graph.nodes:
        for body in node.bodies:
            _respell(body.graph, forms)
        if node.name == "cond":
            _clear_in_branches(node, forms)
        if node.name in _RULES and any(forms[var] for var in node.inputs) and _is_plain(node):
            found[node] = _RULES[node.name](site, node)
    if not any(found.values()):
        return
    renamed: dict[Var, Var] = {}
    as_written, graph.nodes = graph.nodes, []
    for node in as_written:
        if spelling := found.get(node):
            inputs = [renamed.get(var, var) for var in spelling.inputs]
            (renamed[node.output],) = graph.add_function(node, spelling.function, inputs)
        else:
            node.inputs = [renamed.get(var, var) for var in node.inputs]
            graph.nodes.append(node)
    graph.outputs = [renamed.get(var, var) for var in graph.outputs]
    _skip_undone_reshapes(graph)
    graph.replace_nodes({})


def _skip_undone_reshapes(graph: Graph) -> None:
    """A view that merges sequences has no place for their offsets, so it must not be on the way."""
    sources: dict[Var, Var] = {}
    renamed: dict[Var, Var] = {}
    for node in graph.nodes:
        node.inputs = [renamed.get(var, var) for var in node.inputs]
        if node.name == "reshape" and node.params["dimensions"] is None:
            source = sources[node.output] = sources.get(node.inputs[0], node.inputs[0])
            if source.aval == node.output.aval:
                renamed[node.output] = source
    graph.outputs = [renamed.get(var, var) for var in graph.outputs]


def _is_plain(node: Node) -> bool:
    """On an explicit mesh, new indices and masks would need shardings of their own."""
    shapes = [var.shape for var in (*node.inputs, node.output)]
    is_known = not compat.is_symbolic(*shapes) and not any(0 in shape for shape in shapes)
    return is_known and not node.output.aval.sharding.mesh.explicit_axes


def _clear_in_branches(node: Node, forms: Forms) -> None:
    """`zeros_like` keeps no link to its array. Another branch's result shows which that is."""
    branches = [(body.graph, body.graph.makers()) for body in node.bodies]
    for i, result in enumerate(node.outputs):
        sources = {_source(graph, makers, forms, graph.outputs[i]) for graph, makers in branches}
        if len(known := sources - {None}) != 1:
            continue
        (position,) = known
        for graph, makers in branches:
            assert position is not None
            made = origin(makers, Seen(graph.outputs[i], new_view(result.shape))).var
            cache = graph.inputs[position]
            if cache.aval == result.aval and is_zero_literal(made, graph.constants.get(made)):
                (graph.outputs[i],) = graph.add_function(node, _cleared, [cache])
                graph.replace_nodes({})


def _source(graph: Graph, makers: Makers, forms: Forms, var: Var) -> int | None:
    """The input that is the cache which this comes from."""
    while forms.get(var) and (node := makers.get(var)):
        if (before := next((x for x in node.inputs if forms.get(x)), None)) is None:
            return None
        var = before
    return graph.input_positions.get(var) if forms.get(var) else None


def _cleared(cache: Array) -> Array:
    return jnp.where(False, cache, 0)


class _Reach(Transfer[CacheForm | None]):
    """The form that each variable has as a cache, if each step that is tried can be respelled."""

    def constant(self, var: Var, value: Any) -> None:
        return None

    def step(self, node: Node, inputs: Sequence[CacheForm | None]) -> Sequence[CacheForm | None]:
        if node.name == "fp8_dequantize":
            return [cache_flow.form_of_stand_in(node)]
        if node.name == "optimization_barrier":
            return inputs
        if not any(inputs):
            return [None] * len(node.outputs)
        if node.name in ("mul", "add", "select_n", "tile", *WRITES):
            pairs = zip(inputs, node.inputs, strict=True)
            rank = len(node.output.shape)
            return [next((form for form, var in pairs if form and len(var.shape) == rank), None)]
        zeros = [node.name == "pad"] * len(inputs)
        return [cache_flow.form_after(node, inputs, zeros, (), var) for var in node.outputs]

    def join(
        self, node: Node, first: CacheForm | None, second: CacheForm | None
    ) -> CacheForm | None:
        return first or second

    def enter(
        self, node: Node, body: Body, index: int, outer: CacheForm | None
    ) -> CacheForm | None:
        return cache_flow.form_across(
            outer, node.inputs[body.args[index]], body.graph.inputs[index]
        )

    def leave(
        self, node: Node, body: Body, index: int, inner: CacheForm | None
    ) -> CacheForm | None:
        return cache_flow.form_across(inner, body.graph.outputs[index], node.outputs[index])
