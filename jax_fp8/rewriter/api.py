"""`rewrite`, `autocast` and `explain`."""

import functools
import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
from jax.extend import source_info_util

from jax_fp8 import compat, recipes
from jax_fp8._src.ir.equations import all_equations, touches_fp8
from jax_fp8._src.ir.graph import Graph
from jax_fp8._src.ir.tracing import trace
from jax_fp8.array import is_fp8_array
from jax_fp8.primitives.frozen import freeze
from jax_fp8.recipes import Recipe
from jax_fp8.rewriter.derivatives import rules_for, run_rewritten
from jax_fp8.rewriter.interpreter import interpret_graph
from jax_fp8.rewriter.inventory import Inventory
from jax_fp8.rewriter.report import DotReport, Report, Widening
from jax_fp8.rewriter.settings import DotInfo, Settings
from jax_fp8.rewriter.work import counted_steps, heavy_steps

P = ParamSpec("P")
R = TypeVar("R")

_NOTHING_TO_CHECK = (
    "rewrite(strict=True) found no FP8 in this function, which therefore runs unchanged. Pass it "
    "the parameters that jax_fp8.quantize_params returns; jax_fp8.explain says why each is wide."
)

# A dot's source is the user's line, and not ours.
source_info_util.register_exclusion(os.path.dirname(os.path.dirname(__file__)) + os.sep)


def run_traced(settings: Settings, closed: Any, args: Sequence[Any]) -> list[Any]:
    """A jaxpr with no FP8 and no recipe runs as it is."""
    if settings.recipe is not None or touches_fp8(all_equations(closed)):
        return run_rewritten(settings, closed, args)
    if settings.strict:
        warnings.warn(_NOTHING_TO_CHECK, stacklevel=3)
    return jax.core.eval_jaxpr(*compat.open_jaxpr(closed), *args)


def _transformed(fn: Callable[P, R], settings: Settings) -> Callable[P, R]:
    if not callable(fn):
        raise TypeError(f"expected a function to transform; got {type(fn).__name__}")

    @functools.wraps(fn, updated=())
    def rewritten(*args: P.args, **kwargs: P.kwargs) -> R:
        freeze(list(filter(is_fp8_array, jax.tree.leaves((args, kwargs), is_leaf=is_fp8_array))))
        traced = trace(fn, args, kwargs)
        return traced.finish(run_traced(settings, traced.jaxpr, traced.args))

    return rewritten


def rewrite(fn: Callable[P, R], *, strict: bool = False) -> Callable[P, R]:
    """`fn` with its FP8 dots, scales, epilogues, attention and reductions on the kernels.

    It never quantizes anything that `fn` did not. Fp8Array arguments reach `fn` as ordinary arrays.
    A cache from `quantize_cache` is written in place, and comes back as a cache. With `strict`, a
    dot that has an FP8 source and stays unfused raises RewriteError, as does widening a cache,
    and a function with no FP8 at all gives a warning.
    """
    return _transformed(fn, Settings(strict=strict))


def autocast(
    fn: Callable[P, R],
    recipe: Recipe | str = "rowwise",
    *,
    where: Callable[[DotInfo], bool] | None = None,
) -> Callable[P, R]:
    """`rewrite`, and wide operands are quantized by `recipe` too. Put it inside `jax.grad`.

    By default it skips attention's own dots, dots with batch axes, and dots with M * N * K under
    2**26. `where` gets each dot's `.shapes`, `.name`, `.source` and `.attention`, and decides
    instead.
    """
    return _transformed(fn, Settings(recipe=recipes.resolve(recipe), where=where))


def explain(
    fn: Callable[..., Any],
    recipe: Recipe | str | None = None,
    *,
    where: Callable[[DotInfo], bool] | None = None,
) -> Callable[..., Report]:
    """Reports what `rewrite`, or `autocast` with `recipe`, does to each dot and each weight.

    Nothing runs.
    """
    chosen = None if recipe is None else recipes.resolve(recipe)

    def explained(*args: Any, **kwargs: Any) -> Report:
        dots: list[DotReport] = []
        widenings: list[Widening] = []
        traced = trace(fn, args, kwargs)
        settings = Settings(recipe=chosen, where=where, report=dots, widenings=widenings)
        rules, names = rules_for(traced.jaxpr), source_info_util.current_name_stack()
        graph = Graph(traced.jaxpr, names, keeps_derivatives=rules.keep_derivatives)
        # These read the graph as it was written, before the walk changes it.
        inventory, heavy = Inventory(settings, graph, traced, (args, kwargs)), heavy_steps(graph)
        has_while = any(node.name == "while" for node, _ in counted_steps(graph))
        settings = settings.replace(advice=inventory.advice())
        jax.eval_shape(functools.partial(interpret_graph, rules, settings, graph), traced.args)
        weights = tuple(inventory.weights())
        return Report(tuple(dots), tuple(widenings), weights, tuple(heavy), has_while)

    return explained
