"""Norms and rotary steps, as models spell them, are one call each."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_fp8 as fp8
from examples import llama_model
from tests.support import (
    BF16,
    F32,
    assert_within,
    calls,
    compiled,
    f64,
    large_ops,
    launches,
    normal,
    random_fp8,
    rounding,
)

SHAPE = 6, 3, 40
ANGLES = normal(1, (6, 1, 20))
GAIN = normal(2, 40)


def rms_norm(x):
    wide = x.astype(F32)
    return (wide * lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + 1e-6) * GAIN).astype(
        x.dtype
    )


def rms_norm_by_division(x):
    wide = x.astype(F32)
    return (wide / jnp.sqrt((wide**2).mean(-1) + 1e-6)[..., None]).astype(x.dtype)


def layer_norm(x):
    return nn.LayerNorm(dtype=x.dtype).apply({"params": {"scale": GAIN, "bias": -GAIN}}, x)


def rotary_by_halves(x):
    (a, b), cos, sin = jnp.split(x, 2, -1), jnp.cos(ANGLES), jnp.sin(ANGLES)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


def rotary_by_turning(x):
    angles = np.tile(ANGLES, 2)
    turned = jnp.concatenate([-x[..., 20:], x[..., :20]], -1)
    return (x * jnp.cos(angles) + turned * jnp.sin(angles)).astype(x.dtype)


def partial_rotary(x):
    a, b, cos, sin = x[..., :4], x[..., 4:8], jnp.cos(ANGLES[..., :4]), jnp.sin(ANGLES[..., :4])
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin, x[..., 8:]], -1).astype(x.dtype)


def norm_and_rotary(x):
    return rotary_by_halves(rms_norm(x))


FUSED = [
    rms_norm,
    rms_norm_by_division,
    layer_norm,
    lambda x: jax.nn.standardize(x.astype(F32)).astype(x.dtype),
    rotary_by_halves,
    rotary_by_turning,
    partial_rotary,
    norm_and_rotary,
]


def beside_a_product(step):
    """The rewriter touches only a function that has an FP8 dot."""
    weight = random_fp8(0, (4, 4))
    return lambda x: fp8.rewrite(lambda x, w: (step(x), jnp.ones((1, 4)) @ w))(x, weight)[0]


def check(ours, step, x):
    """Against the step in f32, which rounds nothing on the way."""
    exact = f64(step(x.astype(F32)))
    assert_within(ours, exact, rounding(ours.dtype) * np.abs(exact) + 1e-5)


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("step", FUSED)
def test_one_call_and_nothing_else(step, dtype):
    x, ours = jnp.asarray(normal(0, SHAPE, dtype)), beside_a_product(step)
    with launches() as seen:
        result = jax.block_until_ready(jax.jit(ours)(x))
    assert seen["rows"] == 1 and result.dtype == dtype
    assert not large_ops(ours, x, size=x.size // 2)
    check(result, step, x)
    check(jax.vmap(ours)(jnp.stack([x, x]))[1], step, x)


def with_the_mean_too(x):
    mean = x.mean(-1, keepdims=True)
    return jnp.concatenate([x - mean, jnp.cumsum(mean, 0)], -1)


@pytest.mark.parametrize(
    "step",
    [
        lambda x: x / x.sum(0, keepdims=True),
        lambda x: x * x.sum((1, 2), keepdims=True),
        lambda x: jnp.broadcast_to(x.sum(-1, keepdims=True), x.shape),
        lambda x: jnp.concatenate([jnp.broadcast_to(x.sum(-1)[..., None], x.shape), x], -1),
        lambda x: jnp.concatenate([x[..., ::2], x[..., 1::2]], -1),
        lambda x: jnp.concatenate([x[:3], x[3:]], -1),
        lambda x: x[0, :, :3] * x[0, :, :3].sum(-1),
        lambda x: x[0, 0] / x[0, 0].sum(),
        lambda x: jnp.ones_like(x) * x.sum(-1, keepdims=True),
        lambda x: jnp.concatenate([jnp.zeros_like(x[..., :2]), x[..., :-2]], -1),
        with_the_mean_too,
    ],
)
def test_other_steps_along_axes_keep_their_values(step):
    x = jnp.asarray(normal(0, SHAPE)) + 3
    np.testing.assert_allclose(beside_a_product(step)(x), step(x), rtol=1e-5, atol=1e-5)


def test_without_an_fp8_dot_nothing_changes():
    x = jnp.asarray(normal(0, SHAPE))
    ours = fp8.rewrite(lambda x, w: (rms_norm(x), w.sum()))
    assert calls(ours, x, random_fp8(0, (4, 4)), target="rows") == 0


def test_a_row_past_the_limit_stays_in_xla():
    x = jnp.asarray(normal(0, (2, fp8.ffi.MAX_ROW_WIDTH + 1)))
    ours = beside_a_product(rms_norm_by_division)
    assert calls(ours, x, target="rows") == 0
    check(ours(x), rms_norm_by_division, x)


def test_nan_stays_in_its_row():
    x = jnp.asarray(normal(0, SHAPE)).at[2, 1, 7].set(np.nan)
    result = np.isnan(jax.jit(beside_a_product(rms_norm))(x))
    assert result[2, 1].all() and result.sum() == SHAPE[-1]


@pytest.mark.parametrize("tokens", [1, 12])
def test_a_llama_layer_is_eleven_calls_and_its_sines_are_made_once(tokens):
    settings = {"model_type": "llama", "vocab_size": 256, "hidden_size": 128}
    settings |= {"intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}

    def program(layers):
        own = settings | {"num_hidden_layers": layers}
        config, params = llama_model.Config.from_json(own), llama_model.random_tensors(own)
        args = [jnp.arange(tokens), jnp.int32(1), llama_model.empty_cache(config, 16, F32)]
        step = jax.tree_util.Partial(lambda *args: llama_model.forward(config, *args))
        params8 = fp8.quantize_params(step, params, *args, recipe="e3m4")
        args[2] = fp8.quantize_cache(args[2], step, params8, *args)
        text = compiled(fp8.rewrite(step, strict=True), params8, *args)
        return np.array([text.count(x) for x in ('custom_call_target="jax_fp8', " sine(")])

    assert (program(3) - program(2)).tolist() == [11, 0]
