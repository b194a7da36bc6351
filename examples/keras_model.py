"""Generates with a keras-hub model in FP8. Keras must run on JAX: set KERAS_BACKEND=jax.

A Keras variable cannot hold an Fp8Array: `variable.assign(q)` widens it to f32, in silence. So the
weights stay outside the model, and a stateless scope lends them to it.
"""

from collections.abc import Callable
from typing import Any

import jax
import keras

import jax_fp8 as fp8

Weights = dict[str, Any]


def weights_of(model: Any) -> Weights:
    """Paths may repeat, so each name begins with its variable's number."""
    return {f"{i}/{variable.path}": variable.value for i, variable in enumerate(model.variables)}


def stateless(model: Any, method: Callable[..., Any]) -> Callable[..., Any]:
    """The model's method, as a function of the weights and its own arguments."""
    names = list(weights_of(model))

    def function(weights: Weights, *args: Any) -> Any:
        mapping = zip(model.variables, (weights[name] for name in names), strict=True)
        with keras.StatelessScope(state_mapping=list(mapping)):
            return method(*args)

    return function


def generator(model: Any, inputs: dict[str, Any]) -> tuple[Callable[..., Any], Weights]:
    """A compiled `generate_step`, and its weights. `inputs` has `token_ids` and `padding_mask`."""
    generate = stateless(model, model.generate_step)
    weights = fp8.quantize_params(generate, weights_of(model), inputs, recipe="e3m4")
    return jax.jit(fp8.rewrite(generate)), weights
