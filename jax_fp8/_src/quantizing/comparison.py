"""`compare`: what quantizing cost at a model's outputs, and which weights cost most."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from jax_fp8._src.array.fp8_array import Fp8Array, is_fp8_array
from jax_fp8._src.core.tables import Row, Table, as_html, as_text
from jax_fp8._src.ir.tracing import is_array
from jax_fp8._src.quantizing.experiment import Experiment, Metric, worst_first
from jax_fp8._src.quantizing.running import require_values
from jax_fp8._src.quantizing.weights import named_leaves

_ROWS_SHOWN = 12


@dataclass(frozen=True)
class WeightError:
    """The cost at the outputs when this weight, or this leaf of a cache, is alone in FP8."""

    path: str
    shape: tuple[int, ...]
    error: float
    kl: float | None = None
    top1: float | None = None


@dataclass(frozen=True, repr=False)
class Comparison:
    # The worst first.
    weights: tuple[WeightError, ...]
    metric: str
    error: float
    # For a head's logits: the mean KL divergence, and the share of rows that keep their best token.
    kl: float | None = None
    top1: float | None = None

    def _page(self) -> list[str | Table]:
        shown, rest = self.weights[:_ROWS_SHOWN], self.weights[_ROWS_SHOWN:]
        summary = f"{self.metric} {self.error:.3g} with {len(self.weights)} in FP8"
        headings = ["weight", "shape", "error by itself"]
        rows = [[w.path, str(list(w.shape)), f"{w.error:.3g}"] for w in shown]
        if self.kl is not None:
            summary += f"; KL {self.kl:.3g}, top-1 agreement {self.top1:.1%}"
            headings += ["KL", "top-1"]
            rows = [[*x, f"{w.kl:.3g}", f"{w.top1:.1%}"] for x, w in zip(rows, shown, strict=True)]
        if rest:
            blanks = [""] * (len(headings) - 3)
            rows.append([f"{len(rest)} more", "", f"at most {rest[0].error:.3g}", *blanks])
        return [summary, Table(headings, [Row(cells, []) for cells in rows])]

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
    """Runs `fn(params, *args, **kwargs)`, the same with `params8`, and once for each FP8 leaf.

    The wide run gets a wide copy of any FP8 cache among the arguments. The error is relative, in
    the L2 norm, with each row of a head's logits less its mean; or else it is `metric(wide outputs,
    FP8 outputs)`. Two programs are compiled, however many weights there are.
    """
    require_values((params, params8, args, kwargs), "compare")
    quantized, paths = _newly_quantized(params, params8), named_leaves(params)[0]
    experiment = Experiment(fn, params, args, kwargs, metric)
    by_weight, by_cache = experiment.costs_by_weight(quantized), experiment.costs_by_cache()
    leaves = [WeightError(paths[i], quantized[i].shape, *cost) for i, cost in by_weight.items()]
    leaves += [WeightError(f"cache {x.path}", x.shape, *cost) for x, cost in by_cache.items()]
    leaves.sort(key=lambda leaf: worst_first(leaf.error))
    name = "relative L2 error" if metric is None else "error"
    return Comparison(tuple(leaves), name, *experiment.cost_of(params8))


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
