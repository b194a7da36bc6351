"""Recipes, and what their products should give."""

import jax_fp8 as fp8
from jax_fp8._src.core.recipes import NAMED


def by_spec(x, spec):
    return fp8.quantize(x, spec.dtype, block=spec.block, scale_dtype=spec.scale_dtype)


ALL_FP8 = [name for name, recipe in NAMED.items() if not recipe.wide]

KEEP_TOKENS_APART = [name for name in NAMED if name != "tensorwise"]
