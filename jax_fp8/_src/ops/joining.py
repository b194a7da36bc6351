"""Splitting and joining in FP8. Their namesakes in `jax.numpy` widen an Fp8Array."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from jax_fp8._src.array.fp8_array import Fp8Array, rearranged


def split(
    ary: Any, indices_or_sections: int | Sequence[int], axis: int = 0
) -> list[Fp8Array | Array]:
    """`jnp.split`. A cut through a block makes the parts' blocks smaller, and loses nothing."""
    return rearranged(lambda x: jnp.split(x, indices_or_sections, axis), [ary])


def concatenate(arrays: Sequence[Any], axis: int | None = 0) -> Fp8Array | Array:
    """`jnp.concatenate`. The result is wide unless all are Fp8Arrays of one format."""
    return rearranged(lambda *parts: jnp.concatenate(parts, axis), list(arrays))


def stack(arrays: Sequence[Any], axis: int = 0) -> Fp8Array | Array:
    """`jnp.stack`. The result is wide unless all are Fp8Arrays of one format."""
    return rearranged(lambda *parts: jnp.stack(parts, axis), list(arrays))
