"""What each kind of dot multiplies, and what each kind of indexing takes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jax_fp8._src.core.blocks import Shape, inverse, permuted
from jax_fp8._src.ir.arguments import counted_size
from jax_fp8._src.ir.graph import Node, Var
from jax_fp8._src.ir.traits import ALL_DOTS, SCALED_DOTS
from jax_fp8._src.primitives.contraction import LHS, RHS, Contraction
from jax_fp8._src.primitives.row_groups import ALONG_ROWS


class Factors(NamedTuple):
    contraction: Contraction
    operands: Sequence[Var]
    # For each axis of each operand, its variable's axis. Our own dots hold theirs in any order.
    stored: Sequence[Sequence[int]]
    group_sizes: Var | None = None

    def shape(self, side: int) -> Shape:
        return permuted(self.operands[side].shape, self.stored[side])

    def contracted(self, side: int) -> tuple[int, ...]:
        """These and the next are axes of the operand's variable."""
        return permuted(self.stored[side], self.contraction.contracting[side])

    def free(self, side: int) -> tuple[int, ...]:
        return permuted(self.stored[side], self.contraction.free(side, len(self.stored[side])))

    def batch(self, side: int) -> tuple[int, ...]:
        return permuted(self.stored[side], self.contraction.batch[side])

    def depth(self) -> int:
        return counted_size(permuted(self.operands[LHS].shape, self.contracted(LHS)))

    def width(self, side: int) -> int:
        """An operand's rows or columns."""
        return counted_size(permuted(self.operands[side].shape, self.free(side)))

    def sizes(self) -> tuple[int, ...]:
        """The same for a product and for the two products of its gradient."""
        batch = counted_size(permuted(self.operands[LHS].shape, self.batch(LHS)))
        return (batch, *sorted((self.width(LHS), self.depth(), self.width(RHS))))


def stored_axes(operand: Any) -> tuple[int, ...]:
    """For each axis of an Operand, its data's."""
    return tuple(axis + (operand.index is not None) for axis in inverse(operand.order))


def factors_of(node: Node) -> Factors | None:
    """None for any other step, and for a form of dot that has no kernel."""
    if node.name not in ALL_DOTS:
        return None
    if node.name in ("fp8_dot", "fp8_gemm"):
        args = node.params["tree"].unflatten(node.inputs)
        variables, stored = [x.data for x in args.operands], list(map(stored_axes, args.operands))
        return Factors(node.params["op"].contraction, variables, stored, args.group_sizes)
    contraction = _contraction_of(node)
    if contraction is None:
        return None
    stored = [tuple(range(len(var.shape))) for var in node.inputs[:2]]
    sizes = node.inputs[2] if contraction.grouped else None
    return Factors(contraction, node.inputs[:2], stored, sizes)


def _contraction_of(node: Node) -> Contraction | None:
    if node.name in SCALED_DOTS:
        # `jax.nn.scaled_matmul` has no parameter for its axes.
        numbers = node.params.get("dimension_numbers", (((2,), (2,)), ((0,), (0,))))
        contracting, batch = ((tuple(lhs), tuple(rhs)) for lhs, rhs in numbers)
        return Contraction(contracting, batch)
    if node.params.get("ragged_dot_dimension_numbers") == ALONG_ROWS:
        return Contraction(((0,), (0,)), precision=node.params["precision"])
    return Contraction.of_equation(node.eqn)


def long_window_axes(node: Node) -> list[int] | None:
    """For a step that indexes an array, the axes along which it takes several elements."""
    if node.name not in ("gather", "dynamic_slice"):
        return None
    return [axis for axis, size in enumerate(node.params["slice_sizes"]) if size != 1]


def looks_up(node: Node) -> bool:
    """Whether the node takes rows of a table, as opposed to whole matrices of a stack."""
    axes = long_window_axes(node)
    return axes is not None and len(axes) < 2
