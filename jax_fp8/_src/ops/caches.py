"""KV caches in FP8, which `rewrite` writes to in place."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_fp8._src.array.fp8_array import cache_form, from_operand, is_fp8_array, stand_in
from jax_fp8._src.core import formats
from jax_fp8._src.core.stand_ins import is_rewriting
from jax_fp8._src.primitives.cache_form import CacheForm


def quantize_cache(tree: Any, dtype: DTypeLike = jnp.float8_e4m3fn, *, axis: int = -1) -> Any:
    """Each floating array of `tree` as an Fp8Array that takes writes. Other leaves are untouched.

    Each vector along `axis` has a scale of its own. Under `rewrite`, a write quantizes only the new
    vectors, in place, and the cache comes back as it went in.
    """
    codes = formats.checked(dtype, formats.FP8, "dtype")

    def convert(path: Any, leaf: Any) -> Any:
        is_array = isinstance(leaf, jax.Array | np.ndarray | jax.ShapeDtypeStruct)
        is_float = is_array and formats.is_floating(leaf.dtype)
        if not is_fp8_array(leaf) and (not is_float or formats.is_fp8(leaf.dtype)):
            return leaf
        name = f"tree{jax.tree_util.keystr(path)}"
        if not -leaf.ndim <= axis < leaf.ndim:
            raise ValueError(f"{name} has shape {leaf.shape}, and so no vectors along axis {axis}")
        wide = jax.dtypes.canonicalize_dtype(leaf.dtype)
        formats.checked(wide, formats.WIDE, f"the dtype of {name}")
        form = CacheForm(axis % leaf.ndim, codes)

        def quantize(x: Any) -> Any:
            if is_fp8_array(x) and cache_form(x) == form:
                return x
            values = x.dequantize() if is_fp8_array(x) else jnp.asarray(x)
            return from_operand(form.quantize(values), has_block=True, is_cache=True)

        if isinstance(leaf, jax.ShapeDtypeStruct):
            return jax.eval_shape(quantize, leaf)
        return stand_in(quantize(leaf)) if is_rewriting() else quantize(leaf)

    return jax.tree.map_with_path(convert, tree, is_leaf=is_fp8_array)
