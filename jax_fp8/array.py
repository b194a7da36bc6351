"""The name under which pickles hold an `Fp8Array`."""

from jax_fp8._src.array.fp8_array import Fp8Array

__all__ = ["Fp8Array"]
