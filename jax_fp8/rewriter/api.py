"""`rewrite`, `autocast` and `explain`."""

import functools
import os
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
from jax.extend import source_info_util

from jax_fp8 import compat, recipes
from jax_fp8.array import is_fp8_array
from jax_fp8.primitives.frozen import freeze
from jax_fp8.recipes import Recipe
from jax_fp8.rewriter.derivatives import rules_for, run_rewritten
from jax_fp8.rewriter.equations import all_equations, touches_fp8
from jax_fp8.rewriter.interpreter import interpret
from jax_fp8.rewriter.report import DotReport, Report, Widening
from jax_fp8.rewriter.settings import DotInfo, Settings
from jax_fp8.rewriter.tracing import trace

P = ParamSpec("P")
R = TypeVar("R")

# A dot's source is the user's line, and not ours.
source_info_util.register_exclusion(os.path.dirname(os.path.dirname(__file__)) + os.sep)


def _transformed(fn: Callable[P, R], settings: Settings) -> Callable[P, R]:
    if not callable(fn):
        raise TypeError(f"expected a function to transform; got {type(fn).__name__}")

    @functools.wraps(fn, updated=())
    def rewritten(*args: P.args, **kwargs: P.kwargs) -> R:
        freeze(list(filter(is_fp8_array, jax.tree.leaves((args, kwargs), is_leaf=is_fp8_array))))
        traced = trace(fn, args, kwargs)
        if settings.recipe is None and not touches_fp8(all_equations(traced.jaxpr)):
            outputs = jax.core.eval_jaxpr(*compat.open_jaxpr(traced.jaxpr), *traced.args)
        else:
            outputs = run_rewritten(settings, traced.jaxpr, traced.args)
        return traced.finish(outputs)

    return rewritten


def rewrite(fn: Callable[P, R], *, strict: bool = False) -> Callable[P, R]:
    """`fn` with its FP8 dots, scales, epilogues, attention and reductions on the kernels.

    It never quantizes anything that `fn` did not. Fp8Array arguments reach `fn` as ordinary arrays.
    A cache from `quantize_cache` is written in place, and comes back as a cache. With `strict`, a
    dot that has an FP8 source and stays unfused raises RewriteError, as does widening a cache.
    """
    return _transformed(fn, Settings(strict=strict))


def autocast(
    fn: Callable[P, R],
    recipe: Recipe | str = "rowwise",
    *,
    where: Callable[[DotInfo], bool] | None = None,
) -> Callable[P, R]:
    """`rewrite`, and wide operands are quantized by `recipe` too. Put it inside `jax.grad`.

    By default it skips dots with batch axes, and dots with M * N * K under 2**26. `where` gets each
    dot's `.shapes`, `.name` and `.source`, and decides instead.
    """
    return _transformed(fn, Settings(recipe=recipes.resolve(recipe), where=where))


def explain(
    fn: Callable[..., Any],
    recipe: Recipe | str | None = None,
    *,
    where: Callable[[DotInfo], bool] | None = None,
) -> Callable[..., Report]:
    """Reports what `rewrite`, or `autocast` with `recipe`, does to each dot. Nothing runs."""
    chosen = None if recipe is None else recipes.resolve(recipe)

    def explained(*args: Any, **kwargs: Any) -> Report:
        dots: list[DotReport] = []
        widenings: list[Widening] = []
        traced = trace(fn, args, kwargs)
        settings = Settings(recipe=chosen, where=where, report=dots, widenings=widenings)
        rules = rules_for(traced.jaxpr)
        jax.eval_shape(functools.partial(interpret, rules, settings, traced.jaxpr), traced.args)
        return Report(tuple(dots), tuple(widenings))

    return explained
