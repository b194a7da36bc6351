"""How a function uses each of its arrays."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from jax_fp8._src.analysis.factors import Factors, long_window_axes, looks_up
from jax_fp8._src.analysis.operands import Reading
from jax_fp8._src.analysis.weight_flow import View
from jax_fp8._src.core.formats import is_floating
from jax_fp8._src.ir.arguments import Source
from jax_fp8._src.ir.graph import Node
from jax_fp8._src.ir.traits import CONVOLUTION, MOVES
from jax_fp8._src.primitives.contraction import LHS, RHS


class DotUse(NamedTuple):
    node: Node
    factors: Factors
    side: int
    view: View
    # The array's own axes that the dot sums over, and those that reach its result.
    contracting: tuple[int, ...]
    kept: tuple[int, ...]

    @property
    def is_direct(self) -> bool:
        """Whether the array would reach the dot in FP8, if it were held so."""
        has_own_scales = self.node.name in ("scaled_dot", "scaled_matmul_wrapper", "fp8_gemm")
        return bool(self.contracting) and self.view.widened_by is None and not has_own_scales


@dataclass
class Uses:
    # As a weight, in the order of the program.
    dots: list[DotUse] = field(default_factory=list)
    convolutions: list[Node] = field(default_factory=list)
    # The axes of the vectors that its first lookup takes. None if it is never looked up.
    vector_axes: tuple[int, ...] | None = None
    is_read_otherwise: bool = False

    @property
    def direct(self) -> list[DotUse]:
        return [use for use in self.dots if use.is_direct]

    @property
    def kinds(self) -> frozenset[str]:
        is_other = self.is_read_otherwise or self.convolutions or self.direct != self.dots
        found = {"dot": self.direct, "gather": self.vector_axes is not None, "other": is_other}
        return frozenset(kind for kind, is_found in found.items() if is_found)

    def note_lookup(self, vector_axes: tuple[int, ...]) -> None:
        if self.vector_axes is None:
            self.vector_axes = vector_axes


def find_uses(reading: Reading) -> dict[Source, Uses]:
    """Of the floating arrays with several axes that are not the function's data."""
    uses: dict[Source, Uses] = defaultdict(Uses)
    for node in reading.program.nodes:
        if node in reading.dots:
            _note_dot(uses, reading, node)
        elif node.name == CONVOLUTION:
            for view in reading.origins[node.inputs[RHS]].views:
                uses[view.source].convolutions.append(node)
        elif looks_up(node):
            for view in reading.origins[node.inputs[0]].views:
                uses[view.source].note_lookup(view.source_axes(long_window_axes(node) or ()))
        elif node.name not in MOVES and node.name != "fp8_dequantize":
            for var in node.inputs:
                for view in reading.origins[var].views:
                    uses[view.source].is_read_otherwise = True
    data = reading.evidence.data
    return {
        source: each
        for source, each in uses.items()
        if len(source.shape) > 1 and is_floating(source.dtype) and source not in data
    }


def _note_dot(uses: dict[Source, Uses], reading: Reading, node: Node) -> None:
    operands = reading.dots[node]
    factors, choice = operands.factors, operands.choice
    for side in (LHS, RHS):
        for view in operands.origins[side].views:
            if side != choice.weight and not choice.has_no_data:
                uses[view.source].is_read_otherwise = True
                continue
            contracting, kept = map(
                view.source_axes, (factors.contracted(side), factors.free(side))
            )
            uses[view.source].dots.append(DotUse(node, factors, side, view, contracting, kept))
            if operands.is_lookup and node not in reading.program.backward:
                uses[view.source].note_lookup(kept)
