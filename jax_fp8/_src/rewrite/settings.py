"""What a rewrite has been asked to do."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from jax_fp8._src.analysis.roles import Role, Roles, Twins, WithinRule
from jax_fp8._src.core.recipes import Recipe, resolve
from jax_fp8._src.ir.arguments import Source
from jax_fp8._src.ir.graph import Graph, Node
from jax_fp8._src.ir.program import Program
from jax_fp8._src.ir.work import counted_steps, times_run
from jax_fp8._src.rewrite.ledger import Ledger

ShapePair = tuple[tuple[int, ...], tuple[int, ...]]


@dataclass(frozen=True)
class DotInfo:
    """What `autocast`'s `where` is told about a dot."""

    shapes: ShapePair
    name: str
    source: str
    # Whether it mixes tokens, as attention's own dots do.
    attention: bool
    # Why the default leaves it wide. Empty if that quantizes it.
    reason: str
    # Its weight's, if that is an argument. Otherwise it is empty.
    path: str

    @property
    def default(self) -> bool:
        """Whether it would be quantized with no `where`."""
        return not self.reason


@dataclass(frozen=True)
class Casting:
    """What `autocast` was asked, and what it knows of the function."""

    recipe: Recipe
    where: Callable[[DotInfo], bool] | None = None
    mix_tokens: bool = False
    saves_fp8: bool = False
    # For each input of the function's jaxpr.
    arguments: Sequence[Source | None] = ()
    within_rule: WithinRule | None = None

    @classmethod
    def checked(
        cls, recipe: Recipe | str, where: Any, mix_tokens: bool, save: Any = None
    ) -> "Casting":
        if where is not None and not callable(where):
            raise TypeError(f"where must be a function of a dot's description; got {where!r}")
        if save is not None and not (isinstance(save, str) and save == "fp8"):
            raise ValueError(f'save must be None or "fp8"; got {save!r}')
        return cls(resolve(recipe), where, mix_tokens, save is not None)

    def roles_in(self, graph: Graph, scope: str) -> Mapping[Node, Role]:
        if self.within_rule is not None:
            return self.within_rule.roles(Program(graph, (), scope))
        return Roles(Program(graph, self.arguments, scope)).dots


@dataclass(frozen=True)
class Settings:
    strict: bool = False
    casting: Casting | None = None
    # Only for the user's own `rewrite`. In one pass of a derivative it would only take memory.
    lifts_weights: bool = False
    # Where `explain` collects what the walk finds.
    ledger: Ledger | None = None

    # The shape and dtype of each cache among the arguments, for `strict` and `explain`.
    cache_types: frozenset[Any] = frozenset()

    # Whether the whole function has an FP8 dot, which lets its few-row bf16 dots use the kernels.
    has_fp8_dots: Callable[[], bool] = lambda: False
    # Of the whole function's dots, under a recipe and for `explain`.
    roles: Mapping[Node, Role] = field(default_factory=dict, compare=False)
    # What `where` has said of each, so that it is asked once.
    answers: dict[Node, bool] = field(default_factory=dict, compare=False)
    # The names of the loops and calls around the present jaxpr.
    scope: str = ""
    # How often those run it.
    repeats: int = 1

    @property
    def recipe(self) -> Recipe | None:
        return None if self.casting is None else self.casting.recipe

    def replace(self, **changes: Any) -> "Settings":
        return dataclasses.replace(self, **changes)

    def only_casting(self) -> "Settings":
        return Settings(casting=self.casting, scope=self.scope)

    def for_graph(self, graph: Graph) -> "Settings":
        if self.casting is None:
            return self
        return self.replace(roles=self.casting.roles_in(graph, self.scope), answers={})

    def for_rule_of(self, call: Node) -> "Settings":
        """For a call with a derivative rule, which is traced again by itself."""
        if self.casting is None:
            return self
        inside = (node for body in call.inner_bodies() for node, _ in counted_steps(body.graph))
        rule = WithinRule(Twins((node, self.roles[node]) for node in inside if node in self.roles))
        return self.replace(casting=dataclasses.replace(self.casting, within_rule=rule), roles={})

    def for_backward_rule(self, gradients: int) -> "Settings":
        """For a jaxpr whose last inputs are so many gradients."""
        if self.casting is None or self.casting.within_rule is None:
            return self
        rule = self.casting.within_rule._replace(gradients=gradients)
        return self.replace(casting=dataclasses.replace(self.casting, within_rule=rule))

    def full_name(self, node: Node) -> str:
        return "/".join(filter(None, (self.scope, str(node.name_stack))))

    def inside(self, node: Node) -> "Settings":
        return self.replace(scope=self.full_name(node), repeats=self.repeats * times_run(node.eqn))
