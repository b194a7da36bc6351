"""Fast FP8 products, reductions and quantization for JAX."""

from importlib import metadata as _metadata

from jax_fp8 import _requirements, ffi  # noqa: F401
from jax_fp8._src.array import serialization as _serialization
from jax_fp8._src.array.fp8_array import Fp8Array
from jax_fp8._src.checkpoints import load, save
from jax_fp8._src.core import jax_internals as _jax_internals
from jax_fp8._src.core.errors import RewriteError
from jax_fp8._src.core.recipes import Recipe, Spec
from jax_fp8._src.explain.api import explain
from jax_fp8._src.explain.report import Report
from jax_fp8._src.integrations import flax as _flax
from jax_fp8._src.ops.attention import dot_product_attention
from jax_fp8._src.ops.joining import concatenate, split, stack
from jax_fp8._src.ops.products import dot, dot_general, einsum, matmul, ragged_dot
from jax_fp8._src.ops.quantization import convert, prepack, quantize
from jax_fp8._src.ops.reductions import absmax, max, min, minmax, sum
from jax_fp8._src.ops.sharding import shardings
from jax_fp8._src.quantizing.caches import quantize_cache, quantize_cache_like
from jax_fp8._src.quantizing.choosing import Candidate
from jax_fp8._src.quantizing.comparison import Comparison, compare
from jax_fp8._src.quantizing.params import quantize_params
from jax_fp8._src.quantizing.upgrading import upgrade
from jax_fp8._src.rewrite.api import autocast, rewrite

__version__ = _metadata.version("jax_fp8")

__all__ = [
    "Candidate",
    "Comparison",
    "Fp8Array",
    "Recipe",
    "Report",
    "RewriteError",
    "Spec",
    "absmax",
    "autocast",
    "compare",
    "concatenate",
    "convert",
    "dot",
    "dot_general",
    "dot_product_attention",
    "einsum",
    "explain",
    "ffi",
    "load",
    "matmul",
    "max",
    "min",
    "minmax",
    "prepack",
    "quantize",
    "quantize_cache",
    "quantize_cache_like",
    "quantize_params",
    "ragged_dot",
    "rewrite",
    "save",
    "shardings",
    "split",
    "stack",
    "sum",
    "upgrade",
]

ffi.register()
_serialization.register_for_export()
_flax.install()
_jax_internals.keep_saved_codes_whole()
