"""The one result of the analysis: what each dot and each weight is, and what the default does.

`quantize_params`, `autocast`, `explain` and `compare` all read it.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from jax_fp8._src.analysis import policy
from jax_fp8._src.analysis.factors import Factors, factors_of
from jax_fp8._src.analysis.heads import logits_axis
from jax_fp8._src.analysis.operands import read_operands
from jax_fp8._src.analysis.uses import Uses, find_uses
from jax_fp8._src.core import jax_internals
from jax_fp8._src.ir.arguments import Source
from jax_fp8._src.ir.graph import Node, Var
from jax_fp8._src.ir.program import Program, floating, nearby
from jax_fp8._src.ir.traits import Trait, having
from jax_fp8._src.primitives.contraction import LHS, RHS

_TRANSCENDENTAL = having(Trait.TRANSCENDENTAL)
_KEEP_STATE = having(Trait.MOVES | Trait.WRITES) - {"gather"} | {"fp8_dequantize"}


@dataclass(frozen=True)
class Role:
    """Of one dot. A backward product has that of the product whose gradient it is."""

    # Why the default leaves it wide. Empty for a dense or an expert layer.
    reason: str
    # Whether a scale of it might span tokens, and so carry later ones into earlier outputs.
    mixes_tokens: bool = False
    weights: tuple[Source, ...] = ()
    side: int = RHS
    # If not, the weight's side may hold the tokens after all.
    is_certain: bool = False
    # The operands that may be gradients. A forward product has none.
    gradients: tuple[int, ...] = ()

    @property
    def path(self) -> str:
        return self.weights[0].path if self.weights else ""


class Twins:
    """Finds the role of a dot that a derivative repeats or transposes, by the dot's form."""

    def __init__(self, roles: Iterable[tuple[Node, Role]] = ()) -> None:
        self._by_key: dict[Any, Role] = {}
        for node, role in roles:
            self.add(node, role)

    def add(self, node: Node, role: Role) -> None:
        """Of several that look alike, the one that may be rounded least stands for them all."""
        for key in (*_same_form(node), *_same_sizes(node), "any"):
            both = self._by_key.get(key, role), role
            self._by_key[key] = max(both, key=lambda x: (x.mixes_tokens, bool(x.reason)))

    def find(self, keys: Iterable[Any]) -> Role | None:
        return next((self._by_key[key] for key in keys if key in self._by_key), None)


def _factors(node: Node) -> Factors:
    factors = factors_of(node)
    assert factors is not None
    return factors


def _same_form(node: Node) -> list[Any]:
    factors = _factors(node)
    contraction = factors.contraction
    form = factors.shape(LHS), factors.shape(RHS), contraction.contracting, contraction.batch
    return [(node.source, form), form]


def _same_sizes(node: Node) -> list[Any]:
    """JAX gives a transposed dot the original's line, and its names within `transpose(...)`."""
    sizes, source = _factors(node).sizes(), node.source
    names = jax_internals.without_transformations(str(node.name_stack))
    return [(names, source, sizes), (source, sizes), sizes]


