"""What a rewrite has been asked to do."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from jax_fp8._src.ir.graph import Graph, Node
from jax_fp8.recipes import Recipe
from jax_fp8.rewriter.report import DotReport, Widening
from jax_fp8.rewriter.roles import Roles
from jax_fp8.rewriter.work import times_run

# M * N * K. Below this, quantizing costs more than an FP8 product can save.
AUTOCAST_THRESHOLD = 2**26

ShapePair = tuple[tuple[int, ...], tuple[int, ...]]


@dataclass(frozen=True)
class DotInfo:
    """What `autocast`'s `where` is told about a dot."""

    shapes: ShapePair
    name: str
    source: str
    # Whether it is one of attention's own, which by default stay wide.
    attention: bool = False


@dataclass(frozen=True)
class Settings:
    strict: bool = False
    recipe: Recipe | None = None
    where: Callable[[DotInfo], bool] | None = None
    report: list[DotReport] | None = None
    widenings: list[Widening] | None = None

    # Whether the whole function has an FP8 dot, which lets its few-row bf16 dots use the kernels.
    has_fp8_dots: Callable[[], bool] = lambda: False
    # Of the whole function's dots, if there is a recipe.
    roles: Roles | None = None
    # The names of the loops and calls around the present jaxpr.
    scope: str = ""
    # How often those run it.
    repeats: int = 1
    # For the report: what to say of a dot that has no FP8, if not to quantize its weight.
    advice: Mapping[Node, str] = field(default_factory=dict, compare=False)

    def replace(self, **changes: Any) -> "Settings":
        return dataclasses.replace(self, **changes)

    def only_casting(self) -> "Settings":
        return Settings(recipe=self.recipe, where=self.where, scope=self.scope)

    def for_graph(self, graph: Graph) -> "Settings":
        return self if self.recipe is None else self.replace(roles=Roles(graph))

    def full_name(self, node: Node) -> str:
        return "/".join(filter(None, (self.scope, str(node.name_stack))))

    def inside(self, node: Node) -> "Settings":
        return self.replace(scope=self.full_name(node), repeats=self.repeats * times_run(node.eqn))
