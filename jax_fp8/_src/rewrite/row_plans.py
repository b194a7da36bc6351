"""Puts one node in place of each norm and each rotary step, however they are spelled.

Both are arithmetic within a row. A norm sums the row, and a rotary step slices and joins it. XLA's
CPU backend gives each several passes in f32, and computes a rotary step's sines in every layer.
"""

from collections.abc import Sequence

from jax_fp8._src.analysis.fp8_flow import Provenances, fits_an_epilogue
from jax_fp8._src.core.blocks import Shape
from jax_fp8._src.core.formats import WIDE, is_one_of
from jax_fp8._src.core.primitive_moves import RESHAPES
from jax_fp8._src.ir.graph import Graph, Node, Var
from jax_fp8._src.ir.regions import Regions, inputs_of
from jax_fp8._src.native import targets
from jax_fp8._src.primitives.fusion import may_fuse

NODE = "rows"
SLICES = ("slice", "split")
# These only give a row's one number an axis, or repeat it along that.
SPREADS = ("broadcast_in_dim", *RESHAPES)
_ALONG_A_ROW = ("reduce_sum", "concatenate", *SLICES)
_ARITHMETIC = {
    *("add", "add_any", "sub", "mul", "div", "neg", "max"),
    *("square", "integer_pow", "sqrt", "rsqrt", "convert_element_type"),
}
_KNOWN = _ARITHMETIC | {*SPREADS, *_ALONG_A_ROW}
# None has more than two steps, so these are within a program's limit.
_MOST_NODES = targets.MAX_STEPS // 2


def replace_row_steps(graph: Graph, provenances: Provenances) -> None:
    """In the graph and its bodies."""
    for node in graph.nodes:
        for body in node.bodies:
            replace_row_steps(body.graph, provenances)
    finder, replacements = _Finder(graph, provenances), {}
    taken: set[Node] = set()
    for last in reversed(graph.nodes):
        if last in finder.after_row_step and last not in taken and (nodes := finder.ending(last)):
            taken.update(nodes)
            eqn = last.eqn.replace(params={"nodes": nodes})
            replacements[last] = Node(eqn, NODE, inputs_of(nodes), last.outputs, last.name_stack)
    if replacements:
        graph.replace_nodes(replacements)


def width_of(var: Var, rows: Shape) -> int:
    """The length of its rows. With no axis for them it has one number a row."""
    return var.shape[-1] if len(var.shape) > len(rows) else 1


class _Finder:
    def __init__(self, graph: Graph, provenances: Provenances) -> None:
        self.graph, self.provenances, self.regions = graph, provenances, Regions(graph)
        makers = self.regions.makers
        # The steps along a row, and the arithmetic that follows from them.
        self.after_row_step: set[Node] = set()
        for node in graph.nodes:
            if node.name in _KNOWN:
                follows = any(makers.get(var) in self.after_row_step for var in node.inputs)
                if (follows or node.name in _ALONG_A_ROW) and self._is_plain(node):
                    self.after_row_step.add(node)

    def _is_plain(self, node: Node) -> bool:
        """Steps on FP8 have rules of their own."""
        variables = (*node.inputs, *node.outputs)
        return all(
            is_one_of(var.dtype, WIDE) and not self.provenances[var].from_fp8 for var in variables
        ) and may_fuse(*(var.aval for var in variables))

    def ending(self, last: Node) -> list[Node]:
        """The steps that only `last` needs, in order, if they are worth a call. Else none."""
        shape = last.output.shape
        if len(last.outputs) != 1 or not shape or shape[-1] == 1 or 0 in shape:
            return []
        nodes = self.regions.ending(last, lambda node: self._takes(node, shape[:-1]), _MOST_NODES)
        names = {node.name for node in nodes}
        pays = "reduce_sum" in names or ("concatenate" in names and not names.isdisjoint(SLICES))
        return nodes if pays and _fits_a_program(nodes, shape[:-1]) else []

    def _takes(self, node: Node, rows: Shape) -> bool:
        if node not in self.after_row_step:
            # A cast, a square or a table of cosines belongs here. A bias, a residual or a gate is
            # for a product's epilogue.
            arrays = {var for var in node.inputs if var not in self.graph.constants}
            is_by_table = node.name == "mul" and len({var.shape for var in node.inputs}) > 1
            belongs = node.name in _ARITHMETIC and (len(arrays) == 1 or is_by_table)
            if not belongs or not self._is_plain(node):
                return False
        return _stays_in_rows(node, rows)


def _stays_in_rows(node: Node, rows: Shape) -> bool:
    source, shape, params = node.inputs[0].shape, node.output.shape, node.params
    axis = len(rows)
    if shape[:axis] != rows or len(shape) > axis + 1:
        return False
    if node.name == "reduce_sum":
        return tuple(params["axes"]) == (axis,) and shape == rows
    if node.name == "concatenate":
        return params["dimension"] == axis and len(node.inputs) <= 3
    if node.name == "split":
        return params["axis"] == axis and len(node.outputs) == 2
    if node.name == "slice":
        return source[:-1] == rows and set(params["strides"] or ()) <= {1}
    if node.name in SPREADS:
        in_order = tuple(range(len(source)))
        axes = params.get("broadcast_dimensions", params.get("dimensions"))
        return source in (rows, (*rows, 1)) and axes in (None, in_order)
    if node.name == "max":
        # Of a variance. Along a row it is the start of a quantization, which has its own rule.
        return width_of(node.output, rows) == 1
    return fits_an_epilogue(node) and params.get("y", 2) == 2


def _fits_a_program(nodes: Sequence[Node], rows: Shape) -> bool:
    """A program keeps a repeated number as one, which only arithmetic with a row can use."""
    inputs = inputs_of(nodes)
    held = {var: width_of(var, rows) for var in inputs}
    for node in nodes:
        if node.name not in _ALONG_A_ROW:
            held[node.output] = max(held[var] for var in node.inputs)
        elif all(held[var] == width_of(var, rows) for var in node.inputs):
            held |= {var: width_of(var, rows) for var in node.outputs}
        else:
            return False
    return (
        held[nodes[-1].output] == nodes[-1].output.shape[-1]
        and all(1 <= width <= targets.MAX_ROW_WIDTH for width in held.values())
        and len(inputs) <= targets.MAX_SIDES
    )
