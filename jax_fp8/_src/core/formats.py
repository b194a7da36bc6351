"""The dtypes that the kernels take."""

from typing import Any

import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax.typing import DTypeLike

E4M3FN = np.dtype(ml_dtypes.float8_e4m3fn)
E5M2 = np.dtype(ml_dtypes.float8_e5m2)
E4M3FNUZ = np.dtype(ml_dtypes.float8_e4m3fnuz)
E5M2FNUZ = np.dtype(ml_dtypes.float8_e5m2fnuz)
E3M4 = np.dtype(ml_dtypes.float8_e3m4)
E8M0 = np.dtype(ml_dtypes.float8_e8m0fnu)
BF16 = np.dtype(ml_dtypes.bfloat16)
F16 = np.dtype(np.float16)
F32 = np.dtype(np.float32)
BOOL = np.dtype(np.bool_)
BYTE = np.dtype(np.uint8)

FP8: tuple[np.dtype, ...] = (E4M3FN, E5M2, E4M3FNUZ, E5M2FNUZ, E3M4)
WIDE: tuple[np.dtype, ...] = (BF16, F16, F32)
FLOATS = (*FP8, *WIDE)
SCALES: tuple[np.dtype, ...] = (*WIDE, E8M0)

# Each dtype has a class of its own, and comparing classes is much the quicker.
_FP8_TYPES = frozenset(map(type, FP8))

_SHORT_NAMES = {BF16: "bf16", F16: "f16", F32: "f32", E8M0: "e8m0"}


def is_one_of(dtype: Any, choices: tuple[np.dtype, ...]) -> bool:
    """Membership that is also safe for JAX's extended dtypes, and for None."""
    return isinstance(dtype, np.dtype) and dtype in choices


def is_fp8(dtype: Any) -> bool:
    return type(dtype) in _FP8_TYPES


def is_wide(dtype: Any) -> bool:
    return is_one_of(dtype, WIDE)


def is_floating(dtype: Any) -> bool:
    return dtype is not None and jnp.issubdtype(dtype, jnp.floating)


def short_name(dtype: Any) -> str:
    """The dtype's name in the FFI contract and in reports."""
    return _SHORT_NAMES.get(dtype) or str(dtype).removeprefix("float8_")


def largest(dtype: np.dtype) -> float:
    return float(ml_dtypes.finfo(dtype).max)


def checked(dtype: DTypeLike, choices: tuple[np.dtype, ...], what: str) -> np.dtype:
    found = np.dtype(dtype)
    if found not in choices:
        raise TypeError(f"{what} must be one of {', '.join(map(str, choices))}; got {found}")
    return found
