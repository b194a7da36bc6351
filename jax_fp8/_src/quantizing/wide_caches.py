"""Runs a model with its FP8 caches wide, or with what is written to some of them rounded.

Which are rounded is an argument, so one compiled program serves them all.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from jax_fp8._src.analysis.fp8_flow import Provenances, find_provenances
from jax_fp8._src.ir.graph import Graph, Node, Var
from jax_fp8._src.ir.propagate import Transfer, propagate
from jax_fp8._src.ir.traits import WRITES
from jax_fp8._src.primitives.quantize import dequantize
from jax_fp8._src.rewrite import lookback
from jax_fp8._src.rewrite.interpreter import Rules, evaluate
from jax_fp8._src.rewrite.settings import Settings
from jax_fp8._src.rewrite.values import Step

# The steps that put new vectors in a cache.
_ADDING = (*WRITES, "concatenate", "stack")


def with_wide_caches(graph: Graph, caches: Sequence[Var]) -> Callable[..., list[Any]] | None:
    """A function of the graph's inputs, and of a truth for each of `caches`: whether to round it.

    None if the graph has no cache. One that the function makes for itself stays wide.
    """
    provenances = find_provenances(graph, 0)
    if not any(each.cache for each in provenances.values()):
        return None
    numbers = {var: frozenset([i]) for i, var in enumerate(caches)}
    inputs = [numbers.get(var, frozenset()) for var in graph.inputs]
    owners = propagate(graph, _Owners(provenances), inputs)

    def run(args: Sequence[Any], is_rounded: Array) -> list[Any]:
        def add_vectors(settings: Settings, step: Step) -> list[Array] | None:
            form, owner = provenances[step.output].cache, sorted(owners[step.output])
            if form is None or not owner:
                return None
            # The vectors that were there already round to themselves.
            (wide,) = lookback.compute(step)
            rounded = dequantize(form.quantize(wide))
            return [jnp.where(jnp.stack([is_rounded[i] for i in owner]).any(), rounded, wide)]

        rules = Rules(dict.fromkeys(_ADDING, add_vectors), False, enters=lambda *_: True)
        return evaluate(rules, graph, args)

    return run


class _Owners(Transfer[frozenset[int]]):
    """For each variable that is a cache, the arguments that it continues."""

    def __init__(self, provenances: Provenances) -> None:
        self._provenances = provenances

    def constant(self, var: Var, value: Any) -> frozenset[int]:
        return frozenset()

    def step(self, node: Node, inputs: Sequence[frozenset[int]]) -> Sequence[frozenset[int]]:
        if node.name == "optimization_barrier":
            return inputs
        owners = frozenset[int]().union(*inputs)
        return [owners if self._provenances[var].cache else frozenset() for var in node.outputs]

    def join(self, node: Node, first: frozenset[int], second: frozenset[int]) -> frozenset[int]:
        return first | second
