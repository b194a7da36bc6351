"""The FFI targets: their names, their limits, and registering them with XLA."""

import os
from collections.abc import Sequence

import jax
import numpy as np

from jax_fp8 import _native
from jax_fp8._src.core.jax_internals import register_cpu_type
from jax_fp8._src.native import cuda

GEMM = "jax_fp8_gemm"
REDUCE = "jax_fp8_reduce"
QUANTIZE = "jax_fp8_quantize"
ATTENTION = "jax_fp8_attention"
WRITE = "jax_fp8_write"
MULTI_GEMM = "jax_fp8_multi_gemm"
ROWS = "jax_fp8_rows"
TARGETS = (GEMM, REDUCE, QUANTIZE, ATTENTION, WRITE, MULTI_GEMM, ROWS)

VERSION: int = _native.CONTRACT_VERSION
MAX_RANK: int = _native.MAX_RANK
MAX_STEPS: int = _native.MAX_STEPS
MAX_SIDES: int = _native.MAX_SIDES
MAX_CONSTANTS: int = _native.MAX_CONSTANTS
MAX_RESULTS: int = _native.MAX_RESULTS
MAX_PRODUCTS: int = _native.MAX_PRODUCTS
MAX_ROW_WIDTH: int = _native.MAX_ROW_WIDTH
MAX_SCORE_STEPS: int = _native.MAX_SCORE_STEPS
MAX_SCORE_SIDES: int = _native.MAX_SCORE_SIDES
MAX_CONDITION_STEPS: int = _native.MAX_CONDITION_STEPS

_registered = False


def register() -> None:
    """Registers the targets with XLA. Importing `jax_fp8` does this."""
    global _registered
    if _registered:
        return
    if level := os.environ.get("JAX_FP8_CPU_ISA"):
        try:
            _native.select_cpu_level(level)
        except ValueError as error:
            raise ValueError(f"JAX_FP8_CPU_ISA: {error}") from None
    register_cpu_type("jax_fp8_call_site", _native.cpu_state_type())
    for name, handler in _native.cpu_handlers().items():
        jax.ffi.register_ffi_target(name, handler, platform="cpu")
    cuda.register()
    _registered = True


def int_array(values: Sequence[int | None]) -> np.ndarray:
    """An attribute of axes or block sizes. None, a whole axis, becomes 0."""
    return np.array([value or 0 for value in values], np.int64)
