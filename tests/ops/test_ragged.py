"""Grouped products."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

import jax_fp8 as fp8
from tests.support import (
    BF16,
    E4M3FN,
    F32,
    assert_product,
    calls,
    f64,
    large_ops,
    lying,
    normal,
    random_fp8,
    run_on_kernels,
)


def assert_grouped(result, x, experts, sizes):
    x, experts, row = f64(x), f64(experts), 0
    for expert, size in zip(experts, sizes, strict=True):
        rows = slice(row, row + size)
        assert_product(np.asarray(result)[rows], "mk,kn->mn", x[rows], expert)
        row += size
    assert_array_equal(f64(result)[row:], 0)


@pytest.mark.parametrize("block", [(1, None, None), (1, None, 1), (1, 32, 32)], ids=str)
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("sizes", [(1, 0, 2, 1), (0, 0, 0, 0), (40, 3, 0, 17), (0, 70, 0, 0)])
def test_values(level, block, packed, sizes):
    x, experts = normal(0, (70, 80), BF16), random_fp8(1, (4, 80, 50), block)
    experts = lying(experts, 1) if packed else experts
    result = run_on_kernels(fp8.ragged_dot, x, experts, np.int32(sizes))
    assert_grouped(result, x, experts, sizes)


@pytest.mark.parametrize(
    ("given", "meant"),
    [((-3, 2, 1), (0, 2, 1)), ((4, 99, 1), (4, 2, 0)), ((2**31 - 1,) * 3, (6, 0, 0))],
)
def test_sizes_out_of_range_are_clamped(level, given, meant):
    x, experts = normal(0, (6, 16)), random_fp8(1, (3, 16, 8), (1, None, 1))
    assert_grouped(fp8.ragged_dot(x, experts, np.int32(given)), x, experts, meant)


def test_an_empty_group_leaves_no_trace(level):
    codes = np.ones((2, 16, 8), E4M3FN)
    codes[0] = np.nan
    experts = fp8.Fp8Array(codes, np.float32([np.nan, 1]).reshape(2, 1, 1))
    result = fp8.ragged_dot(np.ones((3, 16), BF16), experts, np.int32([0, 2]))
    assert_array_equal(f64(result)[:, 0], [16, 16, 0])


def test_errors_are_jaxs():
    x, experts = normal(0, (6, 16)), random_fp8(1, (3, 16, 8))
    with pytest.raises(TypeError) as theirs:
        lax.ragged_dot(x, experts.dequantize(), np.int32([3, 3]))
    with pytest.raises(TypeError) as ours:
        fp8.ragged_dot(x, experts, np.int32([3, 3]))
    assert str(ours.value) == str(theirs.value)


X, WIDE, SIZES = normal(0, (12, 32)), normal(1, (3, 32, 24)), np.int32([5, 0, 6])


def block(experts, x):
    return jax.nn.silu(lax.ragged_dot(x, experts, SIZES))


def test_quantize_params_and_rewrite():
    experts = fp8.quantize_params(block, WIDE, X)
    assert experts.scale.shape == (3, 1, 24)
    fused = fp8.rewrite(block, strict=True)
    assert calls(fused, experts, X) == 1 and not large_ops(fused, experts, X, size=12 * 24)
    assert_allclose(fused(experts, X), block(experts.dequantize(), X), rtol=1e-5, atol=1e-5)


def test_each_expert_is_quantized_alone():
    uneven = WIDE * np.float32([1e-6, 1, 1e6]).reshape(3, 1, 1)
    experts = jax.vmap(fp8.quantize)(uneven)
    assert_grouped(
        fp8.ragged_dot(X, uneven, SIZES, recipe="tensorwise"), fp8.quantize(X), experts, SIZES
    )


@pytest.mark.parametrize("route", ["ragged_dot", "autocast"])
def test_derivatives_on_exact_inputs(route):
    x, w = np.sign(X), np.sign(WIDE)

    def loss(product):
        return lambda x, w: (product(x, w, SIZES) * np.sign(normal(2, (12, 24)))).sum()

    ours = loss(fp8.ragged_dot)
    if route == "autocast":
        ours = fp8.autocast(loss(lax.ragged_dot), where=lambda _: True)
    gradient = jax.value_and_grad(ours, (0, 1))
    assert calls(gradient, x, w) == 3
    expected = jax.value_and_grad(loss(lax.ragged_dot), (0, 1))(x, w)
    for a, b in zip(jax.tree.leaves(gradient(x, w)), jax.tree.leaves(expected), strict=True):
        assert_allclose(a, b, atol=1e-4)


def test_vmap_over_sizes():
    experts, sizes = random_fp8(1, (3, 32, 24), (1, None, 1)), jnp.array([[5, 0, 6], [1, 2, 3]])
    results = jax.vmap(lambda sizes: fp8.ragged_dot(X, experts, sizes))(sizes)
    for result, each in zip(results, sizes.tolist(), strict=True):
        assert_grouped(result, X, experts, each)


@pytest.mark.parametrize("padding", [1e7, np.nan])
def test_rows_past_the_last_group_set_no_scale(padding):
    x = jnp.full((3, 4), padding).at[0].set(1)
    y = fp8.ragged_dot(x, jnp.ones((2, 4, 2)), jnp.array([1, 0]), recipe="tensorwise")
    np.testing.assert_allclose(y, [[4, 4], [0, 0], [0, 0]], rtol=1e-6)


def test_vmap_over_an_empty_batch():
    experts, sizes = random_fp8(0, (2, 8, 5), (1, None, 1)), np.int32([1, 3])
    for product in fp8.ragged_dot, fp8.rewrite(jax.lax.ragged_dot):
        result = jax.vmap(product, (0, None, None))(np.zeros((0, 4, 8), F32), experts, sizes)
        assert (result.shape, result.dtype) == ((0, 4, 5), F32)
