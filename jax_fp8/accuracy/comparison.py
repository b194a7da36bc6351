"""`compare`: what quantizing cost at a model's outputs, and which weights cost most."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_fp8._src.ir.tracing import is_array
from jax_fp8.accuracy import on_host
from jax_fp8.accuracy.progress import progress
from jax_fp8.accuracy.running import require_values, trace_to_repeat
from jax_fp8.accuracy.weights import named_leaves, placed_like
from jax_fp8.array import Fp8Array, is_fp8_array
from jax_fp8.rewriter.api import run_traced
from jax_fp8.rewriter.settings import Settings
from jax_fp8.tables import Row, Table, as_html, as_text

# Takes the wide model's outputs, and then the quantized one's.
Metric = Callable[[Any, Any], Any]

_ROWS_SHOWN = 12
# Models mask a logit with -10000 or less, which bf16 rounds to this.
_MASKED = -9984


@dataclass(frozen=True)
class WeightError:
    """The error at the outputs when this weight alone is quantized."""

    path: str
    shape: tuple[int, ...]
    error: float


@dataclass(frozen=True, repr=False)
class Comparison:
    error: float
    # The worst first.
    weights: tuple[WeightError, ...]
    metric: str

    def _page(self) -> list[str | Table]:
        shown, rest = self.weights[:_ROWS_SHOWN], self.weights[_ROWS_SHOWN:]
        rows = [Row([w.path, str(list(w.shape)), f"{w.error:.3g}"], []) for w in shown]
        if rest:
            rows.append(Row([f"{len(rest)} more", "", f"at most {rest[0].error:.3g}"], []))
        summary = f"{self.metric} {self.error:.3g} with {len(self.weights)} in FP8"
        return [summary, Table(("weight", "shape", "error by itself"), rows)]

    def __repr__(self) -> str:
        return as_text(self._page())

    def _repr_html_(self) -> str:
        return as_html(self._page())


def compare(
    fn: Callable[..., Any],
    params: Any,
    params8: Any,
    /,
    *args: Any,
    metric: Metric | None = None,
    **kwargs: Any,
) -> Comparison:
    """Runs `fn(params, *args, **kwargs)`, the same with `params8`, and once for each FP8 weight.

    The error is relative, in the L2 norm over all floating outputs, or else `metric(wide outputs,
    FP8 outputs)`. Two programs are compiled, however many weights there are.
    """
    require_values((params, params8, args, kwargs), "compare")
    quantized = _newly_quantized(params, params8)
    trial = Trial(fn, params, args, kwargs, metric)
    paths, errors = named_leaves(params)[0], trial.errors_by_weight(quantized)
    weights = tuple(WeightError(paths[i], quantized[i].shape, errors[i]) for i in errors)
    name = "relative L2 error" if metric is None else "error"
    return Comparison(trial.error_of(params8), weights, name)


def _newly_quantized(params: Any, params8: Any) -> dict[int, Fp8Array]:
    """By their positions among the leaves."""
    (paths, wide, _), (paths8, narrow, _) = named_leaves(params), named_leaves(params8)
    if paths != paths8:
        differing = sorted(set(paths) ^ set(paths8)) or ["the order of their leaves"]
        raise ValueError(f"params and params8 must be the same tree, but differ in {differing[0]}")
    for path, a, b in zip(paths, wide, narrow, strict=True):
        if is_fp8_array(a) and not is_fp8_array(b):
            raise ValueError(f"{path} is FP8 in params and wide in params8; pass the wide first")
        if (is_array(a) or is_fp8_array(a)) and a.shape != np.shape(b):
            raise ValueError(f"{path} is {a.shape} in params and {np.shape(b)} in params8")
    return {i: x for i, x in enumerate(narrow) if is_fp8_array(x) and not is_fp8_array(wide[i])}


def relative_error(expected: Any, actual: Any) -> float:
    """An infinity or a masked logit that both have would hide all else, and is left out."""
    expected, actual = (jax.tree.leaves(x, is_leaf=is_fp8_array) for x in (expected, actual))
    pairs = [(a, b) for a, b in zip(expected, actual, strict=True) if _has_numbers(a)]
    if not pairs:
        raise ValueError("the function has no floating output to compare; pass a metric")
    difference = size = 0.0
    for pair in pairs:
        for a, b in zip(*map(on_host.in_pieces, pair), strict=True):
            is_masked = (a == b) & (np.isinf(a) | (a.real <= _MASKED))
            a, b = a[~is_masked], b[~is_masked]
            with np.errstate(invalid="ignore"):
                difference += float(np.linalg.norm(a - b)) ** 2
            size += float(np.linalg.norm(a)) ** 2
    if difference == 0:
        return 0.0
    return math.sqrt(difference / size) if size else math.inf * difference


def _has_numbers(x: Any) -> bool:
    return (is_array(x) or is_fp8_array(x)) and jnp.issubdtype(x.dtype, jnp.inexact)


class _Program:
    """A rewritten function, compiled once. It leaves its arguments' state as it was."""

    def __init__(self, fn: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self._traced = trace_to_repeat(fn, args, kwargs)
        self._run = jax.jit(functools.partial(run_traced, Settings(), self._traced.jaxpr))
        self.inputs = self._traced.inputs

    def __call__(self, replacements: Mapping[int, Any]) -> Any:
        return self._traced.result(self._run(jax.tree.leaves({**self.inputs, **replacements})))


class Trial:
    """A model and its inputs, to be run with some of its weights quantized."""

    def __init__(
        self, fn: Callable[..., Any], params: Any, args: Any, kwargs: Any, metric: Metric | None
    ) -> None:
        if metric is not None and not callable(metric):
            raise TypeError(f"the metric must be a function of the two outputs; got {metric!r}")
        self._fn, self._params, self._args, self._kwargs = fn, params, args, kwargs
        self._metric = metric or relative_error
        self._wide = _Program(fn, (params, *args), kwargs)
        self._expected = self._wide({})

    def _error(self, outputs: Any) -> float:
        error = self._metric(self._expected, outputs)
        if error is None or np.size(error) != 1:
            raise TypeError(f"the metric must return one number; got shape {np.shape(error)}")
        return float(np.asarray(error).item())

    def error_of(self, params8: Any) -> float:
        return self._error(_Program(self._fn, (params8, *self._args), self._kwargs)({}))

    def errors_by_weight(self, quantized: Mapping[int, Fp8Array]) -> dict[int, float]:
        """The worst first. Each is widened again, so that the wide program serves them all."""
        errors = {}
        with progress("Comparing weights", len(quantized)) as advance:
            for i, q in quantized.items():
                wide = self._wide.inputs[i]
                rounded = placed_like(on_host.values_of(q).astype(wide.dtype), wide)
                errors[i] = self._error(self._wide({i: rounded}))
                advance(1)
        return dict(sorted(errors.items(), key=lambda each: -np.nan_to_num(each[1], nan=np.inf)))

    def within(self, limit: float, quantized: Mapping[int, Fp8Array]) -> dict[int, Fp8Array]:
        """Those of the weights that can stay quantized, once the costliest are left out."""
        _, leaves, tree = named_leaves(self._params)

        def fits(positions: list[int]) -> bool:
            mixed = [quantized[i] if i in positions else x for i, x in enumerate(leaves)]
            return self.error_of(tree.unflatten(mixed)) <= limit

        if fits(list(quantized)):
            return dict(quantized)
        if not (floor := self._error(self._expected)) <= limit:
            raise ValueError(f"max_error is {limit}, but the wide model's own error is {floor}")
        ranked = list(self.errors_by_weight(quantized))
        # Errors do not add up exactly, so each count of wide weights is tried on the real program.
        too_few, enough = 0, len(ranked)
        while enough - too_few > 1:
            middle = (too_few + enough) // 2
            too_few, enough = (too_few, middle) if fits(ranked[middle:]) else (middle, enough)
        return {i: quantized[i] for i in ranked[enough:]}
