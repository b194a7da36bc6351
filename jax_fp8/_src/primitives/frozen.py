"""Refuses derivatives with respect to FP8 data, whose cotangents would themselves be FP8."""

from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

_FROZEN = (
    "FP8 data is frozen and cannot be differentiated. Keep wide master weights and quantize "
    "inside the function, with jax_fp8.dot or jax_fp8.autocast; or leave the FP8 arrays out of "
    "the arguments being differentiated. An Fp8Array from jax_fp8.quantize passes gradients to "
    "its input only until it crosses a jit, a loop or a branch, which carry its leaves alone: "
    "call quantize without jit, or in the same jitted function that uses its result."
)


def _refuse(*_: Any, message: str = _FROZEN) -> Any:
    raise TypeError(message)


def _batch(mapped: Any, leaves: Any, axes: Any, **params: Any) -> Any:
    return frozen_p.bind(*leaves, **params), []


frozen_p = Primitive("fp8_frozen")
frozen_p.multiple_results = True
frozen_p.def_impl(lambda *_, **__: [])
frozen_p.def_abstract_eval(lambda *_, **__: [])
mlir.register_lowering(frozen_p, lambda *_, **__: [])
batching.fancy_primitive_batchers[frozen_p] = _batch
ad.primitive_jvps[frozen_p] = _refuse


def freeze(tree: Any, message: str | None = None) -> None:
    if tracers := [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.core.Tracer)]:
        frozen_p.bind(*tracers, **({} if message is None else {"message": message}))
