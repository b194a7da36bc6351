"""`quantize_params`."""

import math
import numbers
from collections.abc import Callable, Iterable
from typing import Any

import jax

from jax_fp8 import recipes
from jax_fp8._src.ir.tracing import trace
from jax_fp8.accuracy.calibration import calibrated
from jax_fp8.accuracy.choosing import Candidate, choose, warn_of_copied_tables
from jax_fp8.accuracy.comparison import Metric, Trial
from jax_fp8.accuracy.running import require_values
from jax_fp8.accuracy.weights import find_weights, named_leaves, rounded_to_nearest
from jax_fp8.recipes import Recipe
from jax_fp8.rewriter import selection


def quantize_params(
    fn: Callable[..., Any],
    params: Any,
    /,
    *args: Any,
    recipe: Recipe | str = "rowwise",
    where: Callable[[Candidate], bool] | None = None,
    prepack: bool = True,
    calibration: Iterable[tuple[Any, ...]] | None = None,
    max_error: float | None = None,
    error_metric: Metric | None = None,
    lookup_tables: bool = False,
    selection_version: int = selection.VERSIONS[-1],
    **kwargs: Any,
) -> Any:
    """`params` with each weight of a dot in `fn(params, *args, **kwargs)` quantized and prepacked.

    Tied tables, routers and low-rank adapters stay wide. `where` gets each `Candidate`, and
    decides instead. With `lookup_tables`, tables that are only looked up are candidates too.

    `calibration` yields tuples like `args`. Rounding then minimises each product's error on those.
    With `max_error`, the costliest weights stay wide until the error of `compare` on `args`, under
    `error_metric`, is within it.

    With `prepack=False` the leaves keep the weights' own axes, for code that maps or shards them.
    Abstract parameters, such as `jax.eval_shape`'s, give an abstract tree. `selection_version=1`
    quantizes routers and adapters too, to make the target for a tree that was stored so.
    """
    spec = recipes.resolve(recipe).weight
    _check_options(max_error, error_metric, selection_version)
    if calibration is not None:
        require_values(params, "calibration=")
    if max_error is not None:
        require_values((params, args, kwargs), "max_error=")
    paths, leaves, tree = named_leaves(params)
    weights = find_weights(trace(fn, (params, *args), kwargs), paths, selection_version)
    chosen = choose([each for each in weights if lookup_tables or "dot" in each.uses], where)
    if calibration is None and max_error is None:
        warn_of_copied_tables(chosen, weights)

    quantized = {weight: rounded_to_nearest(weight, spec, prepack) for weight in chosen}
    if calibration is not None:
        quantized = calibrated(fn, params, quantized, calibration, len(args), kwargs)
    by_position = {weight.position: q for weight, q in quantized.items()}
    if max_error is not None:
        by_position = Trial(fn, params, args, kwargs, error_metric).within(max_error, by_position)
    return jax.tree.unflatten(tree, [by_position.get(i, leaf) for i, leaf in enumerate(leaves)])


def _check_options(max_error: Any, error_metric: Any, version: Any) -> None:
    if version not in selection.VERSIONS:
        raise ValueError(f"selection_version must be one of {selection.VERSIONS}; got {version!r}")
    if max_error is None:
        if error_metric is not None:
            raise ValueError("error_metric is the measure for max_error, which was not given")
    elif not isinstance(max_error, numbers.Real | jax.Array):
        raise TypeError(f"max_error must be a number; got {max_error!r}")
    elif not 0 <= float(max_error) < math.inf:
        raise ValueError(f"max_error must be finite, and zero or more; got {max_error}")
