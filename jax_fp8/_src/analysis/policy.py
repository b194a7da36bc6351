"""The default: round only what is known to be a dense or an expert layer. Else, the reason."""

from collections.abc import Mapping

from jax_fp8._src.analysis.adapters import find_adapters
from jax_fp8._src.analysis.attention_inputs import find_attention
from jax_fp8._src.analysis.heads import find_heads
from jax_fp8._src.analysis.operands import Operands, Reading
from jax_fp8._src.analysis.routers import find_routers
from jax_fp8._src.analysis.uses import Uses
from jax_fp8._src.core import compat
from jax_fp8._src.core.precision import precision_name
from jax_fp8._src.ir.arguments import Source, counted_size
from jax_fp8._src.ir.graph import Node

# With fewer inputs a weight's scales take back most of what FP8 saves, and no long sum averages
# its errors out.
LEAST_INPUTS = 8

TABLE = "it is a table that a one-hot product looks up, and rounding would change each row it gives"
TIED = "its rows are also looked up, and rounding a tied table costs far more than a layer"
HEAD = "it scores a vocabulary, and rounding a head costs far more than a layer"
ROUTER = "it scores a choice as a router does, and rounding it would change what is chosen"
ADAPTER = "it is a factor of a low-rank adapter, which is too small for FP8 to pay"
ATTENTION = "it is one of attention's own dots, which have no weight and mix tokens"
NO_WEIGHT = "both operands come from the data, so it has no weight and may mix tokens"
MIXES = "it sums over tokens, or over an axis that is not known to hold features"
NO_DATA = "it multiplies two parameters, and so is no layer"
NO_PARAMETER = "its matrix is computed, and is no parameter"
THIN = f"it has fewer than {LEAST_INPUTS} inputs, which is too thin for FP8 to pay"
UNMATCHED = "it is part of a derivative, and matches no layer of the function"
FOR_MIXING = (ATTENTION, NO_WEIGHT, MIXES)


def why_precise(precision: object) -> str:
    is_default = precision_name(precision) == "DEFAULT"
    return "" if is_default else f"it asks for precision {precision}; use the default"


def comes_between(step: Node) -> str:
    return (
        f"`{step.name}` at {step.source} comes between the weight and its dot; "
        "apply that to the weight beforehand, or after the product"
    )


class Policy:
    def __init__(self, reading: Reading, uses: Mapping[Source, Uses]) -> None:
        self._reading, self._uses = reading, uses
        self.heads = find_heads(reading, uses)
        self._routers = find_routers(reading) - self.heads
        self._adapters = find_adapters(reading)
        self._attention = find_attention(reading, self._routers | self.heads)

    def mixes_tokens(self, dot: Node) -> bool:
        return dot in self._attention or self._reading.dots[dot].sums_tokens()

    def reason(self, dot: Node, *, is_backward: bool = False) -> str:
        """Empty for a layer. Of a backward product it judges only the weight."""
        each = self._reading.dots[dot]
        if is_backward:
            return _of_weight(each) if each.is_layer else UNMATCHED
        return self._of_pattern(dot, each) or self._of_layer(dot, each)

    def reason_for_a_head(self, dot: Node) -> str:
        """For a dot of a head's weight, where that is rounded around its mean row."""
        each = self._reading.dots[dot]
        return "" if each.is_lookup else self._of_layer(dot, each)

    def _of_layer(self, dot: Node, each: Operands) -> str:
        return (
            self._of_tokens(dot, each)
            or why_precise(each.factors.contraction.precision)
            or _of_weight(each)
        )

    def _of_pattern(self, dot: Node, each: Operands) -> str:
        if each.is_lookup:
            return TABLE
        tables = (self._uses.get(view.source) for view in each.weights)
        if any(uses is not None and uses.vector_axes is not None for uses in tables):
            return TIED
        found = (self.heads, HEAD), (self._routers, ROUTER), (self._adapters, ADAPTER)
        return next((reason for dots, reason in found if dot in dots), "")

    def _of_tokens(self, dot: Node, each: Operands) -> str:
        if dot in self._attention:
            return ATTENTION
        if each.choice.weight is None:
            return NO_WEIGHT
        return MIXES if each.sums_tokens() else ""


def _of_weight(each: Operands) -> str:
    if each.choice.has_no_data:
        return NO_DATA
    if not each.weights:
        return NO_PARAMETER
    largest_first = sorted(each.weights, key=lambda view: -counted_size(view.source.shape))
    if step := next(filter(None, (view.altered_by for view in largest_first)), None):
        return comes_between(step)
    is_symbolic = compat.is_symbolic(each.factors.shape(each.side))
    return THIN if each.factors.depth() < LEAST_INPUTS and not is_symbolic else ""