class Roles:
    def __init__(self, program: Program) -> None:
        self.program = program
        program.backward -= _recomputed(program)
        self._reading = read_operands(program)
        self.operands = self._reading.dots
        self.uses: Mapping[Source, Uses] = find_uses(self._reading)
        self._policy = policy.Policy(self._reading, self.uses)

        forward = [node for node in self._reading.dots if node not in program.backward]
        own = {node: self._policy.reason(node) for node in forward}
        # A weight that must stay wide in one dot does so in all of them.
        self.reasons = {source: _verdict(uses, own) for source, uses in self.uses.items()}
        self.dots = {node: self._role(node, reason) for node, reason in own.items()}
        if backward := [node for node in self._reading.dots if node in program.backward]:
            self._add_backward(backward)

    def _role(self, node: Node, reason: str, *, is_backward: bool = False) -> Role:
        each = self._reading.dots[node]
        weights = tuple(view.source for view in each.weights)
        reason = reason or next(filter(None, map(self.reasons.get, weights)), "")
        mixes_tokens = not is_backward and self._policy.mixes_tokens(node)
        is_certain = each.choice.is_certain and not mixes_tokens
        return Role(reason, mixes_tokens, weights, each.side, is_certain)

    def _add_backward(self, dots: Sequence[Node]) -> None:
        twins = Twins(self.dots.items())
        # If nothing needs a forward product's result, its input's gradient still shows the weight.
        for node in sorted(dots, key=lambda node: not self._reading.dots[node].is_layer):
            role = twins.find(_same_sizes(node))
            if role is None:
                reason = self._policy.reason(node, is_backward=True)
                twins.add(node, role := self._role(node, reason, is_backward=True))
            self.dots[node] = replace(role, side=RHS, is_certain=False, gradients=(LHS, RHS))

    def is_head(self, source: Source) -> bool:
        return any(use.node in self._policy.heads for use in self.uses[source].dots)

    def reason_for_a_head(self, source: Source) -> str:
        """Why even a recipe that takes heads leaves this one wide, if it does."""
        uses = self.uses[source]
        forward = (use.node for use in uses.dots if use.node not in self.program.backward)
        return _verdict(uses, {node: self._policy.reason_for_a_head(node) for node in forward})

    def is_state(self, output: Var) -> bool:
        """Whether it is an argument, at most moved and written to, as a returned cache is."""

        def target(node: Node) -> Sequence[Var]:
            return node.inputs[:1] if node.name in _KEEP_STATE else ()

        behind = nearby(self.program.upstream([output], target))
        # A buffer that the function makes for its results begins as a broadcast scalar.
        return all(any(var.shape for var in target(node)) for node in behind)

    def logits_axis(self, output: Var) -> int | None:
        return logits_axis(self._reading, self._policy.heads, output)


def _verdict(uses: Uses, own: Mapping[Node, str]) -> str:
    """A penalty on a weight, or a second use that is computed from it, does not keep it wide."""
    reasons = [own[use.node] for use in uses.dots if use.node in own and not use.view.altered_by]
    in_layers = [reason for reason in reasons if reason != policy.NO_DATA]
    if policy.TIED in in_layers:
        return policy.TIED
    return next(filter(None, in_layers or reasons), "")


def _recomputed(program: Program) -> set[Node]:
    """The steps of a finished gradient that compute forward values again, as a custom rule's may.

    A backward pass is linear in its gradients, so what reaches `exp` or the like is not one.
    """
    backward = program.backward
    ends = [var for node in backward if node.name in _TRANSCENDENTAL for var in node.inputs]
    behind = program.upstream(ends, lambda node: floating(node.inputs) if node in backward else ())
    return backward.intersection(behind)


class WithinRule(NamedTuple):
    """A custom rule is traced apart from its function, whose dots give the rule's their roles."""

    twins: Twins
    # For a backward rule, how many of the last inputs are gradients.
    gradients: int = 0

    def roles(self, program: Program) -> dict[Node, Role]:
        inputs = program.graph.inputs
        given = inputs[len(inputs) - self.gradients :]
        gradients = program.reached_from(given)
        return {
            node: self._role(node, [side for side in (LHS, RHS) if x.operands[side] in gradients])
            for node in program.nodes
            if (x := factors_of(node)) is not None
        }

    def _role(self, node: Node, gradients: Sequence[int]) -> Role:
        same = None if gradients else self.twins.find(_same_form(node))
        if same is not None:
            return same
        if not self.gradients:
            # Its result may be the function's own, and nothing shows that it keeps tokens apart.
            return Role(policy.UNMATCHED, mixes_tokens=True)
        role = self.twins.find([*_same_sizes(node), "any"]) or Role(policy.UNMATCHED)
        return replace(role, side=RHS, is_certain=False, gradients=tuple(gradients))
