"""Attention multiplies in bf16 only where the model wrote it so."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fp8 as fp8
from tests.support import BF16, F32, assert_within, f64, launches, normal, random_fp8

SHAPE = 40, 2, 24


def has_bf16(level):
    return level.removesuffix("-model") in ("avx512", "amx")


def exact(q, k, v):
    """The result, and the size of its terms."""
    scores = np.einsum("thd,shd->hts", f64(q), f64(k)) / SHAPE[-1] ** 0.5
    weights = np.exp(scores) * np.tri(len(q))
    weights /= weights.sum(-1, keepdims=True)
    return [np.einsum("hts,shd->thd", weights, x) for x in (f64(v), np.abs(f64(v)))]


def stock(q, k, v):
    return jax.nn.dot_product_attention(q, k, v, is_causal=True)


def with_f32_weights(q, k, v):
    scores = jnp.einsum("thd,shd->hts", q, k, preferred_element_type=F32) / SHAPE[-1] ** 0.5
    weights = jax.nn.softmax(jnp.where(jnp.tri(len(q), dtype=bool), scores, -1e30))
    return jnp.einsum("hts,shd->thd", weights, v.astype(F32))


def run(function, *args):
    with launches() as seen:
        result = jax.block_until_ready(jax.jit(function)(*args))
    return result, seen


@pytest.mark.parametrize("keys", ["FP8", "wide"])
def test_bf16_queries_and_weights(level, keys):
    q, *cache = (jnp.asarray(normal(i, SHAPE, BF16)) for i in range(3))
    cache = fp8.quantize_cache(cache, None) if keys == "FP8" else cache
    expected, size = exact(q, *cache)
    weight = random_fp8(0, (24, 24), wide=BF16)
    rewritten = fp8.rewrite(lambda q, k, v, w: (stock(q, k, v), q @ w))
    for function in (
        lambda *args: rewritten(*args, weight)[0],
        lambda *args: fp8.dot_product_attention(*args, is_causal=True),
    ):
        result, seen = run(function, q, *cache)
        assert seen["attention_bf16" if has_bf16(level) else "attention_blocked"] == 1
        assert_within(result, expected, 2**-7 * size)


@pytest.mark.parametrize(("dtype", "model"), [(F32, stock), (BF16, with_f32_weights)])
def test_f32_keeps_its_accuracy(level, dtype, model):
    q, *cache = (jnp.asarray(normal(i, SHAPE, dtype)) for i in range(3))
    cache = fp8.quantize_cache(cache, None)
    result, seen = run(fp8.rewrite(model), q, *cache)
    assert seen == {"attention_blocked": 1}
    expected, size = exact(q, *cache)
    assert_within(result, expected, 2**-18 * size)


def test_a_higher_precision_rounds_no_weight(level):
    q = jnp.asarray(normal(0, SHAPE, BF16))
    with jax.default_matmul_precision("highest"):
        assert run(fp8.dot_product_attention, q, q, q)[1] == {"attention_blocked": 1}


def test_explain_says_when_bf16_would_be_faster(level):
    def model(x, w, cache):
        return stock((x @ w).reshape(-1, *SHAPE[1:]), *cache)

    def hints(rows, dtype):
        cache = fp8.quantize_cache([jnp.zeros(SHAPE, dtype)] * 2, None)
        weight = random_fp8(0, (256, 48), wide=dtype)
        report = fp8.explain(model)(jnp.ones((rows, 256), dtype), weight, cache)
        assert ("faster on this CPU" in repr(report)) == any(x.faster_in_bf16 for x in report.dots)
        return [dot.faster_in_bf16 for dot in report.dots]

    assert hints(200, F32) == [has_bf16(level)] * 3
    assert hints(200, BF16) == hints(1, F32) == [False] * 3
