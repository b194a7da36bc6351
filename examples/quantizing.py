"""Quantizes a wide Llama-style checkpoint."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax.numpy as jnp

import jax_fp8 as fp8
from examples.llama_model import Config, Params, empty_cache, forward

CALIBRATION_TOKENS, BATCH_TOKENS = 2048, 256


def quantize_layer(name: str, array: Any) -> Any:
    """A `transform` for `load`. These weights are (out, in), so each output gets a scale."""
    is_wide_layer = name.endswith("_proj.weight") and not isinstance(array, fp8.Fp8Array)
    return fp8.quantize(array, jnp.float8_e3m4, block=(1, None)) if is_wide_layer else array


def calibration_batches(encode: Callable[[str], Sequence[int]]) -> list[Sequence[int]]:
    """Tokens of varied prose."""
    tokens = encode(Path(__file__).with_name("calibration.txt").read_text("utf-8"))
    starts = range(0, min(len(tokens), CALIBRATION_TOKENS), BATCH_TOKENS)
    return [tokens[start : start + BATCH_TOKENS] for start in starts]


def quantize(
    config: Config, params: Params, dtype: str, batches: Sequence[Sequence[int]] | None = None
) -> Params:
    """The head, and the layers that are still wide. `batches` are tokens to calibrate on."""

    def inputs(tokens: Sequence[int]) -> tuple[Any, ...]:
        return jnp.array(tokens), jnp.array(0), empty_cache(config, len(tokens), dtype)

    return fp8.quantize_params(
        functools.partial(forward, config),
        params,
        *inputs([0]),
        recipe="e3m4",
        calibration=None if batches is None else map(inputs, batches),
    )
