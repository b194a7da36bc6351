"""What a model and its arguments must be, for us to run it many times."""

from collections.abc import Callable
from typing import Any

import jax

from jax_fp8._src.ir.tracing import Traced, trace


def has_values(tree: Any) -> bool:
    return not any(
        isinstance(x, jax.core.Tracer | jax.ShapeDtypeStruct) for x in jax.tree.leaves(tree)
    )


def require_values(tree: Any, feature: str) -> None:
    if not has_values(tree):
        raise TypeError(
            f"{feature} runs the model, and so needs the arrays' values. It cannot be used under "
            "jit, vmap or eval_shape, or on abstract arrays."
        )


def trace_to_repeat(fn: Callable[..., Any], args: Any, kwargs: Any) -> Traced:
    # Later runs are passed leaves, so a transposed Fp8Array must have made its own by now.
    jax.tree.flatten((args, kwargs))
    traced = trace(fn, args, kwargs)
    if traced.has_refs:
        raise ValueError(
            "the function uses a jax.Ref from outside, which each of our runs could change; "
            "pass that state as an array, or make the Ref inside the function"
        )
    return traced
