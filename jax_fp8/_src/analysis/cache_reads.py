"""Which of a step's arrays attention reads as keys or values, and along which axes.

Such an array is moved, written to and multiplied in attention, and nothing else. Whatever else a
cache holds, such as positions or a recurrent state, is computed with, and rounding would harm it.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jax_fp8._src.analysis.attention_inputs import is_softmax
from jax_fp8._src.analysis.axes import Makers
from jax_fp8._src.analysis.factors import factors_of, stored_axes
from jax_fp8._src.analysis.page_tables import fixed_axes
from jax_fp8._src.core.blocks import other_axes, permuted
from jax_fp8._src.core.formats import is_wide
from jax_fp8._src.core.moves import Lineage
from jax_fp8._src.core.primitive_moves import MOVEMENTS, data_count, move_lineage
from jax_fp8._src.ir.graph import Body, Node, Var
from jax_fp8._src.ir.program import Program, nearby
from jax_fp8._src.ir.propagate import Transfer, propagate
from jax_fp8._src.ir.traits import ALL_DOTS, MOVES
from jax_fp8._src.ir.windows import is_write
from jax_fp8._src.primitives.attention import DEPTH, POSITION
from jax_fp8._src.primitives.contraction import LHS, RHS


@dataclass
class Read:
    """How attention reads one array. The axes are that array's."""

    is_key: bool = False
    positions: set[int] = field(default_factory=set)
    channels: set[int] = field(default_factory=set)
    # The array as the step leaves it, or else the array itself.
    latest: Var | None = None


class _View(NamedTuple):
    """One of the arrays within a value."""

    array: Var
    axes: Lineage
    is_scaled: bool = False

    def own_axes(self, axes: Sequence[int]) -> set[int]:
        return set[int]().union(*permuted(self.axes, axes))


class _Operand(NamedTuple):
    """Keys or values, as a product of attention has them."""

    var: Var
    is_key: bool
    positions: Sequence[int]
    channels: Sequence[int]


_Views = frozenset[_View]


def find_reads(program: Program, arrays: Sequence[Var]) -> dict[Var, Read]:
    """For those of these inputs of the program that hold only keys or values."""
    graph = program.graph
    whole = {x: _View(x, tuple(frozenset([axis]) for axis in range(len(x.shape)))) for x in arrays}
    inputs = [frozenset([whole[var]] if var in whole else []) for var in graph.inputs]
    views = propagate(
        graph, _Follow({var: node for node in program.nodes for var in node.outputs}), inputs
    )
    scorers, mixers = _around_softmaxes(program)

    reads: dict[Var, Read] = defaultdict(Read)
    others = {view.array for var in graph.outputs for view in views[var] if view.is_scaled}
    for node in program.nodes:
        operands = list(_operands(node, scorers, mixers))
        for var, is_key, positions, channels in operands:
            for view in views[var]:
                read = reads[view.array]
                read.is_key |= is_key
                read.positions |= view.own_axes(positions)
                read.channels |= view.own_axes(channels)
        if not _only_moves(node) and node.name != "fp8_frozen":
            rest = set(node.inputs) - {operand.var for operand in operands}
            others.update(view.array for var in rest for view in views[var])

    for var in (*graph.inputs, *(x for node in graph.nodes for x in node.outputs), *graph.outputs):
        for view in views[var]:
            if view.array in reads and _is_in_place(view, var, reads[view.array]):
                reads[view.array].latest = var
    return {
        x: read for x, read in reads.items() if x not in others and read.channels - read.positions
    }


def _around_softmaxes(program: Program) -> tuple[set[Node], set[Node]]:
    """The dots that give a softmax its scores, and those that take its weights."""
    scorers, mixers = set[Node](), set[Node]()
    for node in program.nodes:
        if is_softmax(program, node):
            scorers.update(program.dots_behind(node.inputs))
            after = program.downstream(node.outputs, lambda step: step.name not in ALL_DOTS)
            mixers.update(step for step in nearby(after) if step.name in ALL_DOTS)
    return scorers, mixers


def _operands(node: Node, scorers: set[Node], mixers: set[Node]) -> Iterator[_Operand]:
    if node.name == "fp8_attention":
        args = node.params["tree"].unflatten(node.inputs)
        for x, is_key in (args.key, True), (args.value, False):
            axes = stored_axes(x)
            yield _Operand(x.data, is_key, [axes[POSITION]], [axes[DEPTH]])
    elif (node in scorers or node in mixers) and (factors := factors_of(node)) is not None:
        for side in (LHS, RHS):
            var, summed, free = factors.operands[side], factors.contracted(side), factors.free(side)
            is_key = node not in mixers
            yield _Operand(var, is_key, *((free, summed) if is_key else (summed, free)))


def _only_moves(node: Node) -> bool:
    """A factor counts, as one that scales the keys on their way to the scores does."""
    is_move = node.name in MOVES or node.name in ("select_n", "mul", "div") or is_write(node)
    return is_move and (node.name == "optimization_barrier" or is_wide(node.output.dtype))


def _is_in_place(view: _View, var: Var, read: Read) -> bool:
    """Whether the variable holds the array's vectors along the array's own axes."""
    shape = view.array.shape
    if view.is_scaled or len(var.shape) != len(shape):
        return False
    rest = other_axes(len(shape), tuple(read.positions))
    is_unturned = all(axis in origins or not origins for axis, origins in enumerate(view.axes))
    return is_unturned and permuted(var.shape, rest) == permuted(shape, rest)


@dataclass
class _Follow(Transfer[_Views]):
    makers: Makers

    def constant(self, var: Var, value: Any) -> _Views:
        return frozenset()

    def step(self, node: Node, inputs: Sequence[_Views]) -> Sequence[_Views]:
        if node.name == "optimization_barrier":
            return inputs
        views: _Views = frozenset()
        if not any(inputs) or not _only_moves(node):
            pass
        elif node.name in MOVEMENTS:
            data = (view for each in inputs[: data_count(node.eqn)] for view in each)
            views = frozenset(
                view._replace(axes=_moved(self.makers, node, view.axes)) for view in data
            )
        elif node.name in ("mul", "div"):
            views = frozenset(view._replace(is_scaled=True) for each in inputs for view in each)
        else:
            views = views.union(*inputs) if node.name == "select_n" else inputs[0]
        return [
            frozenset(x for x in views if len(x.axes) == len(var.shape)) for var in node.outputs
        ]

    def join(self, node: Node, first: _Views, second: _Views) -> _Views:
        return first | second

    def enter(self, node: Node, body: Body, index: int, outer: _Views) -> _Views:
        if index not in body.sliced:
            return outer
        return frozenset(view._replace(axes=view.axes[1:]) for view in outer)

    def leave(self, node: Node, body: Body, index: int, inner: _Views) -> _Views:
        if len(node.outputs[index].shape) == len(body.graph.outputs[index].shape):
            return inner
        return frozenset(view._replace(axes=(frozenset(), *view.axes)) for view in inner)


def _moved(makers: Makers, node: Node, axes: Lineage) -> Lineage:
    moved = move_lineage(node.eqn, axes)
    if node.name != "gather":
        return moved
    # The axes of the indices run along what they index, as a page table's run along the pages.
    numbers = node.params["dimension_numbers"]
    varying = set(numbers.start_index_map) - set(fixed_axes(makers, node))
    varying = varying or set(numbers.start_index_map[-1:])
    indexed = frozenset[int]().union(*permuted(axes, sorted(varying)))
    return tuple(x if axis in numbers.offset_dims else indexed for axis, x in enumerate(moved))
