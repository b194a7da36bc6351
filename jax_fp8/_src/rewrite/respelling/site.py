"""What a respelling is told, and what it gives."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from jax_fp8._src.analysis.axes import Makers
from jax_fp8._src.core import compat
from jax_fp8._src.ir.graph import Graph, Var
from jax_fp8._src.ir.traits import Trait, having
from jax_fp8._src.primitives.cache_form import CacheForm

# More steps than this make no mask or index that is worth evaluating.
_MOST_STEPS = 16
_IDLE = having(Trait.IDLE)
_SIMPLE = (having(Trait.MOVES | Trait.EPILOGUE) - {"all_gather"}) | {"iota"}


class Spelling(NamedTuple):
    """A JAX function that gives a node's result from these variables."""

    function: Callable[..., Any]
    inputs: Sequence[Var]


@dataclass(frozen=True)
class Site:
    """A graph as it was written."""

    graph: Graph
    makers: Makers
    # For each variable that would be a cache if every step before it had been respelled.
    forms: Mapping[Var, CacheForm | None]

    def known(self, var: Var) -> Any:
        """Its value, if it comes from constants alone. Otherwise None."""
        values: dict[Var, Any] = {}
        waiting, steps = [var], 0
        while waiting:
            each = waiting[-1]
            node = self.makers.get(each)
            if node is None or each in values:
                values.setdefault(each, self.graph.constants.get(each))
                if isinstance(values[waiting.pop()], jax.core.Tracer | None):
                    return None
            elif node.name not in _SIMPLE:
                return None
            elif missing := [x for x in node.inputs if x not in values]:
                if (steps := steps + 1) > _MOST_STEPS:
                    return None
                waiting += missing
            elif node.name in _IDLE:
                values[each] = values[node.inputs[0]]
            else:
                with jax.ensure_compile_time_eval():
                    results = compat.bind_again(node.eqn, [values[x] for x in node.inputs])
                values.update(zip(node.outputs, results, strict=True))
        return values[var]
