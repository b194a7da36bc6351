"""A model and its inputs, to be run with some of its weights and caches quantized."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jax_fp8._src.analysis.roles import Roles
from jax_fp8._src.array.fp8_array import Fp8Array, is_fp8_array
from jax_fp8._src.ir.arguments import Source
from jax_fp8._src.ir.tracing import Traced
from jax_fp8._src.quantizing import on_host
from jax_fp8._src.quantizing.measures import Cost, Output, cost_of
from jax_fp8._src.quantizing.progress import progress
from jax_fp8._src.quantizing.running import trace_to_repeat
from jax_fp8._src.quantizing.weights import named_leaves, placed_like, roles_of
from jax_fp8._src.quantizing.wide_caches import with_wide_caches
from jax_fp8._src.rewrite.api import run_traced
from jax_fp8._src.rewrite.settings import Settings

# Takes the wide model's outputs, and then the quantized one's.
Metric = Callable[[Any, Any], Any]


def worst_first(error: float) -> float:
    return -np.nan_to_num(error, nan=np.inf)


class Experiment:
    """Its runs leave the arguments' state as it was."""

    def __init__(
        self, fn: Callable[..., Any], params: Any, args: Any, kwargs: Any, metric: Metric | None
    ) -> None:
        if metric is not None and not callable(metric):
            raise TypeError(f"the metric must be a function of the two outputs; got {metric!r}")
        self._fn, self._params, self._args, self._kwargs = fn, params, args, kwargs
        self._metric = metric
        self._traced = traced = trace_to_repeat(fn, (params, *args), kwargs)
        roles = roles_of(traced, (params, *args), kwargs)
        self._outputs = _describe_outputs(traced, roles)
        caches = {var: x for var, x in roles.program.sources.items() if x.cache}
        self.caches = list(caches.values())

        def as_it_is(args: Sequence[Any], _: Any) -> list[Any]:
            return run_traced(Settings(), traced.jaxpr, args)

        self._run = jax.jit(with_wide_caches(roles.program.graph, list(caches)) or as_it_is)
        self._expected = self._wide({})

    def _wide(self, replacements: Mapping[int, Any], rounded: Source | None = None) -> Any:
        """The wide model's result, with these leaves replaced and this cache rounded."""
        args = jax.tree.leaves({**self._traced.inputs, **replacements})
        is_rounded = np.array([each is rounded for each in self.caches], bool)
        return self._traced.result(self._run(args, is_rounded))

    def _cost(self, result: Any) -> Cost:
        if self._metric is None:
            both = (jax.tree.leaves(x, is_leaf=is_fp8_array) for x in (self._expected, result))
            return cost_of(self._outputs, *both)
        error = self._metric(self._expected, result)
        if error is None or np.size(error) != 1:
            raise TypeError(f"the metric must return one number; got shape {np.shape(error)}")
        return Cost(float(np.asarray(error).item()))

    def cost_of(self, params8: Any) -> Cost:
        """On the kernels, and with the caches in FP8."""
        traced = trace_to_repeat(self._fn, (params8, *self._args), self._kwargs)
        run = jax.jit(functools.partial(run_traced, Settings(), traced.jaxpr))
        return self._cost(traced.result(run(traced.args)))

    def costs_by_weight(self, quantized: Mapping[int, Fp8Array]) -> dict[int, Cost]:
        """Each is widened again, so that the wide program serves them all."""
        costs = {}
        with progress("Comparing weights", len(quantized)) as advance:
            for i, q in quantized.items():
                wide = self._traced.inputs[i]
                rounded = placed_like(on_host.values_of(q).astype(wide.dtype), wide)
                costs[i] = self._cost(self._wide({i: rounded}))
                advance(1)
        return costs

    def costs_by_cache(self) -> dict[Source, Cost]:
        costs = {}
        with progress("Comparing caches", len(self.caches)) as advance:
            for cache in self.caches:
                costs[cache] = self._cost(self._wide({}, cache))
                advance(1)
        return costs

    def within(self, limit: float, quantized: Mapping[int, Fp8Array]) -> dict[int, Fp8Array]:
        """Those of the weights that can stay quantized, once the costliest are left out."""
        _, leaves, tree = named_leaves(self._params)

        def error_with(positions: list[int]) -> float:
            mixed = [quantized[i] if i in positions else x for i, x in enumerate(leaves)]
            return self.cost_of(tree.unflatten(mixed)).error

        if error_with(list(quantized)) <= limit:
            return dict(quantized)
        floor = error_with([]) if self.caches else self._cost(self._expected).error
        if not floor <= limit:
            cause = (
                "the error of the FP8 cache alone" if self.caches else "the wide model's own error"
            )
            raise ValueError(f"max_error is {limit}, but {cause} is {floor}")
        costs = self.costs_by_weight(quantized)
        ranked = sorted(costs, key=lambda i: worst_first(costs[i].error))
        # Errors do not add up exactly, so each count of wide weights is tried on the real program.
        too_few, enough = 0, len(ranked)
        while enough - too_few > 1:
            middle = (too_few + enough) // 2
            fits = error_with(ranked[middle:]) <= limit
            too_few, enough = (too_few, middle) if fits else (middle, enough)
        return {i: quantized[i] for i in ranked[enough:]}


def _describe_outputs(traced: Traced, roles: Roles) -> list[Output]:
    """For each leaf of the result."""
    graph = roles.program.graph
    described = [Output(roles.logits_axis(var), roles.is_state(var)) for var in graph.outputs]
    # A leaf that the jaxpr does not give is no array, or is an argument that came back as it was.
    places = traced.result_positions()
    return [Output(is_state=True) if i is None else described[i] for i in places]
