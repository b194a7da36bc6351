"""Known answers, at their own size and padded so that the fast kernels see them too."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jax_fp8 as fp8
from tests.support import (
    BF16,
    E4M3FN,
    E8M0,
    F16,
    F32,
    FP8_HERE,
    WIDE,
    A,
    B,
    P,
    all_codes,
    calls,
    dq,
    f64,
    large_ops,
    padded,
    run_on_kernels,
)

pytestmark = pytest.mark.on_gpu

sizes = pytest.mark.parametrize("size", [2, 256])


def operands(size):
    return padded(A, size, E4M3FN), padded(B, size, E4M3FN)


def vector(values, size, fill=0):
    return np.pad(np.array(values, np.float32), (0, size - 2), constant_values=fill)


def corner(function, *args):
    function = jax.jit(fp8.rewrite(function, strict=True))
    assert calls(function, *args) == 1
    return jax.tree.map(
        lambda x: f64(x)[:2, :2] if x.ndim else f64(x), run_on_kernels(function, *args)
    )


def product(a, b):
    return dq(a, 0.5) @ dq(b, 4.0)


SPELLINGS = {
    "before": product,
    "after": lambda a, b: jnp.dot(a, b, preferred_element_type=F32) * 0.5 * 4,
    "divided": lambda a, b: (a.astype(F32) / 2) @ (b.astype(F32) / 0.25),
    "einsum": lambda a, b: jnp.einsum("mk,kn->mn", dq(a, 0.5), dq(b, 4.0)),
    "arrays": lambda a, b: fp8.Fp8Array(a, 0.5) @ fp8.Fp8Array(b, 4.0),
}


@sizes
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spellings(level, size, spelling):
    assert_array_equal(corner(SPELLINGS[spelling], *operands(size)), P)


@sizes
def test_epilogue_keeps_its_order(level, size):
    biased = corner(
        lambda a, b, bias: 0.25 * (product(a, b) + bias), *operands(size), vector([8, 16], size)
    )
    assert_array_equal(biased, [[1.5, 6.25], [1.5, 8.75]])
    negated = corner(lambda a, b: -1 * jax.nn.relu(product(a, b)), *operands(size))
    assert_array_equal(negated, [[0, -9], [0, -19]])


@sizes
@pytest.mark.parametrize(("clip", "last"), [(True, 448), (False, np.nan)])
def test_requantization(level, size, clip, last):
    def requantize(a, b):
        y = product(a, b)
        return (jnp.clip(y * 32, -448, 448) if clip else y * 32).astype(E4M3FN), jnp.max(jnp.abs(y))

    codes, largest = corner(requantize, *operands(size))
    assert_array_equal(codes, [[-64, 288], [-64, last]])
    assert largest == 19


@sizes
def test_scale_axes(level, size):
    a, b = operands(size)
    first, second = vector([1, 2], size, 1), vector([1, 4], size, 1)
    outer = corner(jnp.matmul, fp8.Fp8Array(a, first[:, None]), fp8.Fp8Array(b, second))
    assert_array_equal(outer, [[-1, 18], [-2, 76]])


@pytest.mark.cpu_only
@sizes
def test_a_scale_for_each_element_of_k(level, size):
    (a, b), first = operands(size), vector([1, 2], size, 1)
    assert_array_equal(corner(fp8.dot, fp8.Fp8Array(a, first), b), [[-3, 8.5], [-5, 17.5]])


@pytest.mark.parametrize("size", [1, 256])
def test_wide_side_is_not_quantized(level, size):
    x, w = padded([[1.0078125]], size, BF16), padded([[2]], size, E4M3FN)
    assert f64(run_on_kernels(fp8.dot, x, w))[0, 0] == 2.015625


@pytest.mark.parametrize("rows", [1, 6, 70])
def test_sums_keep_small_terms(level, rows):
    x = np.tile(np.array([256] + [0] * 127 + [0.5] * 8064, E4M3FN), (rows, 1))
    result = run_on_kernels(lambda: fp8.einsum("mk,nk->mn", x, x, precision="highest"))
    assert_array_equal(result, np.full((rows, rows), 67552))


@pytest.mark.parametrize("dtype", FP8_HERE, ids=str)
@pytest.mark.parametrize("wide", [*WIDE, E4M3FN], ids=str)
@pytest.mark.parametrize("rows", [1, 3, 6, 70, 300])
def test_every_code_decodes_exactly(level, dtype, wide, rows):
    codes = all_codes(dtype)
    # Each code stands alone in its row, at every position of a vector in turn.
    weight = np.zeros((256, 67), dtype)
    weight[np.arange(256), np.arange(256) % 67] = codes
    ones, expected = np.ones((rows, 67), wide), np.tile(f64(codes), (rows, 1))
    for subscripts, operands in {
        "mk,nk->mn": (ones, weight),
        "mk,kn->mn": (ones, weight.T.copy()),
        "nk,mk->nm": (weight, ones),
        "kn,km->nm": (weight.T.copy(), ones.T.copy()),
    }.items():
        result = run_on_kernels(
            lambda s=subscripts, xs=operands: fp8.einsum(s, *xs, preferred_element_type=F32)
        )
        assert_array_equal(result if subscripts.endswith("mn") else result.T, expected)


@pytest.mark.parametrize(
    ("m", "k", "n"),
    [(1, 1, 1), (2, 3, 5), (257, 17, 33), (3, 0, 5), (40, 0, 40), (0, 3, 5), (3, 3, 0)],
)
def test_edges(level, m, k, n):
    a, b = fp8.Fp8Array(np.ones((m, k), E4M3FN), 1.0), np.ones((k, n), E4M3FN)
    assert_array_equal(fp8.dot(a, b), np.full((m, n), k), strict=False)
    assert_array_equal(fp8.rewrite(lambda a, b: a @ dq(b, 1.0) + 1)(a, b), np.full((m, n), k + 1))


@pytest.mark.parametrize("rows", [1, 6, 256])
@pytest.mark.parametrize("scale_dtype", [F32, BF16, F16])
def test_partial_blocks(level, rows, scale_dtype):
    w = fp8.Fp8Array(
        np.ones((130, 130), E4M3FN), np.array([[1, 2], [3, 4]], scale_dtype), (128, 128)
    )
    result = run_on_kernels(fp8.dot, np.ones((rows, 130), F32), w.T)
    assert_array_equal(result, np.tile([132] * 128 + [392] * 2, (rows, 1)))


@pytest.mark.parametrize("run", [pytest.param(1, marks=pytest.mark.cpu_only), 48])
@pytest.mark.parametrize(("m", "n"), [(20, 300), (200, 37), (900, 530)])
def test_scales_along_k_alone(level, m, n, run):
    """As in the gradient of a frozen weight's input. The sums are small integers, so exact."""
    rng, k = np.random.default_rng(0), 1100
    x, codes = rng.integers(-4, 5, (m, k)).astype(F32), rng.integers(-4, 5, (k, n)).astype(E4M3FN)
    scale = rng.integers(1, 9, (-(-k // run), 1)).astype(F32)
    w = fp8.Fp8Array(codes, scale, (run, None))
    expected = f64(x) @ (f64(codes) * scale.repeat(run, 0)[:k])
    assert_array_equal(run_on_kernels(fp8.dot, x, w), expected)
    assert_array_equal(run_on_kernels(fp8.dot, w.T, x.T), expected.T)


@pytest.mark.parametrize("rows", [1, 6, 70])
def test_every_e8m0_scale(level, rows):
    """Code 0 is an f32 subnormal, which XLA's threads would flush."""
    scales = all_codes(E8M0)
    w = fp8.Fp8Array(np.full((256, 64), 2.0**-6, E4M3FN), scales[:, None])
    result = run_on_kernels(fp8.dot, np.ones((rows, 64), BF16), w.T)
    assert_array_equal(f64(result), np.tile(f64(scales), (rows, 1)))


def test_tiny_scales_on_both_sides_do_not_underflow_first(level):
    a = fp8.Fp8Array(np.full((8, 4096), 448, E4M3FN), 2.0**-76)
    assert_array_equal(run_on_kernels(fp8.dot, a, a.T), np.full((8, 8), 4096 * 448**2 * 2.0**-152))


@pytest.mark.cpu_only
@sizes
def test_vmap_shares_the_other_operand(level, size):
    a, b = operands(size)
    b, expected = fp8.Fp8Array(b, 4.0), [P, 2 * P]
    stacked = np.stack([a, padded(2 * A, size, E4M3FN)])
    over_data = jax.vmap(lambda a, b: fp8.dot(fp8.Fp8Array(a, 0.5), b), (0, None))
    over_scale = jax.vmap(lambda s, a, b: fp8.dot(fp8.Fp8Array(a, s), b), (0, None, None))
    for function, args in (over_data, (stacked, b)), (over_scale, (np.array([0.5, 1], F32), a, b)):
        assert_array_equal(run_on_kernels(function, *args)[:, :2, :2], expected)
        assert calls(function, *args) == 1
    assert not large_ops(over_data, stacked, b, size=size * size)
    assert "f8E4M3FN>" in (text := jax.jit(over_scale).lower(*args).as_text())
    assert f"2x{size}x{size}xf8" not in text


@sizes
def test_scales_are_read_on_every_run(level, size):
    a, b = operands(size)
    function = jax.jit(lambda s: fp8.dot(fp8.Fp8Array(a, s), fp8.Fp8Array(b, 4.0)))
    for factor in (1, 2, 4):
        assert_array_equal(function(jnp.float32(factor / 2))[:2, :2], factor * P)


def test_groups(level):
    experts = np.stack([(g + 1) * np.eye(2) for g in range(3)]).astype(E4M3FN)
    result = run_on_kernels(
        fp8.ragged_dot, np.ones((4, 2), F32), experts, np.array([1, 0, 3], np.int32)
    )
    assert_array_equal(result, [[1, 1], [3, 3], [3, 3], [3, 3]])
