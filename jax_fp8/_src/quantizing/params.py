"""`quantize_params`."""

import math
import numbers
from collections.abc import Callable, Iterable
from typing import Any

import jax

from jax_fp8._src.array.fp8_array import is_fp8_array
from jax_fp8._src.core import recipes
from jax_fp8._src.core.formats import E3M4
from jax_fp8._src.core.recipes import Recipe, Spec
from jax_fp8._src.ir.tracing import trace
from jax_fp8._src.ops import quantization
from jax_fp8._src.quantizing.calibration import calibrated
from jax_fp8._src.quantizing.choosing import Candidate, choose
from jax_fp8._src.quantizing.experiment import Experiment, Metric
from jax_fp8._src.quantizing.running import require_values
from jax_fp8._src.quantizing.weights import find_weights, named_leaves, roles_of, rounded_to_nearest


def quantize_params(
    fn: Callable[..., Any],
    params: Any,
    /,
    *args: Any,
    recipe: Recipe | Spec | str = "rowwise",
    where: Callable[[Candidate], bool] | None = None,
    prepack: bool = True,
    calibration: Iterable[tuple[Any, ...]] | None = None,
    max_error: float | None = None,
    error_metric: Metric | None = None,
    lookup_tables: bool = False,
    **kwargs: Any,
) -> Any:
    """`params` with each layer's weight in `fn(params, *args, **kwargs)` quantized and prepacked.

    By default it takes dense and expert layers. Heads, tables, routers, adapters and any other
    weight of a dot stay wide. `where` gets each `Candidate`, and decides instead. With
    `lookup_tables`, tables that are only looked up are candidates too.

    On a CPU, use `recipe="e3m4"`. It is the most accurate, and takes heads and tied tables too.
    Under any recipe, a head is rounded around its mean row, which it keeps as its offset.

    `calibration` yields tuples like `args`. Rounding then minimises each product's error on those.
    With `max_error`, the costliest weights stay wide until the error of `compare` on `args`, under
    `error_metric`, is within it.

    Weights that are Fp8Arrays already are only prepacked. With `prepack=False`, none is.
    Abstract parameters, such as `jax.eval_shape`'s, give an abstract tree.
    """
    spec = recipes.weight_spec(recipe)
    _check_options(max_error, error_metric)
    if calibration is not None:
        require_values(params, "calibration=")
    if max_error is not None:
        require_values((params, args, kwargs), "max_error=")
    paths, leaves, tree = named_leaves(params)
    traced = trace(fn, (params, *args), kwargs)
    roles = roles_of(traced, (params, *args), kwargs)
    weights = find_weights(traced, roles, paths, takes_heads=spec.dtype == E3M4)
    wide = [each for each in weights if not is_fp8_array(each.value)]
    chosen = choose([each for each in wide if lookup_tables or "dot" in each.uses], where)

    quantized = {weight: rounded_to_nearest(weight, spec, prepack) for weight in chosen}
    if calibration is not None:
        quantized = calibrated(fn, params, quantized, calibration, len(args), kwargs)
    by_position = {weight.position: q for weight, q in quantized.items()}
    if max_error is not None:
        by_position = Experiment(fn, params, args, kwargs, error_metric).within(
            max_error, by_position
        )
    for each in weights:
        if prepack and is_fp8_array(each.value):
            by_position[each.position] = quantization.prepack(each.value, each.contracting)
    return jax.tree.unflatten(tree, [by_position.get(i, leaf) for i, leaf in enumerate(leaves)])


def _check_options(max_error: Any, error_metric: Any) -> None:
    if max_error is None:
        if error_metric is not None:
            raise ValueError("error_metric is the measure for max_error, which was not given")
    elif not isinstance(max_error, numbers.Real | jax.Array):
        raise TypeError(f"max_error must be a number; got {max_error!r}")
    elif not 0 <= float(max_error) < math.inf:
        raise ValueError(f"max_error must be finite, and zero or more; got {max_error}")
