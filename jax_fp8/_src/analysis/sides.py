"""Which operand of a dot is its weight.

Only `quantize_params` and `compare` are told which argument holds the parameters. Past the first
layer that hardly matters, since the other operand is then an activation. Where both operands are
the function's own arrays, the evidence is weighed here.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from jax_fp8._src.analysis.factors import Factors
from jax_fp8._src.analysis.token_axes import has_features
from jax_fp8._src.analysis.weight_flow import Origin
from jax_fp8._src.core.blocks import permuted
from jax_fp8._src.core.formats import is_floating, is_fp8
from jax_fp8._src.ir.arguments import Source
from jax_fp8._src.primitives.contraction import LHS, RHS


class Choice(NamedTuple):
    # None if both operands come from the data.
    weight: int | None
    # If not, the weight may be the activation after all.
    is_certain: bool = False
    # Whether both operands are parameters, as an adapter's factors are.
    has_no_data: bool = False


def sources_of(origin: Origin) -> list[Source]:
    return [view.source for view in origin.views]


def contracts_last_axis(factors: Factors, side: int, origin: Origin) -> bool:
    """Of the array as it was given. Keys lie so, and so do PyTorch's weights."""
    axes = factors.contracted(side)
    return any(len(view.source.shape) - 1 in view.source_axes(axes) for view in origin.views[:1])


class Evidence:
    def __init__(self, sources: Collection[Source]) -> None:
        # The arrays that are known to be data, and the containers known to hold weights.
        self.data: set[Source] = set()
        self.containers: set[int | None] = set()
        matrices = [each for each in sources if len(each.shape) > 1 and is_floating(each.dtype)]
        self._company = Counter(each.argument for each in matrices)
        self._arguments = {each.argument for each in sources if each.shape}
        self._first = min((x.argument for x in matrices if x.argument is not None), default=0)

    def is_parameter(self, source: Source) -> bool:
        is_contained = source.is_held or source.is_constant
        return source.is_declared or (is_contained and source.argument in self.containers)

    def is_data(self, origin: Origin) -> bool:
        return origin.is_activation or not self.data.isdisjoint(sources_of(origin))

    def choose(self, factors: Factors, origins: Sequence[Origin]) -> Choice:
        if factors.contraction.grouped:
            return Choice(None) if origins[RHS].is_activation else Choice(RHS, True)
        candidates = [side for side in (LHS, RHS) if not self.is_data(origins[side])]
        if not candidates:
            return Choice(None)
        if len(candidates) == 1 and origins[1 - candidates[0]].is_activation:
            return Choice(candidates[0], True)
        if len(candidates) == 1:
            choice = self._between_arrays(factors, origins)
            return choice if choice.weight == candidates[0] else Choice(candidates[0])
        has_fp8 = any(is_fp8(x.dtype) for each in origins for x in sources_of(each))
        if self.containers and not has_fp8 and all(map(self._is_bare_input, origins)):
            # As in `f(params, x, mask)`: the weights are elsewhere, so `mask @ x` has none.
            return Choice(None)
        return self._between_arrays(factors, origins)

    def _between_arrays(self, factors: Factors, origins: Sequence[Origin]) -> Choice:
        lhs, rhs = map(sources_of, origins)
        if lhs and rhs and self._are_parameters([*lhs, *rhs]):
            return Choice(RHS, has_no_data=True)
        if not set(lhs).isdisjoint(rhs):
            return Choice(None)
        if origins[LHS].is_indicator != origins[RHS].is_indicator:
            table = RHS if origins[LHS].is_indicator else LHS
            return Choice(table, any(map(self._comes_first, sources_of(origins[table]))))
        known = [bool(each) and all(map(self.is_parameter, each)) for each in (lhs, rhs)]
        if known[LHS] != known[RHS]:
            return Choice(known.index(True), True)
        for side, weights in (LHS, lhs), (RHS, rhs):
            is_contained = any(each.is_held or each.is_constant for each in weights)
            if is_contained and self._is_bare_input(origins[1 - side]):
                return Choice(side, True)

        # A layer contracts its input's features, and its weight's may lie either way.
        is_input = [
            has_features(permuted(origins[side].axes, factors.contracted(side)))
            for side in (LHS, RHS)
        ]
        if is_input[LHS] != is_input[RHS]:
            side = is_input.index(False)
            return Choice(side, all(view.altered_by is None for view in origins[side].views))
        return Choice(max((RHS, LHS), key=lambda side: self._likeness(origins[side])))

    def _are_parameters(self, sources: Sequence[Source]) -> bool:
        """Whether all lie in one container, and the data is elsewhere."""
        first = sources[0]
        is_together = all(each.argument == first.argument for each in sources)
        is_likely = self.is_parameter(first) or first.argument == self._first
        is_contained = first.is_held or first.is_declared
        return is_together and is_contained and is_likely and len(self._arguments - {None}) > 1

    def _comes_first(self, source: Source) -> bool:
        return self.is_parameter(source) or source.argument == self._first

    def _is_bare_input(self, origin: Origin) -> bool:
        """As the `x` of `f(params, x)` is: in no container, and after the first matrix."""
        sources = sources_of(origin)
        return bool(sources) and not any(
            each.is_held or each.is_constant or self._comes_first(each) for each in sources
        )

    def _likeness(self, origin: Origin) -> tuple[int, ...]:
        sources = sources_of(origin)
        company = max((self._company[each.argument] for each in sources if each.is_held), default=0)
        is_as_given = all(view.altered_by is None for view in origin.views)
        return any(is_fp8(each.dtype) for each in sources), company, is_as_given
