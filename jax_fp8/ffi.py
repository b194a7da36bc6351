"""The XLA FFI targets, for direct use with `jax.ffi.ffi_call`. docs/ffi.md is their contract."""

from jax_fp8._src.native.request import Request
from jax_fp8._src.native.targets import (
    ATTENTION,
    GEMM,
    MAX_CONDITION_STEPS,
    MAX_CONSTANTS,
    MAX_RANK,
    MAX_RESULTS,
    MAX_SCORE_SIDES,
    MAX_SCORE_STEPS,
    MAX_SIDES,
    MAX_STEPS,
    QUANTIZE,
    REDUCE,
    TARGETS,
    VERSION,
    WRITE,
    int_array,
    register,
)

__all__ = [
    "ATTENTION",
    "GEMM",
    "MAX_CONDITION_STEPS",
    "MAX_CONSTANTS",
    "MAX_RANK",
    "MAX_RESULTS",
    "MAX_SCORE_SIDES",
    "MAX_SCORE_STEPS",
    "MAX_SIDES",
    "MAX_STEPS",
    "QUANTIZE",
    "REDUCE",
    "TARGETS",
    "VERSION",
    "WRITE",
    "Request",
    "int_array",
    "register",
]
