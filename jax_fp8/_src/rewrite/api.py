"""`rewrite` and `autocast`."""

import dataclasses
import functools
import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Literal, ParamSpec, TypeVar

import jax
from jax.extend import source_info_util

from jax_fp8._src.array.fp8_array import held_by, is_fp8_array
from jax_fp8._src.core import compat
from jax_fp8._src.core.recipes import Recipe
from jax_fp8._src.ir.arguments import arguments_of
from jax_fp8._src.ir.equations import all_equations, touches_fp8
from jax_fp8._src.ir.tracing import trace
from jax_fp8._src.primitives.frozen import freeze
from jax_fp8._src.rewrite.derivatives import run_rewritten
from jax_fp8._src.rewrite.settings import Casting, DotInfo, Settings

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
        leaves = jax.tree.leaves((args, kwargs), is_leaf=is_fp8_array)
        freeze([held_by(leaf) for leaf in leaves if is_fp8_array(leaf)])
        traced = trace(fn, args, kwargs)
        asked = settings.replace(cache_types=traced.cache_types)
        if settings.casting is not None:
            arguments = arguments_of(traced, args, kwargs)
            asked = Settings(casting=dataclasses.replace(settings.casting, arguments=arguments))
        return traced.finish(run_traced(asked, traced.jaxpr, traced.args))

    return rewritten


def rewrite(fn: Callable[P, R], *, strict: bool = False) -> Callable[P, R]:
    """`fn` with its FP8 dots, scales, epilogues, attention and reductions on the kernels.

    It never quantizes anything that `fn` did not. Fp8Array arguments reach `fn` as ordinary arrays.
    A cache from `quantize_cache` is written in place, and comes back as a cache. With `strict`, a
    dot that has an FP8 source and stays unfused raises RewriteError, as does widening a cache or
    leaving its attention unfused, and a function with no FP8 at all gives a warning.

    Around a whole training step, it quantizes each weight once, ahead of loops and remat.
    """
    return _transformed(fn, Settings(strict=strict, lifts_weights=True))


def autocast(
    fn: Callable[P, R],
    recipe: Recipe | str = "rowwise",
    *,
    where: Callable[[DotInfo], bool] | None = None,
    mix_tokens: bool = False,
    save: Literal["fp8"] | None = None,
) -> Callable[P, R]:
    """`rewrite`, and wide operands are quantized by `recipe` too. Put it inside `jax.grad`.

    By default it takes the dense and expert layers that `quantize_params` would, if M * N * K is at
    least 2**26. `where` gets each dot's `DotInfo`, and decides instead. A product that mixes
    tokens, as attention does, is taken only with `mix_tokens`: its scales let later tokens change
    earlier outputs.

    With `save="fp8"`, the backward pass keeps the inputs of activations and norms in FP8, and
    computes their outputs again. The forward pass does not change.
    """
    return _transformed(fn, Settings(casting=Casting.checked(recipe, where, mix_tokens, save)))
