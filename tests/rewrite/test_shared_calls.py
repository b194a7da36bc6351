"""Products of one input share a call, and a gate joins the other product's epilogue."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

import jax_fp8 as fp8
from tests.support import BF16, E3M4, F32, calls, dequantized, f64, large_ops, launches

K = 64


def integers(seed, *shape, dtype=F32):
    return jnp.asarray(np.random.default_rng(seed).integers(-2, 3, shape).astype(dtype))


def weight(seed, n, block=(None, 1), dtype=E3M4):
    """Its sums with small integers are exact."""
    grid = [
        1 if size is None else -(-length // size)
        for length, size in zip((K, n), block, strict=True)
    ]
    return fp8.Fp8Array(integers(seed, K, n, dtype=dtype), 2 ** integers(seed, *grid), block)


def check(function, *args, shared, alone=0, tolerance=0):
    ours = fp8.rewrite(function, strict=True)
    assert (calls(ours, *args, target="multi_gemm"), calls(ours, *args, target="gemm")) == (
        shared,
        alone,
    )
    expected = jax.tree.leaves(function(*dequantized(args)))
    for run in jax.jit(ours), ours:
        for actual, exact in zip(jax.tree.leaves(run(*args)), expected, strict=True):
            assert actual.dtype == exact.dtype
            assert_allclose(f64(actual), f64(exact), tolerance, tolerance)


def qkv(x, q, k, v, bias):
    return (x @ q + bias).reshape(len(x), -1, 8), jax.nn.relu(x @ k), (x @ v).T


def gated(x, gate, up):
    return jax.nn.silu(x @ gate) * (x @ up)


@pytest.mark.parametrize("rows", [1, 5, 70])
def test_q_k_and_v_are_one_launch(level, rows):
    def project(x, q, k, v, bias):
        return (x @ q + bias).reshape(rows, -1, 8), jax.nn.relu(x @ k), x @ v

    args = integers(0, rows, K), weight(1, 96), weight(2, 32), weight(3, 32), integers(4, 96)
    check(project, *args, shared=1)
    with launches() as seen:
        jax.block_until_ready(jax.jit(fp8.rewrite(project))(*args))
    assert sum(seen.values()) == 1


@pytest.mark.parametrize("rows", [1, 5, 70])
@pytest.mark.parametrize("block", [(None, 1), (32, 1)])
def test_a_gate_is_never_written(level, rows, block):
    args = integers(0, rows, K), weight(1, 96, block), weight(2, 96, block)
    check(gated, *args, shared=1, tolerance=1e-6)
    assert not large_ops(fp8.rewrite(gated), *args, size=rows * 96)
    memory = jax.jit(fp8.rewrite(gated)).lower(*args).compile().memory_analysis()
    assert memory.temp_size_in_bytes < rows * 96


def test_a_gate_keeps_its_bias_and_its_other_users():
    def model(x, gate, up, a, b):
        opened = jax.nn.relu(x @ gate + a)
        return opened, (x @ up + b) * opened, jnp.abs(opened).max()

    args = integers(0, 5, K), weight(1, 96), weight(2, 96), integers(3, 96), integers(4, 96)
    check(model, *args, shared=1)


def test_a_gate_with_offsets():
    gate, up = (fp8.quantize(integers(i, K, 96), offset=integers(i, K, 1)) for i in (1, 2))
    args = integers(0, 5, K), gate, up
    expected = gated(*dequantized(args))
    assert_allclose(jax.jit(fp8.rewrite(gated))(*args), expected, rtol=1e-4, atol=1e-3)


def test_weights_of_different_formats_share_a_call_but_not_a_gate():
    x, other = integers(0, 5, K), weight(2, 96, (32, 32), jnp.float8_e5m2)
    check(lambda x, a, b: (x @ a, x @ b), x, weight(1, 96), other, shared=1)
    check(gated, x, weight(1, 96), other, shared=0, alone=2, tolerance=1e-6)


def test_a_product_that_is_written_transposed_stays_apart():
    args = integers(0, 5, K), weight(1, 96), weight(2, 32), weight(3, 32), integers(4, 96)
    check(qkv, *args, shared=1, alone=1)


def test_k_and_v_are_brought_forward_past_a_norm_of_q():
    def model(x, q, k, v, bias):
        queries = jnp.cumsum(x @ q, -1)
        keys = jnp.cumsum(x @ k + bias, -1)
        return queries, keys, x @ v

    args = integers(0, 5, K), weight(1, 96), weight(2, 32), weight(3, 32), integers(4, 32)
    check(model, *args, shared=1)
    assert fp8.explain(model)(*args).dots[1].epilogue == ("add",)


def test_a_product_that_needs_the_first_is_not_brought_forward():
    def model(x, a, b):
        y = jnp.cumsum(x @ a, -1)
        return x @ (b * y[0])

    check(model, integers(0, 5, K), weight(1, 32), weight(2, 32), shared=0, alone=2)


def test_more_products_than_a_call_takes():
    weights = [weight(i, 16 + i) for i in range(6)]
    check(lambda x, ws: [x @ w for w in ws], integers(0, 3, K), weights, shared=2)


def test_under_scan_the_weights_are_read_in_their_stacks():
    def model(x, gates, ups):
        return lax.scan(lambda x, w: (jnp.tanh(gated(x, *w)), None), x, (gates, ups))[0]

    stacks = [fp8.stack([weight(3 * i + j, K) for j in range(3)]) for i in (1, 2)]
    x = integers(0, 2, K) / 64
    assert calls(fp8.rewrite(model), x, *stacks, target="multi_gemm") == 1
    assert not large_ops(fp8.rewrite(model), x, *stacks, size=K * K)
    assert_allclose(fp8.rewrite(model)(x, *stacks), model(x, *dequantized(stacks)), atol=1e-4)


def test_flax_layers_that_each_cast_their_input():
    model, x = nn.MultiHeadAttention(2, dtype=BF16), integers(0, 1, 12, 128)
    params = fp8.quantize_params(model.apply, model.init(jax.random.key(0), x), x)
    ours = fp8.rewrite(model.apply)
    assert (calls(ours, params, x, target="multi_gemm"), calls(ours, params, x, target="gemm")) == (
        1,
        1,
    )
    assert_allclose(f64(ours(params, x)), f64(model.apply(dequantized(params), x)), atol=0.06)


def test_a_recipe_quantizes_the_input_once():
    def model(x, a, b):
        return x @ a, x @ b

    args = [jax.random.normal(jax.random.key(i), (K, K)) for i in range(3)]
    ours = fp8.autocast(model, where=lambda dot: True)
    assert calls(ours, *args, target="multi_gemm") == 1
    assert calls(ours, *args, target="quantize") == 3
    for actual, w in zip(ours(*args), args[1:], strict=True):
        assert_allclose(actual, fp8.dot(args[0], w, recipe="rowwise"), rtol=1e-5, atol=1e-5)


def test_transformations_around_a_shared_call():
    args = integers(0, 4, K) / 8, weight(1, 96), weight(2, 96)
    ours, expected = fp8.rewrite(gated), gated(*dequantized(args))
    assert_allclose(jax.vmap(ours, (0, None, None))(*args), expected, rtol=1e-6)
    assert_allclose(fp8.rewrite(ours, strict=True)(*args), expected, rtol=1e-6)
    assert fp8.explain(jax.jit(ours))(*args).kernel_share == 1
    gradient = jax.grad(lambda *args: ours(*args).sum())(*args)
    exact = jax.grad(lambda *args: gated(*args).sum())(*dequantized(args))
    assert_allclose(gradient, exact, rtol=1e-4, atol=1e-3)


def test_on_several_devices_each_product_is_its_own_call():
    args = integers(0, 8, K), weight(1, 96), weight(2, 96)
    mesh = jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Auto,))
    split = jax.device_put(args[0], jax.NamedSharding(mesh, jax.P("x"))), *args[1:]
    assert calls(fp8.rewrite(gated), *split, target="gemm") == 2
    assert_array_equal(*(jax.jit(fp8.rewrite(gated))(*x) > 1 for x in (split, args)))


def test_a_call_site_follows_its_buffers():
    compiled, weights = jax.jit(fp8.rewrite(gated)), (weight(1, 96), weight(2, 96))
    # All stay alive, so that no two have one address.
    inputs = [integers(i, 2, K) for i in range(4)]
    results = [compiled(x, *weights[:: (-1) ** i]) for i, x in enumerate(inputs)]
    for i, (x, result) in enumerate(zip(inputs, results, strict=True)):
        assert_allclose(result, gated(x, *dequantized(weights[:: (-1) ** i])), rtol=1e-6, atol=1e-6)
